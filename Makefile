PYTHON ?= python3
BIN := .venv/bin

.PHONY: reproduce test test-floors test-long test-slurm docs pictures tutorial pretrained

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
	$(BIN)/uv pip install --python build/floors hypothesis nbclient openpyxl playwright pytest pytest-xdist
	build/floors/bin/pytest -n 2 --dist worksteal

# The property test of the shortcuts, on many more random models, hooks and analyses. The seed is
# new each time, and is printed with the command. SEED=... repeats a run.
test-long: .venv/.installed-dev
	TICIRCUITS_EXAMPLES=$(or $(EXAMPLES),2000) $(BIN)/pytest tests/circuits/test_properties.py \
		--hypothesis-seed=$(or $(SEED),$(shell date +%s))

# Sweeps on a one-node Slurm that the test starts. It needs slurmctld, slurmd, slurm-client and munge.
test-slurm: .venv/.installed-dev
	$(BIN)/pytest tests/real_slurm.py

docs: .venv/.installed-dev
	$(BIN)/zensical build --strict --clean

pictures: .venv/.installed-dev
	for number in 2 3 4 5 6; do \
		$(BIN)/python examples/figure$$number.py --out build/pictures/figure$$number.png && \
		cp build/pictures/figure$$number.png docs/pictures || exit 1; \
	done

# Stores the tutorial with its outputs.
tutorial: .venv/.installed-dev
	$(BIN)/jupyter execute --inplace examples/tutorial.ipynb

# Retrains the models that ship with the package.
pretrained: .venv/.installed
	for name in iwl icl classification regression regression-linear icl-far; do \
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
