PYTHON ?= python3
VENV := .venv
BENCH_VENV := .venv-bench

.PHONY: demo test lint bench clean

demo: $(VENV)/.has-test
	$(VENV)/bin/ensemble-diag demo

test: $(VENV)/.has-test
	$(VENV)/bin/pytest -n auto

lint: $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(BENCH_VENV)/.has-bench
	$(BENCH_VENV)/bin/python -m benchmarks.sweep

clean:
	rm -rf $(VENV) $(BENCH_VENV)

$(VENV)/.has-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable ".[$*]"
	touch $@

$(BENCH_VENV)/.has-%: pyproject.toml
	$(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/pip install --quiet --editable ".[$*]"
	touch $@
