"""Only what carries a call or a workflow on shares its place. The rest joins the order anew."""

import pytest

from celery_redlock import locked

from ..support.waiting import throughout, until
from .test_waiting import resting

TASKS = """
from celery import Task, shared_task
from celery_redlock import LockedTask
from tests.support.app import job

class Announcing(Task):
    def on_success(self, *args):
        self.app.tasks["job"].delay("second")

shared_task(job, name="announcing", base=Announcing, bind=True)

@shared_task(name="replacing", base=LockedTask, bind=True, lock_key="other", lock_ordered=True)
def replacing(self):
    try:
        job(self, gate="go")
        return self.replace(self.app.tasks["plain"].si())
    finally:
        self.app.tasks["job"].delay("second")

@shared_task(name="moving", base=LockedTask, bind=True, lock_key="other", lock_ordered=True)
def moving(self):
    return self.replace(self.app.tasks["job"].si("second").set(countdown=0.5))
"""
ORDERED = {"lock_key": "k", "lock_ordered": True}


def order(site):
    return [event.key for event in site.witness.events("start", task="job")]


@pytest.mark.parametrize("sender", ["hook", "errback"])
def test_a_call_that_is_named_like_a_later_step_is_no_step(site, sender):
    site.declare({}, TASKS, job=ORDERED).start(concurrency=2)
    if sender == "hook":
        step, steps = site.app.signature("announcing", kwargs={"gate": "go"}), ["step"]
    else:
        step, steps = site.plain.si(gate="go", do="fail").on_error(site.job.si("second")), []
    locked(step | site.job.si("step"), "k").delay()
    site.witness.wait("start")
    site.job.delay("first")
    site.witness.open("go")
    site.witness.wait("start", len(steps) + 2, task="job")
    assert order(site) == [*steps, "first", "second"]


def test_what_a_body_sends_after_its_replacement_keeps_its_order(site):
    site.declare({}, TASKS, job=ORDERED).start(concurrency=2)
    with site.locks.lock("k"):
        site.app.send_task("replacing")
        site.witness.wait("start")
        site.job.delay("first")
        site.witness.open("go")
        until(lambda: resting(site) == 2)
    site.witness.wait("start", 2, task="job")
    assert order(site) == ["first", "second"]


def test_a_replacement_with_a_countdown_joins_the_order_of_its_own_key(site):
    site.declare({}, TASKS, job=ORDERED).start(concurrency=2)
    site.job.apply_async(["first"], queue=(later := f"{site.app.conf.task_default_queue}.later"))
    site.app.send_task("moving")
    throughout(2, lambda: not order(site))
    site.app.control.add_consumer(later)
    site.witness.wait("start", 2, task="job")
    assert order(site) == ["first", "second"]
