"""Code in a step enters its workflow's key, and takes turns with the other steps."""

import pytest
from celery import group

from celery_redlock import ConfigurationError, Limit, locked
from celery_redlock.inspect import Inspector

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
    assert locked(site.renaming.si("old", do="inside"), "7").delay().get(30)
    locked(site.job.chunks([("7", "step", 0.2)] * 3, 1), "7").delay().get(30)
    assert site.witness.peak(tag="step") == 1
    assert len(site.witness.events("end", tag="step")) == 10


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


RECEIVERS = """
from celery import signals
from celery_redlock import Redlock

@signals.task_prerun.connect
@signals.task_postrun.connect
def audit(task, **_):
    with Redlock.for_app(task.app).lock("k"):
        task.app.witness.note("audited", task=task.name)
"""


def test_nor_do_the_receivers_of_a_tasks_signals(site):
    site.declare({}, RECEIVERS, job=ONE_KEY).start(concurrency=1)
    assert site.job.delay(1).get(20) == 1
    assert locked(site.plain.si(2) | site.job.si(3) | site.plain.si(4), "k").delay().get(20) == 4
    until(lambda: len(site.witness.events("audited")) == 10 and site.is_free("k"))


RESPELT = """
from celery_redlock import Redlock
from tests.support.app import Deeds

def respelt(task, key):
    conf = task.app.conf
    with Redlock(conf.broker_url.replace("127.0.0.1", key), prefix=conf.redlock_prefix).lock("k"):
        return key

Deeds.respelt = respelt
"""


def test_a_wait_for_oneself_through_another_name_of_the_node_is_refused(site):
    site.declare({}, RESPELT, job=ONE_KEY).start(concurrency=1)
    job, plain = (task.si("localhost", do="respelt") for task in (site.job, site.plain))
    for call in job, locked(job, "k"), locked(plain, "k"):
        with pytest.raises(ConfigurationError, match=r"would wait for itself.*for_app"):
            call.clone().delay().get(20)
    assert locked(site.plain.si("127.0.0.1", do="respelt"), "k").delay().get(20)


def test_an_eager_async_call_in_a_step_enters_its_own_key_again(site):
    site.declare({}, TASKS, job=ONE_KEY).start(concurrency=2)
    assert site.plain.delay(do="eagerly").get(10) == "entered"
    assert site.job.delay(do="eagerly").get(10) == "entered"
    assert locked(site.plain.si(do="eagerly"), "k").delay().get(10) == "entered"


OUTSIDERS = (
    TASKS
    + """
import contextvars, os, threading
from tests.support.app import wait_for

def enter(app, locks, key, wait=8):
    try:
        with locks.lock(key, wait=wait):
            outcome = "entered"
    except Exception as error:
        outcome = repr(error)
    app.witness.note("tried", outcome=outcome)

def other_prefix(task, key):
    enter(task.app, Redlock(task.app.conf.broker_url, prefix="other", restart_guard=False), key)

def leave_holder(task, key):
    async def hold(locks=Redlock.for_app(task.app)):
        async with locks.lock("k"):
            task.app.witness.open("holding")
            wait_for(task, "go on")
            enter(task.app, locks, "a", 1)
    threading.Thread(target=contextvars.copy_context().run, args=(asyncio.run, hold())).start()
    wait_for(task, "holding")

def leave_child(task, key):
    if not os.fork():
        try:
            wait_for(task, "child")
            enter(task.app, Redlock.for_app(task.app), key)
        finally:
            os._exit(0)

def leave_thread(task, key):
    args = (enter, task.app, Redlock.for_app(task.app), [key, "busy"])
    threading.Thread(target=contextvars.copy_context().run, args=args).start()
    wait_for(task, "lined up")

Deeds.leave_holder = leave_holder
Deeds.other_prefix, Deeds.leave_child, Deeds.leave_thread = other_prefix, leave_child, leave_thread
"""
)


