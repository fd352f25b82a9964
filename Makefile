VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test lint

demo: $(INSTALLED)
	$(BIN)/python -m examples.demo

test: lint
	@# Three workers suit two cores, since a quarter of the time is spent waiting on subprocesses.
	$(BIN)/pytest -n 3 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/pyvenv.cfg: .python-version
	@$(PYTHON) -c "" 2>/dev/null || { echo "$(PYTHON) was not found. Install Python $(VERSION) from python.org or with 'pyenv install $(VERSION)', or add PYTHON=/path/to/python."; exit 1; }
	$(PYTHON) -m venv --clear .venv

$(INSTALLED): .venv/pyvenv.cfg pyproject.toml $(wildcard requirements*.txt) setup.py $(wildcard patches/*.patch)
	$(BIN)/pip install -e ".[dev]"
	touch $@
