PYTHON ?= python3
VENV ?= .venv
# More requirements for pip, such as "jax==0.10.2" or "jax[cuda13]".
WITH ?=
BIN := $(VENV)/bin

.PHONY: demo test lint docs benchmark gpu

demo: $(VENV)/.ready
	$(BIN)/python examples/demo.py

test: $(VENV)/.ready
	$(BIN)/python -m pytest -q -n auto --dist loadfile $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.ready
	$(BIN)/python -m pip install -q -e ".[docs]"
	$(BIN)/python -m sphinx -q -W --keep-going docs build/site

benchmark: $(VENV)/.ready
	$(BIN)/python -m pip install -q -e ".[benchmark]"
	$(BIN)/python -m benchmarks $(ARGS)

gpu: WITH = "jax[cuda13]"
gpu: $(VENV)/.ready
	$(BIN)/python -m pip install -q $(WITH)
	$(BIN)/python -m benchmarks.accelerator $(ARGS)
	$(BIN)/python -m pytest -q tests/test_products.py tests/test_hard_cases.py -k products

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e ".[test,lint]" $(WITH)
	touch $@
