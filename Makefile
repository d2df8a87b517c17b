PYTHON ?= python3
CUDA ?= cuda13
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint docs bench gpu-compile gpu-report

demo: .venv/.library
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.docs
	rm -rf build/site docs/generated
	$(BIN)/python -m sphinx --quiet --fail-on-warning docs build/site

bench: .venv/.peer
	$(BIN)/python -m benchmarks.device_checks
	$(BIN)/python -m benchmarks.speed $(ARGS)
	$(BIN)/python -m benchmarks.loops
	$(BIN)/python -m benchmarks.modern_cells
	$(BIN)/python -m benchmarks.serving

# In an environment of its own, since JAX looks for a card wherever it finds the CUDA plugin.
gpu-compile: build/gpu-compile/.installed
	build/gpu-compile/bin/python -m benchmarks.gpu.compile $(ARGS)

gpu-report: .venv/.peer .venv/.$(CUDA)
	$(BIN)/python -m benchmarks.gpu.report $(ARGS)

build/gpu-compile/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[gpu-compile]'
	touch $@

.venv/.library: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev .venv/.docs .venv/.peer .venv/.cuda12 .venv/.cuda13: .venv/.%: .venv/.library
	$(INSTALL) --editable '.[$*]'
	touch $@
