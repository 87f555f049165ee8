"""Errbacks that run in the process of the task that failed, and want its key."""

import pytest
from celery import chord

from celery_redlock import Shared, locked

from ..operating.command import redlock
from ..support.waiting import until
from .test_entering import TASKS
from .test_waiting import ONE_KEY

MORE = (
    TASKS
    + """
@shared_task(name="tidy both")
def tidy_both(request, error, traceback):
    with Redlock.for_app(tidy_both.app).lock(["a", "k"]):
        tidy_both.app.witness.note("tidied")
"""
)


@pytest.mark.parametrize("end", ["fails", "loses its lease"])
def test_a_chords_errback_runs_however_its_last_member_ends(site, end):
    site.declare({"redlock_ttl": 3}, MORE, job=ONE_KEY).start(concurrency=2)
    body = site.plain.si().on_error(site.app.signature("tidy"))
    chord([site.job.si(gate="go", do="fail")], body).delay()
    site.witness.wait("start")
    if end == "fails":
        site.witness.open("go")
    else:
        assert redlock(site.app, "release", "k", "-y").code == 0
    site.witness.wait("error")
    site.witness.wait("tidied")


@pytest.mark.parametrize("terms", ["limit", "reader"])
def test_an_errback_runs_that_wants_the_failed_tasks_key_alone(site, terms):
    options = {**ONE_KEY, "lock_limit": 2} if terms == "limit" else {"lock_key": Shared("k")}
    site.declare({}, MORE, job=options).start(concurrency=2)
    site.job.si(do="fail").on_error(site.app.signature("tidy")).delay()
    site.witness.wait("error")
    site.witness.wait("tidied")


def test_an_errback_cannot_revive_the_key_that_its_workflow_has_lost(site):
    site.declare({"redlock_ttl": 3}, MORE, job=ONE_KEY)
    worker = site.start(concurrency=1)
    step = site.plain.si(gate="never").on_error(site.app.signature("tidy both"))
    locked(step, "a", "k").delay()
    site.witness.wait("start")
    assert redlock(site.app, "release", "k", "-y").code == 0
    until(lambda: "has lost its lock on some of 'a', 'k'" in worker.logs())
    assert not site.witness.events("tidied")
