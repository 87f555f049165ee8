# Each target does its own set-up: a virtual environment, and Redis if it is missing.
PYTHON ?= python3
# Not .venv, where tox leaves a pointer to its own environment.
VENV ?= .venv-make
ARGS ?=

.PHONY: demo demo-web test test-wide lint chaos simulate bench redis

demo: $(VENV)/.base redis
	@$(VENV)/bin/python examples/demo.py

demo-web: $(VENV)/.web redis
	@$(VENV)/bin/python examples/demo_web.py $(ARGS)

test: $(VENV)/.test redis
	$(VENV)/bin/pytest -n 6 -m "not wide" $(ARGS)

test-wide: $(VENV)/.test redis
	$(VENV)/bin/pytest -n 6 -m wide $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	$(VENV)/bin/tox config -e ALL -k pass_env >/dev/null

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

$(VENV)/.%: $(VENV)/.base
	@$(VENV)/bin/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@
