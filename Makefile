PYTHON ?= python3
BIN := .venv/bin

LOWEST_VENV ?= .venv-lowest
# The test models are too small to gain from threads, so the tests run in two processes instead.
PARALLEL_PYTEST_ENV := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

.PHONY: demo test test-lowest lint

demo: .venv/core-installed
	$(BIN)/prunus demo

test: .venv/dev-installed
	$(PARALLEL_PYTEST_ENV) $(BIN)/pytest -q -n 2

# The tests at the lowest version of each direct dependency that pyproject.toml allows.
test-lowest: $(LOWEST_VENV)/test-installed
	$(PARALLEL_PYTEST_ENV) $(LOWEST_VENV)/bin/python -m pytest -q -n 2 $(PYTEST_ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/dev-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

# Exact constraints fail on a bound that cannot be installed, whereas uv's lowest-direct
# resolution would silently select a later version.
$(LOWEST_VENV)/test-installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST_VENV)
	grep -oE '[A-Za-z0-9_-]+>=[0-9.]+' $< | sed 's/>=/==/' > $(LOWEST_VENV)/constraints.txt
	$(LOWEST_VENV)/bin/python -m pip install --quiet uv
	$(LOWEST_VENV)/bin/uv pip install --quiet --python $(LOWEST_VENV)/bin/python \
		--constraint $(LOWEST_VENV)/constraints.txt --editable ".[test]"
	touch $@
