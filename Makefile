PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint soak bench test-frameworks test-gpu

demo: .venv/installed
	$(BIN)/reknit demo

# The tests start hundreds of interpreters, which may be unable to cache what they compile.
test: lint
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

soak: .venv/installed
	$(BIN)/pytest -m soak -s

# Without torchft its rows say so, and the rest still runs. Choose measures with ARGS="kill freeze".
bench: .venv/installed
	-$(MAKE) --no-print-directory --silent .venv-bench/installed
	$(BIN)/python -m compileall -q src bench
	$(BIN)/python -m bench $(ARGS)

test-gpu: .venv/installed
	$(BIN)/pytest -m gpu

test-frameworks: .venv-frameworks/installed
	.venv-frameworks/bin/pytest -m frameworks tests/frameworks

.venv-frameworks/installed: pyproject.toml constraints.txt
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt torch==2.13.0
	$(@D)/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]' accelerate datasets lightning transformers
	touch $@

.venv-bench/installed: bench/requirements.txt constraints.txt
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt torch==2.13.0
	$(@D)/bin/pip install --quiet --constraint constraints.txt --requirement bench/requirements.txt
	touch $@

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) torch==2.13.0
	$(PIP) --editable '.[dev]'
	touch $@
