PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint docs bench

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
	$(BIN)/python -m benchmarks.serving

.venv/.library: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev .venv/.docs .venv/.peer: .venv/.%: .venv/.library
	$(INSTALL) --editable '.[$*]'
	touch $@
