PYTHON ?= python3
BIN := .venv/bin
# The CUDA wheels exist for Linux only. Their checks need no GPU.
CUDA ?= $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),cu13)
OLDEST := .venv/oldest
OLDEST_PACKAGES := torch==2.11.0 $(if $(CUDA),triton==3.6.0)
COMPILER_TESTS := $(wildcard tests/transforms/test_compile*.py) \
	$(addprefix tests/transforms/test_,cuda_tracing.py bracketing.py)
BOUNDS := .venv/bounds
READING_TESTS := $(addprefix tests/,formats storage tables reading)
SITE_PACKAGES := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
PYTEST := -m pytest --numprocesses=2 --dist=worksteal
# Tests start many processes, and each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE
# A waiting thread of one test process would otherwise spin on the other's core.
test test-oldest test-bounds: export OMP_WAIT_POLICY := passive

.PHONY: demo test test-oldest test-bounds lint bench

demo: .venv/cuda
	$(BIN)/python examples/segment.py $(DATA)

test: .venv/cuda
	$(BIN)/python $(PYTEST) $(ARGS)

# The tests that depend on torch's compiler, on the oldest torch that pyproject.toml allows.
test-oldest: $(OLDEST)/ready
	$(OLDEST)/bin/python $(PYTEST) $(COMPILER_TESTS) $(ARGS)

# The reading tests, with every dependency at its lower bound.
test-bounds: $(BOUNDS)/ready
	$(BOUNDS)/bin/python $(PYTEST) -m "not simulated_cuda" $(READING_TESTS) $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/bench
	$(BIN)/python -m benchmarks $(ARGS)

.venv/dev: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

# After torch, so that CuPy takes the CUDA libraries that torch has pinned.
.venv/cuda: .venv/dev
	$(if $(CUDA),$(BIN)/python -m pip install --quiet --editable ".[$(CUDA)]")
	touch $@

# It has only torch and Triton, and takes all else from .venv: NVIDIA's libraries alone are 3 GB.
$(OLDEST)/ready: .venv/cuda
	$(BIN)/python -m venv --clear --without-pip $(OLDEST)
	$(BIN)/python -m pip --python $(OLDEST)/bin/python install --quiet --no-deps --no-compile \
		$(OLDEST_PACKAGES)
	shared=$$($(BIN)/python $(SITE_PACKAGES)) && own=$$($(OLDEST)/bin/python $(SITE_PACKAGES)) \
		&& echo "import site; site.addsitedir('$$shared')" > "$$own/shared.pth" \
		&& ln -s "$$shared/nvidia" "$$own/nvidia"
	touch $@

# Each `>=` above the `all` extra becomes `==`. The tests' own packages take any version that fits.
$(BOUNDS)/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(BOUNDS)
	sed '/^all = /q' pyproject.toml | grep -oE '[a-z0-9-]+>=[0-9.]+' | grep -v hatchling \
		| sed 's/>=/==/' > $(BOUNDS)/pins.txt
	$(BOUNDS)/bin/python -m pip install --quiet --upgrade pip
	$(BOUNDS)/bin/python -m pip install --quiet --no-compile --constraint $(BOUNDS)/pins.txt \
		--editable ".[dev$(CUDA:%=,%)]"
	touch $@

# viscy-transforms asks for Python 3.12 but runs on 3.11.
.venv/bench: .venv/cuda
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python viscy-transforms==0.1.0
	touch $@
