"""A small chaos run, so that the harness itself stays in working order."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ..support.waiting import need

pytestmark = [pytest.mark.wide, pytest.mark.timeout(400)]

NO_ORDER = """
from celery_redlock._celery import order
order.lacking = lambda *_: []
"""
#: Each workflow gives its keys up at once, and its steps take no notice.
NO_KEEPING = """
from celery_redlock._celery.run import step_guard, workflow_keys
from celery_redlock._quorum.places import Places
from celery_redlock._quorum.rules import Rule
Places.keep = lambda *_, **__: None
workflow_keys.held_by_workflows = lambda places: [Rule(f"lock:{places[0].nonce}", 1, "own")]
step_guard.share_token = lambda lease, places: setattr(lease, "_token", places[0].workflow.token)
# A pause between two steps, so that it takes no luck for another workflow to get in.
from celery_redlock import locked
from tests.chaos import load
def with_a_pause(steps, key):
    steps.tasks[1].set(countdown=2)
    return locked(steps, key)
load.locked = with_a_pause
"""
#: The rate to keep is for a minute, since a busy machine may be too slow to pass one for a second.
NO_RATE = """
from celery_redlock import Rate
from tests.chaos import app, sequences
sequences.RATE_PERIOD = 60
app._NEW_OPTIONS["metered"]["lock_key"] = Rate("{keys[0]}", 1000)
"""
ONLY_THOSE = """
from tests.chaos import load
load._SHARES, load._SLOW = {"event": 2, "workflow": 1, "metered": 1}, 0
"""


def chaos(*arguments, sabotage=""):
    need("redis-server")
    with subprocess.Popen(
        [sys.executable, "-m", "tests.chaos", *arguments],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "CHAOS_SABOTAGE": sabotage},
        stdout=subprocess.PIPE,
        text=True,
    ) as run:
        try:
            report, _ = run.communicate()
        finally:
            run.terminate()  # on this signal it ends what it has started
    return run.returncode, report


def test_a_small_run_finds_nothing_and_refuses_a_stale_write():
    code, report = chaos("--tasks", "150", "--faults", "4")
    assert code == 0, report
    assert " and 4 faults" in report
    assert "Stale holders: 1 provoked" in report


def test_without_the_guards_it_finds_disorder_interleaving_and_an_exceeded_rate():
    sabotage = NO_ORDER + NO_KEEPING + NO_RATE + ONLY_THOSE
    code, report = chaos("--tasks", "120", "--faults", "0", "--burst", sabotage=sabotage)
    shutil.rmtree(report.partition("\n")[0].partition(" are in ")[2])
    assert code == 1
    for kind in ("calls out of order", "interleaved workflows", "exceeded rates"):
        assert f"  {kind}: " in report, report
