PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PAGE := examples/web/public/page.js
CLIENTS := tests/service/clients/node_modules/.ready

.PHONY: demo web test test-integration lint docs bench pins

demo: $(READY)
	$(BIN)/spanwise demo

# A React page on useChat, at http://localhost:8000. Needs Node.js 20 or later.
web: $(READY) $(PAGE)
	$(BIN)/uvicorn examples.web.server:app

test: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4

# A test skips, with a reason, unless its program is on PATH. docs/architecture.md lists them.
test-integration: $(READY) $(PAGE) $(CLIENTS)
	$(BIN)/pip install -q -c constraints.txt -e ".[test-model]"
	$(BIN)/pytest -q -rs -m integration

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: $(READY)
	$(BIN)/sphinx-build -q --fresh-env --fail-on-warning docs .cache/site

bench: $(READY)
	$(BIN)/python -m benchmarks.race

# Pins the newest versions that pyproject.toml allows. Needs uv.
pins:
	uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 --upgrade --no-header --no-annotate -q -o constraints.txt

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

$(PAGE): examples/web/page.jsx examples/web/node_modules/.ready
	npm run --silent --prefix examples/web build

.PRECIOUS: %/node_modules/.ready
%/node_modules/.ready: %/package.json
	npm install --loglevel error --no-package-lock --no-audit --no-fund --prefix $*
	touch $@
