PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint docs package bench

demo: $(VENV)/.with-demo
	$(BIN)/ipmfilter reproduce --out out
	$(BIN)/ipmfilter demo --out out

test: $(VENV)/.with-dev
	$(BIN)/pytest -q -n auto --maxprocesses 4

lint: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.with-docs
	$(BIN)/mkdocs build --strict

package:
	PYTHON=$(PYTHON) bash .ci/check-package

bench: $(VENV)/.with-demo $(VENV)/.with-peers
	$(BIN)/python -m benchmarks.speed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
