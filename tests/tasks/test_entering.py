"""Code in a step enters its workflow's key, and takes turns with the other steps."""

import pytest
from celery import group

from celery_redlock import Limit, locked

from ..operating.command import redlock
from ..support.waiting import until
from .test_waiting import ONE_KEY
from .test_workflows import BY_KEY

ENTERING = """
import asyncio
from celery_redlock import Redlock
from tests.support.app import Deeds

def inside(task, key):
    with Redlock.for_app(task.app).lock(key) as lease:
        task.app.tasks["job"](key, "step", 0.2)
        return lease.token

def on_own_loop(task, key):
    async def enter():
        async with Redlock.for_app(task.app).lock(key) as lease:
            task.app.tasks["job"](key, "step", 0.2)
            return lease.token
    return asyncio.run(enter())

Deeds.inside, Deeds.on_own_loop = inside, on_own_loop
Deeds.directly = lambda task, key: task.app.tasks["job"](key, "step", 0.2, do="token")
"""


@pytest.mark.parametrize("depth", [1, 2])
def test_steps_take_turns_however_they_enter_the_key(site, depth):
    site.declare({}, ENTERING, job=BY_KEY, renaming={**BY_KEY, "base": "renaming"})
    site.start(concurrency=6)
    workflow = group(
        *(site.plain.si("7", do=way) for way in ["inside", "directly", "on_own_loop", "directly"]),
        site.job.si("7", "step", 0.2, do="token"),
        site.renaming.si("old", tag="step", sleep=0.2, do="token"),
    )
    for _ in range(depth):
        workflow = locked(workflow, "7", "old")
    assert len(set(workflow.delay().get(30))) == 1
    assert locked(site.renaming.si("old", do="token"), "7").delay().get(30)
    locked(site.job.chunks([("7", "step", 0.2)] * 3, 1), "7").delay().get(30)
    assert site.witness.peak(tag="step") == 1
    assert len(site.witness.events("end", tag="step")) == 9


TASKS = """
import asyncio
from celery import Task, shared_task
from celery_redlock import LockedTask, Redlock
from tests.support.app import Deeds

@shared_task(name="tidy", base=LockedTask, lock_key="k")
def tidy(request, error, traceback):
    tidy.app.witness.note("tidied")

class Noting(Task):
    def on_success(self, *args):
        with Redlock.for_app(self.app).lock("k"):
            self.app.witness.note("tidied")

@shared_task(name="noting", base=Noting)
def noting():
    pass

class OnLoop(LockedTask):
    def __call__(self, *args, **kwargs):
        return asyncio.run(self.run(*args, **kwargs))

@shared_task(name="awaiting", base=OnLoop, lock_key="k")
async def awaiting():
    async with Redlock.for_app(awaiting.app).lock("k", wait=1):
        return "entered"

def eagerly(task, key):
    return task.app.tasks["awaiting"].apply().get(disable_sync_subtasks=False)

Deeds.eagerly = eagerly
"""


def test_steps_under_a_limit_do_not_pass_it(site):
    site.declare(job={**ONE_KEY, "lock_limit": 2}).start()
    steps = [group(site.job.si(n, "step", 1) for n in range(2)) for _ in range(2)]
    for call in [locked(each, Limit("k", 2)).delay() for each in steps]:
        call.get(20)
    assert site.witness.peak(tag="step") <= 2


@pytest.mark.parametrize("way", ["errback of a locked step", "errback", "on_success"])
def test_what_celery_calls_after_a_steps_body_does_not_wait_for_its_workflow(site, way):
    site.declare({}, TASKS, job=ONE_KEY).start(concurrency=2)
    if way == "on_success":
        step = site.app.signature("noting")
    else:
        task = site.plain if way == "errback" else site.job
        step = task.si(do="fail").on_error(site.app.signature("tidy"))
    locked(step, "k").delay()
    until(lambda: site.witness.events("tidied") and site.is_free("k"))


def test_an_eager_async_call_in_a_step_enters_its_own_key_again(site):
    site.declare({}, TASKS, job=ONE_KEY).start(concurrency=2)
    assert site.plain.delay(do="eagerly").get(10) == "entered"
    assert site.job.delay(do="eagerly").get(10) == "entered"
    assert locked(site.plain.si(do="eagerly"), "k").delay().get(10) == "entered"


def test_an_errback_runs_though_its_workflow_has_lost_the_key(site):
    site.declare({"redlock_ttl": 6}, TASKS, job=ONE_KEY).start(concurrency=2)
    locked(site.plain.si(gate="never").on_error(site.app.signature("tidy")), "k").delay()
    site.witness.wait("start")
    assert redlock(site.app, "release", "k", "-y").code == 0
    site.witness.wait("tidied")
