PYTHON ?= python3
VENV ?= .venv
# More requirements for pip, such as "jax==0.10.2" or "jax[cuda13]".
WITH ?=
BIN := $(VENV)/bin

.PHONY: demo test lint benchmark

demo: $(VENV)/.ready
	$(BIN)/python examples/demo.py

test: $(VENV)/.ready
	$(BIN)/python -m pytest -q -n auto --dist loadfile $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.ready
	$(BIN)/python -m pip install -q -e ".[benchmark]"
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e ".[test,lint]" $(WITH)
	touch $@
