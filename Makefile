PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench-memory

demo: .venv/installed
	$(BIN)/python examples/tiny_gpt.py

test: .venv/installed
	$(BIN)/python -m pytest -q -n 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-memory: .venv/installed
	$(BIN)/python benchmarks/memory.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
