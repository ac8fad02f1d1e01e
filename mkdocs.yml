site_name: ticircuits
site_dir: build/site
theme:
  name: material
  font: false
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            members_order: __all__
            docstring_options:
              warn_unknown_params: false # arguments that siblings share are described together
              warn_missing_types: false
              returns_multiple_items: false
validation:
  anchors: warn
nav:
  - index.md
  - concepts.md
  - Guides:
      - reproduce.md
      - circuits.md
      - own-model.md
      - subjects.md
      - language-models.md
      - tasks.md
      - sweeps.md
  - findings.md
  - Reference:
      - api.md
      - settings.md
      - run-format.md
      - performance.md
      - architecture.md
