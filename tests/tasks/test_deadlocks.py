"""Of workflows that wait for each other, the youngest gives way."""

import pytest

from celery_redlock import Limit, LockLost, LockTimeout, locked

from ..support.site import results
from ..support.waiting import throughout, until
from .test_order import on_both
from .test_waiting import resting
from .test_workflows import BY_KEY


@on_both
def test_of_two_workflows_that_need_each_others_key_the_younger_fails(site):
    site.declare(job=BY_KEY).start()
    calls = []
    for own, other in "ab", "ba":
        calls.append(locked(site.plain.si(gate="go") | site.job.si(other), own).delay())
        site.witness.wait("start", len(calls))
    site.witness.open("go")
    assert calls[0].get(60) == "b"
    with pytest.raises(LockLost, match=r"deadlock. Give locked\(\) 'a' too"):
        calls[1].get(30)
    until(lambda: site.is_free(["a", "b"]))


LOCKING = """
import asyncio
from celery_redlock import Redlock
from tests.support.app import Deeds

def lock(task, key):
    with Redlock.for_app(task.app).lock(key):
        return key

async def lock_on_loop(task, key):
    async with Redlock.for_app(task.app).lock(key):
        return key

Deeds.lock = lock
Deeds.lock_on_loop = lambda task, key: asyncio.run(lock_on_loop(task, key))
Deeds.call_job = lambda task, key: task.app.tasks["job"](key)
"""


def test_so_it_does_if_a_step_waits_in_its_body(site):
    site.declare({}, LOCKING, job=BY_KEY).start(concurrency=8)
    # How the older and the younger wait. None is in the backlog.
    ways = [("lock", "lock_on_loop"), (None, "lock"), ("call_job", None)]
    calls = []
    for side, (own, other) in enumerate(["ab", "ba"]):
        for n, way in enumerate(pair[side] for pair in ways):
            step = site.plain.si(f"{other}{n}", do=way) if way else site.job.si(f"{other}{n}")
            calls.append(locked(site.plain.si(gate="go") | step, f"{own}{n}").delay())
        site.witness.wait("start", len(calls))
    site.witness.open("go")
    assert results(calls[:3]) == ["b0", "b1", "b2"]
    for call, error in zip(calls[3:], [LockTimeout, LockTimeout, LockLost], strict=True):
        with pytest.raises(error, match=r"deadlock. Give locked\(\) 'a\d' too"):
            call.get(30)


def test_a_step_whose_body_waits_for_a_workflow_that_goes_on_is_left_alone(site):
    site.declare({}, LOCKING, job=BY_KEY).start()
    older = locked(site.plain.si(gate="go"), "b").delay()
    site.witness.wait("start")
    younger = locked(site.plain.si("b", do="lock"), "a").delay()
    until(lambda: site.redis.client.keys("*:waits:*"))
    throughout(7, lambda: not younger.ready())
    site.witness.open("go")
    assert results([older, younger]) == [0, "b"]


def test_so_does_one_whose_step_is_ordered_behind_a_call_that_waits_for_it(site):
    ordered = {"lock_ordered": True}
    site.declare(job=BY_KEY | ordered, both={"lock_keys": ["a", "b"], **ordered}).start()
    workflow = locked(site.plain.si(gate="go") | site.job.si("b"), "a").delay()
    site.witness.wait("start")
    earlier = site.both.delay(1)
    site.witness.open("go")
    assert earlier.get(60) == 1
    with pytest.raises(LockLost, match="deadlock"):
        workflow.get(30)


@pytest.mark.wide
def test_workflows_that_only_wait_for_each_other_are_left_alone(site):
    site.declare(job={"lock_key": Limit("{key}", 2)}, one=BY_KEY).start()
    with site.locks.lock(Limit("b", 2)):
        first = locked(site.plain.si(gate="go") | site.job.si("b"), "a").delay()
        site.witness.wait("start")
        second = locked(site.one.si("a"), Limit("b", 2)).delay()
        until(lambda: resting(site) == 1)
        site.witness.open("go")
        throughout(7, lambda: not (first.ready() or second.ready()))
    assert results([first, second]) == ["b", "a"]
