PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-slow test-extended lint docs bench accelerator

demo: $(VENV)/.examples
	$(BIN)/python examples/digits.py

# These tests mostly wait for XLA to compile, which takes a quarter less time without LLVM's optimiser.
QUICK_COMPILE = XLA_FLAGS="--xla_backend_optimization_level=0 $(XLA_FLAGS)" JAX_TRACEBACK_IN_LOCATIONS_LIMIT=0

test: $(VENV)/.test
	$(QUICK_COMPILE) $(BIN)/python -m pytest -n auto --maxprocesses 4 --ignore tests/extended -m "not slow"

test-slow: $(VENV)/.test
	$(QUICK_COMPILE) $(BIN)/python -m pytest -n auto --maxprocesses 4 --ignore tests/extended -m slow

# Needs PyTorch, downloads and a few minutes: see docs/contributing.md.
test-extended: $(VENV)/.extended
	$(BIN)/python -m pytest -n auto --maxprocesses 4 tests/extended

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks

# Installs nothing, so that it needs no network: see docs/scale.md. It ends within nine minutes.
INSTALLED = $(or $(wildcard $(BIN)/python),$(PYTHON))
WORKLOADS ?= accelerator
accelerator:
	timeout 100 $(INSTALLED) -m pytest tests/training/test_device.py; tests=$$?; \
	$(INSTALLED) -m benchmarks $(WORKLOADS) --only jaxnet,torch,torch.compile,flax --rounds 3 --seconds 400 \
		--table out/accelerator.md && exit $$tests

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
.PRECIOUS: $(VENV)/.%
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
