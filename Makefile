MODEL ?= $(or $(SLOTSERVE_MODEL),HuggingFaceTB/SmolLM2-135M-Instruct)
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard backends/cpu/kernels/*)

.PHONY: serve test test-deploy lint

serve: $(VENV)/.installed
	$(BIN)/slotserve serve $(MODEL) $(ARGS)

test: lint
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=2 --dist=loadgroup $(ARGS)

# The slow checks of the images and the chart. They need root on Debian, and micromamba.
test-deploy: $(VENV)/.installed $(VENV)/.test-tools
	tests/deploy/install-tools.sh build/deploy
	PATH="$(CURDIR)/build/deploy/tools/bin:$$PATH" $(BIN)/python -m pytest tests/deploy/slow_*.py $(ARGS)

lint: $(VENV)/.installed $(VENV)/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing/slotserve
	for folder in server backends sampling; do ln -sfn ../../../$$folder build/typing/slotserve/$$folder; done
	$(BIN)/mypy
	PYTHONPATH=build/typing $(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.test-tools: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --group test
	$(BIN)/python -m tests.support.browser
	touch $@
