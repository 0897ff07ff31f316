PYTHON ?= python3
VENV := .venv
FULL_VENV := .venv-full
TESTS ?= tests

.PHONY: demo test test-all lint bench clean

demo: $(VENV)/.has-test
	$(VENV)/bin/ensemble-diag demo

test: $(VENV)/.has-test
	$(VENV)/bin/pytest -n auto --dist loadgroup

test-all: $(FULL_VENV)/.has-all-tests
	ENSEMBLE_DIAG_FULL_TESTS=1 $(FULL_VENV)/bin/pytest -n auto --dist loadgroup $(TESTS)

lint: $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(FULL_VENV)/.has-bench
	$(FULL_VENV)/bin/python -m benchmarks.sweep
	$(FULL_VENV)/bin/python -m benchmarks.growth
	$(FULL_VENV)/bin/python -m benchmarks.decisions
	$(FULL_VENV)/bin/python -m benchmarks.store
	$(FULL_VENV)/bin/python -m benchmarks.collect

clean:
	rm -rf $(VENV) $(FULL_VENV)

$(VENV)/.has-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable ".[$*]"
	touch $@

$(FULL_VENV)/.has-%: pyproject.toml
	$(PYTHON) -m venv $(FULL_VENV)
	$(FULL_VENV)/bin/pip install --quiet --editable ".[$*]"
	touch $@
