PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
BIN := .venv/bin
SOAK_SECONDS ?= 1200
FUZZ_SECONDS ?= 180
MATRIX_TOOLS := pytest pytest-timeout pytest-xdist hypothesis pip setuptools \
	blosc2 highdicom pandas polars scikit-image scikit-learn scipy SimpleITK zarr

# Modules are compiled on first use, not all at install, and kept: the tests start hundreds of interpreters.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint compat bench soak bounds package nnunet windows matrix gpu docs

demo: .venv/.has-formats
	$(BIN)/voxfeed demo

test: lint docs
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

# Windows' own Python under Wine, which a script beside the checkout sets up. Wine needs a pipe to print to.
# Each worker there takes ten seconds to import torch.
windows: SHELL := bash -o pipefail
windows:
	../shared/platforms/windows-python tests/wine.py 2>&1 | cat
	../shared/platforms/windows-python -m pytest -q --required-only --timeout 900 $(ARGS) 2>&1 | cat

matrix: .venv-oldest/.ready .venv-newest/.ready
	.venv-oldest/bin/pytest -q -n 2 --required-only $(ARGS)
	.venv-newest/bin/pytest -q -n 2 --required-only $(ARGS)

.venv-oldest/.ready: pyproject.toml .venv/.has-dev
	$(BIN)/uv venv -q --clear --python $(PYTHON) $(@D)
	$(BIN)/uv pip install -q --python $(@D) --resolution lowest-direct -e ".[formats]"
	$(BIN)/uv pip freeze -q --python $(@D) --exclude-editable >$(@D)/lowest.txt
	$(BIN)/uv pip install -q --python $(@D) -c $(@D)/lowest.txt $(MATRIX_TOOLS)
	touch $@

.venv-newest/.ready: pyproject.toml .venv/.has-dev
	$(BIN)/uv venv -q --clear --python $(NEWEST_PYTHON) $(@D)
	$(BIN)/uv pip install -q --python $(@D) -e ".[formats,microscopy]" $(MATRIX_TOOLS)
	touch $@

# The pinned torch may be a build without CUDA, so this takes the one that the interpreter has, or else the newest.
gpu: .venv-gpu/.ready
	.venv-gpu/bin/python -m benchmarks.gpu $(ARGS)
	.venv-gpu/bin/python -m pytest -q -m cuda --required-only

.venv-gpu/.ready: pyproject.toml
	$(PYTHON) -m venv --system-site-packages $(@D)
	$(@D)/bin/python -m pip install -q -e . pytest pytest-timeout hypothesis scipy
	touch $@

docs: .venv/.has-dev
	rm -rf build/manual && mkdir -p build/manual && cp -r README.md docs examples build/manual
	$(BIN)/mkdocs build -q

package:
	$(PYTHON) tests/installing.py

# One stamp for each extra, so a target installs only what it needs. pip 23 takes many minutes to resolve them.
.venv/.has-%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q "pip>=25"
	$(BIN)/python -m pip install -q --no-compile -c constraints.txt -e ".[$*]"
	touch $@
