PYTHON ?= python3
TORCH ?= 2.9
CONDA ?= $(or $(shell command -v micromamba mamba conda | head -1),conda)
BIN := .venv/bin
PYTEST := -m pytest --numprocesses 2 --dist loadfile

.PHONY: install lab test lint test-gpu test-torch benchmarks notebooks

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[lab,dev]'
	touch $@

lab: install
	$(BIN)/ddpkit lab $(ARGS)

test: install
	$(BIN)/python $(PYTEST) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Every CUDA and NCCL claim. The summary lists what passed, and what this machine could not check.
test-gpu: install
	$(BIN)/python -m pytest -m gpu -rpfEs --no-fold-skipped $(ARGS)

# The suite on another release, from conda-forge's CPU builds: make test-torch TORCH=2.14
test-torch: .venv-torch-$(TORCH)/installed
	.venv-torch-$(TORCH)/bin/python $(PYTEST) $(ARGS)

.venv-torch-%/installed: pyproject.toml
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge \
		'python>=3.11,<3.14' pip 'pytorch-cpu=$*'
	$(@D)/bin/python -m pip install --quiet --editable '.[lab,dev]'
	touch $@

benchmarks: install
	for benchmark in benchmarks/[!_]*.py; do $(BIN)/python $$benchmark || exit; done

notebooks: install
	$(BIN)/python -m ddpkit.course.refresh
