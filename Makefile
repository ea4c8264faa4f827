PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-slow test-extended lint docs bench

demo: $(VENV)/.examples
	$(BIN)/python examples/digits.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --ignore tests/extended -m "not slow"

test-slow: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --ignore tests/extended -m slow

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

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
.PRECIOUS: $(VENV)/.%
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
