PYTHON ?= python3
VENV := .venv
FULL_VENV := .venv-full
LOWEST_VENV := .venv-lowest
AUTOGLUON_VENV := .venv-autogluon
ALL_EXTRAS := torch,parquet,excel,safetensors,onnx,dask,test
TESTS ?= tests
# Each process starts on its own run of tests, so few kernels and fixtures are built twice.
PYTEST := pytest -n auto --dist worksteal

# Each core has a process of tests already, and BLAS's own threads would only wait for one another.
test test-slow test-all test-lowest: export OPENBLAS_NUM_THREADS = 1

.PHONY: demo test test-slow test-checked install-tools install-all test-all test-lowest test-wheel lint docs bench bench-gpu clean

demo: $(VENV)/.has-test
	$(VENV)/bin/ensemble-diag demo -o demo-report.html

test: $(VENV)/.has-test
	$(VENV)/bin/$(PYTEST) -m "not slow" $(TESTS)

test-slow: $(VENV)/.has-test
	$(VENV)/bin/$(PYTEST) -m slow $(TESTS)

# These kernels are compiled anew each time and run only briefly, so they are not optimised.
test-checked: $(VENV)/.has-test
	ENSEMBLE_DIAG_CHECKED=1 NUMBA_OPT=0 $(VENV)/bin/pytest tests/engine/test_checked.py

# One install is quicker than the four that the targets would each make.
install-tools: $(VENV)/.has-test,lint,docs,packaging
	touch $(addprefix $(VENV)/.has-,test lint docs packaging)

install-all: $(FULL_VENV)/.has-$(ALL_EXTRAS)

test-all: install-all
	ENSEMBLE_DIAG_FULL_TESTS=1 $(FULL_VENV)/bin/$(PYTEST) $(TESTS)

# Another numba would overwrite the kernels that the other venvs have cached beside the package.
# The old libraries use what their own, newer dependencies deprecate.
test-lowest: $(VENV)/.has-packaging
	$(VENV)/bin/uv venv --quiet --clear --python $(VENV)/bin/python $(LOWEST_VENV)
	$(VENV)/bin/uv pip install --quiet --python $(LOWEST_VENV) --resolution lowest-direct --editable ".[$(ALL_EXTRAS)]"
	ENSEMBLE_DIAG_FULL_TESTS=1 NUMBA_CACHE_DIR=$(CURDIR)/$(LOWEST_VENV)/kernels \
		$(LOWEST_VENV)/bin/$(PYTEST) -W ignore::DeprecationWarning $(TESTS)

test-wheel: $(VENV)/.has-packaging
	.ci/check-wheel $(VENV)/bin/python

lint: $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/.has-docs
	$(VENV)/bin/mkdocs build --strict

bench: $(FULL_VENV)/.has-torch,bench $(AUTOGLUON_VENV)/.has-autogluon
	$(FULL_VENV)/bin/python -m benchmarks.sweep
	$(FULL_VENV)/bin/python -m benchmarks.growth
	$(FULL_VENV)/bin/python -m benchmarks.first_call
	$(FULL_VENV)/bin/python -m benchmarks.analyses
	$(FULL_VENV)/bin/python -m benchmarks.memory
	$(FULL_VENV)/bin/python -m benchmarks.general
	$(FULL_VENV)/bin/python -m benchmarks.decisions
	$(FULL_VENV)/bin/python -m benchmarks.structure
	$(AUTOGLUON_VENV)/bin/python -m benchmarks.blending
	$(FULL_VENV)/bin/python -m benchmarks.stacking
	$(FULL_VENV)/bin/python -m benchmarks.row_order
	$(FULL_VENV)/bin/python -m benchmarks.clusters
	$(FULL_VENV)/bin/python -m benchmarks.leaks
	$(FULL_VENV)/bin/python -m benchmarks.mistakes
	$(FULL_VENV)/bin/python -m benchmarks.guarantees
	$(FULL_VENV)/bin/python -m benchmarks.operating_points
	$(FULL_VENV)/bin/python -m benchmarks.cascades
	$(FULL_VENV)/bin/python -m benchmarks.store
	$(FULL_VENV)/bin/python -m benchmarks.long_table
	$(FULL_VENV)/bin/python -m benchmarks.serving
	$(FULL_VENV)/bin/python -m benchmarks.collect
	$(FULL_VENV)/bin/python -m benchmarks.report

# The timings are printed even if a GPU test fails, and the target then fails too.
bench-gpu: $(FULL_VENV)/.has-torch,test
	$(FULL_VENV)/bin/pytest -m gpu tests/zoo tests/train tests/store/test_objects.py; tests=$$?; \
		$(FULL_VENV)/bin/python -m benchmarks.gpu && exit $$tests

clean:
	rm -rf $(VENV) $(FULL_VENV) $(LOWEST_VENV) $(AUTOGLUON_VENV) site demo-report.html

# Byte-compiling every module of torch and SciPy would take longer than installing them.
$(VENV)/.has-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --no-compile --editable ".[$*]"
	touch $@

$(FULL_VENV)/.has-%: pyproject.toml
	$(PYTHON) -m venv $(FULL_VENV)
	$(FULL_VENV)/bin/pip install --quiet --no-compile --editable ".[$*]"
	touch $@

# AutoGluon needs an older pandas, so it is kept apart from the other benchmarks.
$(AUTOGLUON_VENV)/.has-autogluon: pyproject.toml
	$(PYTHON) -m venv $(AUTOGLUON_VENV)
	$(AUTOGLUON_VENV)/bin/pip install --quiet --no-compile --editable . autogluon.core==1.6.3
	touch $@
