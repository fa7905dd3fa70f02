PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint test-slurm bench docs

demo: .venv/.base
	$(BIN)/twinlens study quick --out runs/demo

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-slurm: .venv/.dev
	tests/with-slurm.sh $(BIN)/pytest -m slurm tests/study/test_slurm.py

bench: .venv/.base
	for script in training scaling calibration faults; do $(BIN)/python benchmarks/$$script.py || exit; done

# Rewrite the table of measures in docs/measures.md from their declarations.
docs: .venv/.base
	$(BIN)/python -m tests.measures_table

.venv/.base: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.base
	$(INSTALL) --editable '.[dev]'
	touch $@
