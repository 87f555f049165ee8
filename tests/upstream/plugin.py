"""Loaded into each pytest process that runs Celery's tests. The runner writes its orders."""

import json
import os
from pathlib import Path

import pytest
from celery import Celery
from celery.app import defaults

from .exceptions import ELSEWHERE

ORDERS = json.loads(Path(os.environ["UPSTREAM_ORDERS"]).read_text())

# These reach every app, also those that a test makes for itself.
defaults.DEFAULTS["broker_url"] = os.environ["TEST_BROKER"]
if ORDERS["locked"]:
    Celery.task_cls = "celery_redlock:LockedTask"
    defaults.DEFAULTS["redlock_nodes"] = os.environ["TEST_BACKEND"]


def _note(test, outcome):
    with Path(ORDERS["outcomes"]).open("a") as file:
        print(json.dumps([test, outcome]), file=file)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    ours = [item for item in items if not item.nodeid.startswith(tuple(ELSEWHERE))]
    items[:] = ours[slice(*ORDERS["share"])]
    for item in items:
        _note(item.nodeid, "unfinished")


def pytest_runtest_logreport(report):
    if report.failed or report.skipped or report.when == "call":
        # One that Celery expects to fail may yet pass without us.
        expected = report.skipped and hasattr(report, "wasxfail")
        _note(report.nodeid, "xfailed" if expected else report.outcome)


@pytest.fixture(autouse=True)
def _check_task_class(celery_session_app):
    """A run that had lost its task class would prove nothing."""
    names = {base.__name__ for base in celery_session_app.Task.__mro__}
    assert ("LockedTask" in names) == ORDERS["locked"]
