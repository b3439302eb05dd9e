PYTHON ?= python3
CONSTRAINTS ?= constraints.txt
BIN := .venv/bin
INSTALL = $(BIN)/pip install --quiet --constraint $(CONSTRAINTS) --editable
# These pin libraries that clash with ours and with one another's, so each has a virtual environment.
GUESTS := verifiers verifiers-0.3 openenv
# This verifiers does not import with the newest renderers, though it allows that.
PIN_verifiers := verifiers==0.4.0 renderers==0.1.12
PIN_verifiers-0.3 := verifiers==0.3.1
PIN_openenv := openenv==0.10.0
# Importing what the tests use compiles it once, which is far quicker than compiling all that is installed.
USED_verifiers := import verifiers.v1.cli.eval.runner, mcp.server.mcpserver, openai.resources, uvicorn
USED_verifiers-0.3 := import verifiers.legacy, datasets, openai.resources, aiohttp.web
USED_openenv := import openenv.core.env_server, openenv.core.harness, fastmcp.server, uvicorn.protocols.websockets.auto

.PHONY: setup demo test lint

setup: .venv/installed $(GUESTS:%=.venv/guests/%/installed)

.venv/base: pyproject.toml $(CONSTRAINTS)
	@$(PYTHON) -c 'import sys; sys.exit("outrider needs Python 3.11 or later: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/installed: .venv/base
	$(INSTALL) '.[dev]'
	touch $@

.venv/guests/%/installed: Makefile | .venv/installed
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --system-certs --python $(@D)/bin/python $(PIN_$*)
	PYTHONDONTWRITEBYTECODE= $(@D)/bin/python -c '$(USED_$*)'
	touch $@

demo: .venv/base
	$(BIN)/outrider demo

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
