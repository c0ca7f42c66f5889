# `make demo` and `make test` need only Python 3.11+ and make: each sets up its own environment.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-windows test-oldest lint format benchmarks

demo: .venv-demo/installed
	.venv-demo/bin/layerscope demo

test: .venv/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -m "not rig" -n auto --maxprocesses 4 --dist loadfile
	PYTHON=$(BIN)/python tests/rig-tests

# Needs Wine, the MinGW linker and micromamba.
test-windows:
	PYTHON=$(PYTHON) tests/wine-tests

test-oldest:
	PYTHON=$(PYTHON) tests/oldest-tests

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

format: .venv/installed
	$(BIN)/ruff check --fix --exit-zero .
	$(BIN)/ruff format .

# Run these on an otherwise idle machine.
benchmarks: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt ultralytics-thop onnx-tool
	$(BIN)/python -m compileall -q src
	for script in benchmarks/[a-z]*.py; do echo "== $$script"; $(BIN)/python $$script; done

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
