PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST_ARGS ?=
SEARCH_ARGS ?=

.PHONY: demo test lint search

demo: $(VENV)/.installed
	$(BIN)/fp4pass run

test: $(VENV)/.installed
	$(BIN)/pytest -n 2 --dist worksteal $(PYTEST_ARGS)

search: $(VENV)/.installed
	$(BIN)/python -m tests.search $(SEARCH_ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[test,lint]"
	touch $@