def outcome(site):
    return site.witness.wait("tried").outcome


def test_a_step_locks_the_same_name_under_another_prefix(site):
    site.declare({}, OUTSIDERS, job=ONE_KEY).start(concurrency=1)
    locked(site.plain.si("k", do="other_prefix"), "k").delay()
    assert outcome(site) == "entered"


@pytest.mark.parametrize("shape", ["nested", "two keys", "one key"])
def test_an_errback_runs_whichever_key_its_workflow_has_lost(site, shape):
    site.declare({"redlock_ttl": 3}, OUTSIDERS, job=ONE_KEY).start(concurrency=2)
    step = site.plain.si(gate="never").on_error(site.app.signature("tidy"))
    shapes = {
        "nested": (locked(locked(step, "a"), "k"), "a"),
        "two keys": (locked(step, "a", "k"), "a"),
        "one key": (locked(step, "k"), "k"),
    }
    workflow, lost = shapes[shape]
    workflow.delay()
    site.witness.wait("start")
    assert redlock(site.app, "release", lost, "-y").code == 0
    site.witness.wait("error")
    until(lambda: site.witness.events("tidied"))
    until(lambda: site.is_free("k"))


def test_a_fork_that_outlives_its_workflow_locks_like_anyone_else(site):
    site.declare({}, OUTSIDERS, job=ONE_KEY).start(concurrency=1)
    locked(site.plain.si("k", do="leave_child"), "k").delay().get(30)
    until(lambda: site.is_free("k"))
    site.witness.open("child")
    assert outcome(site) == "entered"


def test_a_fork_that_outlives_its_step_does_not_enter_beside_the_next(site):
    site.declare({}, OUTSIDERS, job=ONE_KEY).start(concurrency=1)
    steps = site.plain.si("k", do="leave_child") | site.plain.si(tag="next", gate="next")
    locked(steps, "k").delay()
    until(lambda: site.witness.events("start", tag="next"))
    site.witness.open("child")
    tried = outcome(site)
    site.witness.open("next")
    assert "LockTimeout" in tried


@pytest.mark.parametrize("workflow", ["has ended", "goes on"])
def test_a_wait_that_outlives_its_step_goes_on_like_anyone_elses(site, workflow):
    site.declare({}, OUTSIDERS, job=ONE_KEY).start(concurrency=1)
    steps = site.plain.si("k", do="leave_thread") | site.plain.si(tag="next", gate="next")
    with site.locks.lock("busy"):
        locked(steps, "k").delay()
        until(lambda: Inspector(site.app).key("busy").in_line)
        site.witness.open("lined up")
        site.witness.wait("start", tag="next")
        if workflow == "has ended":
            site.witness.open("next")
            until(lambda: site.is_free("k"))
    tried = outcome(site)
    site.witness.open("next")
    assert ("entered" if workflow == "has ended" else "LockTimeout") in tried


def test_an_errback_runs_for_a_refused_step_whose_class_has_a_call(site):
    site.declare({}, TASKS, own={**ONE_KEY, "base": "renaming"}).start(concurrency=1)
    step = site.own.si("x").set(queue="late").on_error(site.app.signature("tidy"))
    locked(site.plain.si() | step, "k").delay()
    until(lambda: site.redis.client.llen("late"))
    assert redlock(site.app, "release", "k", "-y").code == 0
    site.start(concurrency=1, args=["-Q", "late"])
    site.witness.wait("tidied")


def test_a_block_that_outlives_its_step_takes_turns_with_the_next(site):
    site.declare({}, OUTSIDERS, job=BY_KEY).start(concurrency=1)
    steps = site.plain.si(do="leave_holder") | site.job.si("a", "next", gate="next")
    locked(steps, "a", "k").delay()
    site.witness.wait("start", tag="next")
    site.witness.open("go on")
    assert "LockTimeout" in outcome(site)
