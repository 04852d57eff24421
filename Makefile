PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Compiling every module of every library takes minutes, so those that are used are compiled on their first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo serve docs lint test test-promises test-full test-gpu bench

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e .
	touch $@

$(VENV)/.ready-dev: $(VENV)/.ready
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[dev]'
	touch $@

demo: setup
	$(BIN)/tunecast run configs/demo.yaml
	@echo; echo "Try it: $(BIN)/tunecast chat configs/demo.yaml"

serve: setup
	$(BIN)/tunecast serve

docs: setup
	$(BIN)/python3 docs/generate.py

lint: $(VENV)/.ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: $(VENV)/.ready-dev
	$(BIN)/pytest -n 2 --dist worksteal

test-promises: $(VENV)/.ready-dev
	$(BIN)/pytest -n 2 --dist worksteal -m 'promise and not full'

test-full: $(VENV)/.ready-dev
	$(BIN)/pytest -n 2 --dist worksteal -m 'not gpu'

# With no network, use the Python that is there: make test-gpu BIN=/usr/bin
test-gpu:
	PYTHONPATH=pipeline:flows $(BIN)/python3 -m pytest -m gpu tests/stages/test_real_gpu.py

# BENCH names some of the benchmarks in benchmarks/__main__.py. Without it, all of them run, which takes many hours.
bench:
	PYTHONPATH=pipeline:flows:tests $(BIN)/python3 -m benchmarks $(BENCH)
