PYTHON ?= python3
NEWEST_PYTHON ?= python3.14
LOWEST_PYTHON ?= python3.11
CUDA ?= cuda13
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST = -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

.PHONY: demo test fuzz test-versions test-newest test-lowest lint docs bench gpu-compile gpu-report

demo: .venv/.library
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/python $(PYTEST)

fuzz: .venv/.dev
	$(BIN)/python -m tests.fuzz $(ARGS)

# Both ends of the declared ranges, resolved anew each time.
test-versions: test-newest test-lowest

test-newest: build/uv/bin/uv
	$(call test-in,build/newest,$(NEWEST_PYTHON),highest)

test-lowest: build/uv/bin/uv
	$(call test-in,build/lowest,$(LOWEST_PYTHON),lowest-direct)

define test-in
	$< venv --quiet --clear --python $(2) $(1)
	$< pip install --quiet --python $(1) --resolution $(3) --editable '.[dev]'
	$(1)/bin/python $(PYTEST)
endef

build/uv/bin/uv:
	$(PYTHON) -m venv build/uv
	build/uv/bin/python -m pip install --quiet --disable-pip-version-check 'uv>=0.8'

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
	$(BIN)/python -m benchmarks.whole_jobs
	$(BIN)/python -m benchmarks.loops
	$(BIN)/python -m benchmarks.steps
	$(BIN)/python -m benchmarks.modern_cells
	$(BIN)/python -m benchmarks.guests
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.standalone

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
