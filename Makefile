PYTHON ?= python3
BIN := .venv/bin
# The CUDA wheels exist for Linux only. Their checks need no GPU.
CUDA ?= $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),cu13)

.PHONY: demo test lint bench

demo: .venv/cuda
	$(BIN)/python examples/segment.py $(DATA)

test: .venv/cuda
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal $(ARGS)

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

# viscy-transforms asks for Python 3.12 but runs on 3.11.
.venv/bench: .venv/cuda
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python viscy-transforms==0.1.0
	touch $@
