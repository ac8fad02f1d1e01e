PYTHON ?= python3
BIN := .venv/bin

.PHONY: reproduce test pretrained

reproduce: .venv/.installed
	$(BIN)/ticircuits reproduce $(ARGS)

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist worksteal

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
