site_name: ticircuits
site_dir: build/site
theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra:
  polyfills: [assets/iframe-worker.js, assets/names-first.js]
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
  - toc:
      permalink: true
plugins:
  - include-markdown
  - offline
  - search:
      separator: '[^\w]+' # a name such as patch_paths is one word
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            filters:
              - "!^_[^_]"
              # Members that only the package's own modules call:
              - "!^(about|balanced|default_values|fingerprints|numbers|with_same_classes)$"
              - "!^(are_summaries|guessing_loss|training_tasks)$"
            docstring_options:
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
  - Results:
      - findings.md
      - mechanisms.md
      - departures.md
  - Reference:
      - api.md
      - settings.md
      - run-format.md
      - performance.md
      - architecture.md
      - changelog.md
