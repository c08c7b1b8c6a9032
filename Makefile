PYTHON ?= python3
BIN := .venv/bin
SOAK_SECONDS ?= 1200
FUZZ_SECONDS ?= 180

# Modules are compiled on first use, not all at install, and kept: the tests start hundreds of interpreters.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint compat bench soak bounds package nnunet

demo: .venv/.has-formats
	$(BIN)/voxfeed demo

test: lint
	$(BIN)/pytest -q -n 2

# What the released version stored, and programs written for it, still work. The check lies beside the checkout.
compat: .venv/.has-dev
	../shared/compat/check

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.overheads)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.order)

soak: .venv/.has-dev
	SOAK_SECONDS=$(SOAK_SECONDS) $(BIN)/pytest -q tests/soak
	SOAK_SECONDS=$(FUZZ_SECONDS) $(BIN)/pytest -q tests/fuzz
	$(MAKE) bounds

# Numba's cache does not tell checked kernels from unchecked ones, so these get a new folder.
bounds: .venv/.has-dev
	cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && \
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR="$$cache" $(BIN)/pytest -q tests/kernels tests/volume tests/transforms

# nnU-Net needs torchvision, and so the torch that goes with that.
nnunet: .venv-nnunet/.ready
	.venv-nnunet/bin/pytest -q tests/test_nnunet.py
	.venv-nnunet/bin/python -m benchmarks nnunet-trainer $(ARGS)
	.venv-nnunet/bin/python -m benchmarks.nnunet_training

.venv-nnunet/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-nnunet
	.venv-nnunet/bin/python -m pip install -q "pip>=25"
	.venv-nnunet/bin/python -m pip install -q --no-compile -e . nnunetv2==2.8.1 hypothesis pytest pytest-timeout
	touch $@

package:
	$(PYTHON) tests/installing.py

# One stamp for each extra, so a target installs only what it needs. pip 23 takes many minutes to resolve them.
.venv/.has-%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q "pip>=25"
	$(BIN)/python -m pip install -q --no-compile -c constraints.txt -e ".[$*]"
	touch $@
