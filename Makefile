# Each target sets up what it needs, in .venv.
PYTHON ?= python3
EXTRAS ?= dev
BIN := .venv/bin

.PHONY: quickstart test lint

quickstart: .venv/core
	$(BIN)/python train.py

test: .venv/with-$(EXTRAS)
	$(BIN)/python -m pytest
	$(BIN)/python -m pytest tests/test_mikasa.py

lint: .venv/with-$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/core: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/with-$(EXTRAS): .venv/core
	$(BIN)/python -m pip install --quiet -e ".[$(EXTRAS)]"
	touch $@
