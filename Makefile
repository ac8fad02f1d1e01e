PYTHON ?= python3
BIN := .venv/bin

.PHONY: reproduce test test-floors docs tutorial pretrained

reproduce: .venv/.installed
	$(BIN)/ticircuits reproduce $(ARGS)

test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist worksteal

# The same tests, on the oldest version of each dependency that pyproject.toml allows.
test-floors: .venv/.installed-dev
	$(BIN)/uv venv --clear --python $(BIN)/python build/floors
	$(BIN)/uv pip install --python build/floors --resolution lowest-direct -e '.[export,notebook,slurm]'
	$(BIN)/uv pip install --python build/floors hypothesis nbclient playwright pytest pytest-xdist
	build/floors/bin/pytest -n 2 --dist worksteal

docs: .venv/.installed-dev
	$(BIN)/mkdocs build --strict

# Stores the tutorial with its outputs.
tutorial: .venv/.installed-dev
	$(BIN)/jupyter execute --inplace examples/tutorial.ipynb

# Retrains the models that ship with the package.
pretrained: .venv/.installed
	for name in iwl icl classification regression icl-far; do \
		rm -rf runs/pretrained/$$name && \
		OMP_NUM_THREADS=1 $(BIN)/ticircuits train $$name --device cpu --set checkpoints=0 --out runs/pretrained/$$name && \
		mkdir -p src/ticircuits/pretrained/$$name && \
		cp runs/pretrained/$$name/* src/ticircuits/pretrained/$$name || exit 1; \
	done

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/.installed
