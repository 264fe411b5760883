MODEL ?= $(or $(SLOTSERVE_MODEL),HuggingFaceTB/SmolLM2-135M-Instruct)
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard backends/cpu/kernels/*)
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=2 --dist=loadgroup
# These are typed against torch, so `check` leaves them to `lint`, even where torch is installed.
NEED_TORCH := backends/(ascend|torch|trtllm)/
REPORT ?= build/gpu-report
# What the GPU machine lacks, and its Python.
GPU_WHEELS ?= llguidance msgspec pytest-asyncio
GPU_PYTHON ?= 3.12

.PHONY: serve check test test-agents test-arm test-deploy gpu-wheels gpu-report lint style

serve: $(VENV)/.installed
	$(BIN)/slotserve serve $(MODEL) $(ARGS)

# The quick loop: no model download, tensor framework or browser.
check: style
	$(BIN)/mypy --exclude '$(NEED_TORCH)'
	$(PYTEST) --quick $(ARGS)

test: lint
	$(PYTEST) $(ARGS)

# Codex CLI, openai-agents and pydantic-ai, against a server on loopback. Installing them needs npm.
test-agents: $(VENV)/.installed $(VENV)/.test-tools
	tests/clients/install-agents.sh build/agents $(BIN)/python
	$(BIN)/python -m pytest tests/clients/slow_agents.py $(ARGS)

# The Arm kernels, under qemu. Installing that needs root on Debian.
test-arm: $(VENV)/.installed
	tests/arm/install-tools.sh build/arm $(BIN)/python
	tests/arm/run.sh build/arm $(ARGS)

# The slow checks of the images and the chart. They need root on Debian, and micromamba.
test-deploy: $(VENV)/.installed $(VENV)/.test-tools
	tests/deploy/install-tools.sh build/deploy
	PATH="$(CURDIR)/build/deploy/tools/bin:$$PATH" $(BIN)/python -m pytest tests/deploy/slow_*.py $(ARGS)

# Run this where there is a network, and take build/gpu-wheels along with the checkout.
gpu-wheels:
	rm -rf build/gpu-wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version $(GPU_PYTHON) --dest build/gpu-wheels \
		$(foreach glibc,2014 _2_28 _2_31,--platform manylinux$(glibc)_x86_64) $(GPU_WHEELS)

# It uses the machine's own Python, which has torch, and no virtual environment.
gpu-report:
	@$(PYTHON) -m benchmarks.gpu_report $(REPORT) $(ARGS)

lint: style $(VENV)/.test-tools
	$(BIN)/mypy

style: $(VENV)/.installed $(VENV)/.check-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing/slotserve
	for folder in server backends sampling; do ln -sfn ../../../$$folder build/typing/slotserve/$$folder; done
	PYTHONPATH=build/typing $(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing slotserve and compiling its CPU kernels. This takes a minute or two, and later starts skip it."
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.check-tools: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --group check
	touch $@

$(VENV)/.test-tools: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --group test
	$(BIN)/python -m tests.support.browser
	touch $@
