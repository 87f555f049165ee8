"""Only what carries a call or a workflow on shares its place. The rest joins the order anew."""

import pytest
from celery import chord, group

from celery_redlock import locked

from ..support.site import results
from ..support.waiting import throughout, until
from .test_waiting import resting

TASKS = """
from celery import Task, current_app, shared_task, signals
from celery_redlock import LockedTask
from tests.support.app import Deeds, job

@signals.after_task_publish.connect
def audit(sender, **_):
    if sender == "audited":
        current_app.tasks["job"].delay("second")

def grow(task, lazy):
    step = task.app.tasks["plain"].si
    added = task.add_to_chord(step(gate="go") | step(tag="added"), lazy)
    if lazy:
        added.delay()

Deeds.grow = grow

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


def test_what_is_sent_beside_a_workflows_steps_is_no_step(site):
    site.declare(polling_backend(site), TASKS, job=ORDERED, audited={"base": "plain"}).start(
        concurrency=2
    )
    step, second, later = site.plain.si, site.job.si("second"), site.job.si("step")
    senders = {
        "hook": lambda gate: site.app.signature("announcing", kwargs={"gate": gate}) | later,
        "receiver": lambda gate: step(gate=gate) | site.audited.si() | later,
        "poll's receiver": lambda gate: chord([step(gate=gate), step()], site.audited.si()),
        "errback": lambda gate: step(gate=gate, do="fail").on_error(second) | later,
        "chord": lambda gate: chord([step(gate=gate, do="fail"), step()], step().on_error(second)),
    }
    for name, workflow in senders.items():
        before, starts = len(order(site)), len(site.witness.events("start"))
        locked(workflow(name), "k").delay()
        site.witness.wait("start", starts + 1)
        site.job.delay("first")
        site.witness.open(name)
        expected = ["step"] * (name in ("hook", "receiver")) + ["first", "second"]
        site.witness.wait("end", before + len(expected), task="job")
        assert order(site)[before:] == expected, name


@pytest.mark.parametrize("lazy", [True, False])
def test_a_chord_that_grows_keeps_its_lock(site, lazy):
    site.declare({}, TASKS, job=ORDERED).start(concurrency=2)
    header = [site.plain.si(lazy, do="grow"), site.plain.si()]
    call = locked(chord(header, site.plain.si(do="keys")), "k").delay()
    site.witness.wait("end", 2)
    throughout(0.5, lambda: not site.is_free("k"))
    site.witness.open("go")
    assert call.get(30) == ["k"]
    until(lambda: site.is_free("k"))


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


def polling_backend(site):
    (folder := site.folder / "results").mkdir()
    return {"result_backend": f"file://{folder}"}


STUCK = """
from celery import group
from tests.support.app import Deeds

def to_stuck(task, key):
    step = task.app.tasks["plain"].si
    return task.replace(group(step(do="ignore"), step()))

Deeds.to_stuck = to_stuck
"""


def test_a_chord_that_is_polled_for_in_vain_frees_its_key(site):
    site.declare(polling_backend(site), STUCK, job={**ORDERED, "lock_key": "{key}"}).start()
    step = site.plain.si
    expiring = step().set(countdown=1, expires=0.5) | step()
    locked(group(expiring, step()), "expired").delay()
    locked(chord([chord([step(do="ignore"), step()], step()), step()], step()), "nested").delay()
    site.job.delay("ordered", do="to_stuck")
    locked(group(step().set(queue="lost"), step()), "lost").delay()
    until(lambda: site.redis.client.delete("lost"))
    site.witness.wait("error", 3)  # one task has replaced itself, and two have raised `Ignore`
    keys = ["expired", "nested", "ordered", "lost"]
    assert results([site.job.delay(key) for key in keys]) == keys


def test_nor_does_it_hold_up_an_order_under_a_limit(site):
    site.declare(polling_backend(site), STUCK, job={**ORDERED, "lock_limit": 2}).start()
    site.job.delay("first", do="to_stuck")
    site.witness.wait("end", 2, task="plain")
    assert results([site.job.delay(n) for n in range(10)]) == [*range(10)]


def test_chords_that_are_only_between_polls_keep_it(site):
    site.declare(polling_backend(site), job=ORDERED).start()
    step = site.plain.si
    inner = chord([step(sleep=1), step()], step(do="keys"))
    call = locked(chord([chord([inner, step()], step()), step()], step(do="keys")), "k").delay()
    assert results([call]) == [["k"]]


POLLS = """
from celery import signals
from tests.support.app import wait_for

@signals.task_postrun.connect
def linger(task, kwargs, state, **_):
    if task.name == "celery.chord_unlock":
        task.app.witness.note("polled", state=state)
    elif kwargs.get("tag") == "last member":
        task.app.witness.note("stored")
        wait_for(task, "outage")
"""


def interrupt_backend(site):
    """Once every member has its result, make the result backend raise for two polls."""
    site.witness.wait("stored")
    polls, folder = len(site.witness.events("polled")), site.folder / "results"
    away = folder.rename(site.folder / "away")
    folder.touch()
    site.witness.open("outage")
    site.witness.wait("polled", polls + 2)
    folder.unlink()
    away.rename(folder)


def test_a_workflow_outlives_a_short_outage_of_the_result_backend(site):
    site.declare(polling_backend(site), POLLS, job=ORDERED).start(concurrency=1)
    step = site.plain.si
    call = locked(chord([step(), step(tag="last member")], step(do="keys")), "k").delay()
    interrupt_backend(site)
    assert results([call], 20) == [["k"]]
