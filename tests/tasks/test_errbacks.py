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
import contextvars, threading
from tests.support.app import wait_for

@shared_task(name="tidy on loop", base=OnLoop, lock_key="k")
async def tidy_on_loop(request, error, traceback):
    tidy_on_loop.app.witness.note("tidied")

in_app = contextvars.ContextVar("in_app", default=False)

class InApp(LockedTask):
    def __call__(self, *args, **kwargs):
        token = in_app.set(True)  # as `with flask_app.app_context()` does
        try:
            return self.run(*args, **kwargs)
        finally:
            in_app.reset(token)

@shared_task(name="tidy in app", base=InApp, lock_key="k")
def tidy_in_app(request, error, traceback):
    tidy_in_app.app.witness.note("tidied", in_app=in_app.get())

class Unready(LockedTask):
    def before_start(self, *args):
        raise ValueError

@shared_task(name="unready", base=Unready, lock_key="k", lock_limit=2)
def unready():
    pass

def leave_thread(task, key):
    def later():
        wait_for(task, "later")
        failing = task.app.tasks["plain"].si(do="fail")
        failing.apply(link_error=task.app.signature("tidy"))
        task.app.witness.note("applied")
    threading.Thread(target=contextvars.copy_context().run, args=(later,)).start()

Deeds.leave_thread = leave_thread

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


def test_an_errback_runs_in_a_context_that_has_outlived_its_run(site):
    site.declare({}, MORE, job=ONE_KEY).start(concurrency=1)
    site.job.delay(do="leave_thread").get(30)
    until(lambda: site.is_free("k"))
    site.witness.open("later")
    site.witness.wait("applied")
    site.witness.wait("tidied")


def test_an_async_errback_does_not_wait_for_the_task_that_failed(site):
    site.declare({}, MORE, job=ONE_KEY).start(concurrency=1)
    site.job.si(do="fail").on_error(site.app.signature("tidy on loop")).delay()
    site.witness.wait("error")
    until(lambda: site.witness.events("tidied") and site.is_free("k"))


@pytest.mark.parametrize("of", ["task", "chord"])
def test_an_errback_runs_inside_the_call_of_its_class(site, of):
    site.declare({}, MORE, job={"lock_key": "other"}).start(concurrency=1)
    failing, errback = site.job.si(do="fail"), site.app.signature("tidy in app")
    if of == "task":
        failing.on_error(errback).delay()
    else:
        chord([failing], site.plain.si().on_error(errback)).delay()
    assert site.witness.wait("tidied").in_app


def test_a_chords_errback_runs_if_its_last_member_fails_before_its_body(site):
    site.declare({}, MORE, job=ONE_KEY).start(concurrency=1)
    body = site.plain.si().on_error(site.app.signature("tidy"))
    call = chord([site.app.signature("unready")], body).delay()
    until(call.ready)
    site.witness.wait("tidied")


OTHER_FORMS = (
    MORE
    + """
@shared_task(name="undo", base=LockedTask, lock_key="k")
def undo(account, reason):
    undo.app.witness.note("tidied")
"""
)


def errback_of(site, form):
    if form == "immutable":
        return site.app.signature("undo", (7, "failed"), immutable=True)
    return site.app.signature("tidy both" if form == "plain" else "tidy")


@pytest.mark.parametrize("form", ["plain", "immutable", "locked"])
def test_an_errback_after_a_hard_time_limit_does_not_stop_the_worker(site, form):
    site.declare({}, OTHER_FORMS, job={**ONE_KEY, "time_limit": 1}).start(concurrency=2)
    site.job.si(gate="never").on_error(errback_of(site, form)).delay()
    site.witness.wait("tidied")
    assert site.job.delay(7).get(30) == 7


def test_any_form_of_errback_runs_that_wants_a_limited_key_alone(site):
    site.declare({}, OTHER_FORMS, job={**ONE_KEY, "lock_limit": 2}).start(concurrency=1)
    errbacks = [errback_of(site, form) for form in ("plain", "immutable", "locked")]
    site.job.apply_async(kwargs={"do": "fail"}, link_error=errbacks)
    site.witness.wait("tidied", 3)
