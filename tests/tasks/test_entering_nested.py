"""A step that enters its workflow's key beside other locks, and inside transactions."""

import pytest

from celery_redlock import Shared, locked

from ..operating.command import redlock
from .test_waiting import ONE_KEY

DEEDS = """
import asyncio
from celery import Task, shared_task
from celery_redlock import Redlock
from tests.support.app import Deeds

def both(task, key):
    locks = Redlock.for_app(task.app)
    async def enter():
        async with locks.lock("x") as own:
            if key == "in turn":
                async with locks.lock("k"), locks.lock("x", "k") as lease:
                    return own.token, lease.token
            async with locks.lock("x", "k") as lease:
                return own.token, lease.token
    return asyncio.run(enter())

def elsewhere(task, url):
    locks = Redlock(url, prefix=task.app.conf.redlock_prefix, restart_guard=False)
    with locks.lock("k", wait=3):
        return "entered"

def atomic():
    import django
    from django.conf import settings
    if not settings.configured:
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
        settings.configure(DATABASES={"default": database})
        django.setup()
    from django.db import transaction
    return transaction.atomic()

def in_transaction(task, key):
    locks, tokens = Redlock.for_app(task.app), []
    with atomic():
        for name in "kxk":
            with locks.lock(name) as lease:
                tokens.append(lease.token)
    return tokens

class Atomic(Task):
    def __call__(self, *args, **kwargs):
        with atomic():
            self.run(*args, **kwargs)
            with Redlock.for_app(self.app).lock("k", wait=2):
                return "entered"

@shared_task(name="writing", base=Atomic)
def writing():
    with Redlock.for_app(writing.app).lock("k"):
        pass

Deeds.both, Deeds.elsewhere = both, elsewhere
Deeds.in_transaction = in_transaction
"""


@pytest.mark.parametrize("way", ["at once", "in turn"])
def test_a_block_on_a_further_key_and_the_workflows_has_the_later_token(site, way):
    site.declare({}, DEEDS, job=ONE_KEY).start(concurrency=1)
    call = locked(site.plain.si(way, gate="go", do="both"), "k").delay()
    site.witness.wait("start")
    with site.locks.lock("x") as lease:
        earlier = lease.token
    site.witness.open("go")
    own, joint = call.get(30)
    assert own > earlier
    assert joint > earlier


def test_a_step_locks_a_key_of_the_same_name_on_other_nodes(site):
    site.declare({}, DEEDS, job=ONE_KEY).start(concurrency=1)
    other = f"redis://127.0.0.1:{site.redis.port}/9"
    step = site.plain.si(other, do="elsewhere")
    assert locked(step.clone(), "k").delay().get(30) == "entered"
    assert locked(step.clone(), Shared("k")).delay().get(30) == "entered"


def test_a_key_that_a_steps_transaction_enters_again_has_its_latest_token(site):
    site.declare({}, DEEDS, job=ONE_KEY).start(concurrency=1)
    _, further, again = site.plain.delay(do="in_transaction").get(30)
    assert again >= further
    _, further, again = locked(site.plain.si(do="in_transaction"), "k").delay().get(30)
    assert again >= further


def test_a_transaction_around_a_steps_body_does_not_wait_for_itself(site):
    site.declare({}, DEEDS, job=ONE_KEY).start(concurrency=1)
    assert site.app.send_task("writing").get(30) == "entered"
    assert locked(site.app.signature("writing"), "k").delay().get(30) == "entered"


BLOCKS = """
import asyncio, contextvars, threading
from celery import shared_task
from celery_redlock import LockedTask, Redlock
from tests.support.app import Deeds, wait_for

@shared_task(name="helper", base=LockedTask, lock_key="k", lock_max_wait=2)
async def helper():
    return "entered"

@shared_task(name="tidy", base=LockedTask, lock_key="k")
def tidy(request, error, traceback):
    tidy.app.witness.note("tidied")

def twice(task, key):
    locks = Redlock.for_app(task.app)
    async def enter():
        async with locks.lock("k"):
            async with locks.lock("a"):
                pass
            return [await helper(), await helper()]
    return asyncio.run(enter())

def outlive(task, key):
    async def hold(locks=Redlock.for_app(task.app)):
        try:
            async with locks.lock("k"):
                task.app.witness.open("holding")
                wait_for(task, "go on")
                async with locks.lock("a", wait=4):
                    outcome = "entered"
        except Exception as error:
            outcome = repr(error)
        task.app.witness.note("tried", outcome=outcome)
    threading.Thread(target=contextvars.copy_context().run, args=(asyncio.run, hold())).start()
    wait_for(task, "holding")

def same_keys(task, key):
    locks = Redlock.for_app(task.app)
    with locks.lock("x") as own:
        own.token
        with locks.lock("x", "k") as outer:
            first = outer.token
            with locks.lock("x", "k") as inner:
                return first, inner.token

Deeds.twice, Deeds.outlive, Deeds.same_keys = twice, outlive, same_keys
"""


def test_an_awaited_call_leaves_its_callers_key_enterable(site):
    site.declare({}, BLOCKS, job=ONE_KEY).start(concurrency=1)
    assert locked(site.plain.si(do="twice"), "a", "k").delay().get(30) == ["entered"] * 2


def test_a_block_that_outlives_its_workflow_does_not_wait_for_itself(site):
    site.declare({}, BLOCKS, job=ONE_KEY).start(concurrency=1)
    locked(site.plain.si(do="outlive"), "a", "k").delay().get(30)
    site.witness.open("go on")
    assert site.witness.wait("tried").outcome == "entered"


def test_the_same_keys_entered_again_have_no_earlier_token(site):
    site.declare({}, BLOCKS, job=ONE_KEY).start(concurrency=1)
    outer, inner = locked(site.plain.si(do="same_keys"), "k").delay().get(30)
    assert inner >= outer


@pytest.mark.parametrize("where", ["no workflow", "step"])
def test_a_locked_errback_runs_after_its_task_has_lost_the_key(site, where):
    site.declare({"redlock_ttl": 3}, BLOCKS, job=ONE_KEY).start(concurrency=2)
    step = site.job.si(gate="never").on_error(site.app.signature("tidy"))
    (locked(step, "a", "k") if where == "step" else step).delay()
    site.witness.wait("start")
    assert redlock(site.app, "release", "a" if where == "step" else "k", "-y").code == 0
    site.witness.wait("error")
    site.witness.wait("tidied")
