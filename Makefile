PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

.PHONY: install demo test test-all test-gpu lint bench bench-gpu

install: $(VENV)/.installed

$(VENV)/.installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements.txt
	touch $@

demo: install
	$(BIN)/accelerate launch recipes/object_counting.py

test: install
	$(PYTEST) -m "not slow and not gpu"

test-all: install
	$(BIN)/pip install --quiet -e '.[test-all]'
	$(PYTEST)

# The GPU targets install nothing: they use $(PYTHON), and packages on PYTHONPATH.
test-gpu:
	$(PYTHON) -m pytest --numprocesses logical --maxprocesses 14 --dist loadgroup -m "gpu and not slow"

bench-gpu:
	$(PYTHON) -m benchmarks.gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m benchmarks.speed
