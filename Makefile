# Each target does its own set-up: a virtual environment, and Redis if it is missing.
PYTHON ?= python3
# Not .venv, where tox leaves a pointer to its own environment.
VENV ?= .venv-make
ARGS ?=

.PHONY: demo demo-web test test-wide test-all lint user-types chaos simulate bench redis

demo: $(VENV)/.base redis
	@$(VENV)/bin/python examples/demo.py

demo-web: $(VENV)/.web redis
	@$(VENV)/bin/python examples/demo_web.py $(ARGS)

test: $(VENV)/.test redis
	$(VENV)/bin/pytest -n 6 -m "not wide" $(ARGS)

test-wide: $(VENV)/.test redis
	$(VENV)/bin/pytest -n 5 -m "wide and not rest" $(ARGS)

test-all: $(VENV)/.test redis
	$(VENV)/bin/pytest -n 5 $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint user-types
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	$(VENV)/bin/tox config -e ALL -k pass_env >/dev/null

# What a user's mypy and pyright say. The stubs stay apart: they would change what mypy says of us.
user-types: export PYTHONPATH = $(abspath $(VENV)/typing):$(CURDIR)
user-types: $(VENV)/.lint $(VENV)/typing/.done
	cd tests/typing && $(abspath $(VENV))/bin/mypy
	$(VENV)/typing/node_modules/.bin/pyright --pythonpath $(VENV)/bin/python --project tests/typing

chaos: $(VENV)/.test redis
	$(VENV)/bin/python -m tests.chaos $(ARGS)

simulate: $(VENV)/.test
	$(VENV)/bin/python -m tests.simulation $(ARGS)

bench: $(VENV)/.bench redis
	$(VENV)/bin/python -m benchmarks $(ARGS)

redis:
	@sh scripts/need-redis

$(VENV)/.base: pyproject.toml
	@echo "Installing into $(VENV)"
	@$(PYTHON) -m venv $(VENV)
	@$(VENV)/bin/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/typing/.done: $(VENV)/.base
	@$(VENV)/bin/pip install --quiet --disable-pip-version-check --upgrade --target $(@D) celery-types
	@npm install --silent --no-audit --no-fund --no-update-notifier --prefix $(@D) pyright
	@touch $@

$(VENV)/.%: $(VENV)/.base
	@$(VENV)/bin/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@
