PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
PIP := python -m pip install --quiet --constraint constraints.txt

.PHONY: demo check test test-slow lint test-gguf test-slurm test-gpu bench docs

demo: .venv/.base
	$(BIN)/twinlens study quick --out runs/demo

check: lint
	$(PYTEST) -m 'not (heavy or slow or slurm or gpu or gguf)'

test: lint
	$(PYTEST)

test-slow: .venv/.dev
	$(PYTEST) -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy --num-workers 2

test-gguf: .venv/.gguf
	$(PYTEST) -m gguf

test-slurm: .venv/.dev
	tests/with-slurm.sh $(BIN)/pytest -m slurm tests/lab/runner/test_slurm.py

# constraints.txt holds for any build of PyTorch 2.13, so install one with CUDA in .venv first.
test-gpu: .venv/.dev
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.gpu

# The benchmarks have an environment of their own, with the packages that twinlens is timed against.
BENCHMARKS ?= training batches grid models check attribution comparison study paper scaling budget calibration faults page
bench: .venv-bench/.ready
	for name in $(BENCHMARKS); do .venv-bench/bin/python -m benchmarks.$$name || exit; done

# Rewrite the pages that come from the code, then build the site. A broken link fails it.
docs: .venv/.docs
	$(BIN)/python -m scripts.measures_table
	$(BIN)/python -m scripts.reference
	rm -rf build/site
	$(BIN)/sphinx-build --quiet --fail-on-warning --nitpicky --conf-dir docs . build/site

.venv/.base: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/$(PIP) --editable .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/$(PIP) --editable '.[dev]'
	touch $@

# llama-cpp-python builds from source, with a C++ compiler, in about 7 processor-minutes.
.venv/.gguf: .venv/.dev
	$(BIN)/$(PIP) --editable '.[gguf]'
	touch $@

.venv/.docs: .venv/.base
	$(BIN)/$(PIP) --editable '.[docs]'
	touch $@

.venv-bench/.ready: pyproject.toml constraints.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/$(PIP) --editable '.[torch]' playwright
	-$(@D)/bin/$(PIP) pytorch-cka
	-$(@D)/bin/$(PIP) rsatoolbox
	touch $@
