PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Versions to hold the install to, such as PINS="torch==2.11.0". By default the newest that install.
PINS ?=
PYTEST_ARGS ?=

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(BIN)/fp4pass run

test: $(VENV)/.installed
	$(BIN)/pytest -n 2 --dist worksteal $(PYTEST_ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[test,lint]" $(PINS)
	touch $@
