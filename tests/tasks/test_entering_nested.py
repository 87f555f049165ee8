"""A step that enters its workflow's key beside other locks, and inside transactions."""

import pytest

from celery_redlock import Shared, locked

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
