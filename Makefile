PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test cross lint bench gpu

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile $(ARGS)

cross: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 tests/crossing.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench .venv-3.14/.peers .venv-3.11/.peers
	$(BIN)/python -m benchmarks $(ARGS)

gpu: $(VENV)/.dev $(VENV)/.bench
	$(BIN)/python -m pip install -q "jax[cuda13]"
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(MAKE) test bench OPTIMIZE=1

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@

# Peers with no build for this Python.
.venv-%/.peers: pyproject.toml $(VENV)/.base
	python$* -m venv --without-pip .venv-$*
	$(BIN)/python -m pip --python .venv-$* install -q --group peers-$*
	touch $@
