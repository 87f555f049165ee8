"""A replacement's messages are followed through their queues."""

import signal
import subprocess
import sys

import pytest

from ..support.proxy import Proxy
from ..support.waiting import throughout, until
from .test_uniqueness import UNIQUE, collapses
from .test_waiting import resting

DEEDS = """
from celery import group
from tests.support.app import Deeds

def to_many(task, key):
    s = task.app.tasks["plain"].si
    return task.replace(group(s(n).set(queue=key) for n in range(100)))

def to_later(task, key):
    return task.replace(task.app.tasks["plain"].si(key).set(countdown=120))

def to_steps(task, key):
    s = task.app.tasks["plain"].si
    return task.replace(s(1) | s(2) | s(3) | s(4) | s(5) | s(key, "last", gate="never"))

def to_foreign(task, key):
    return task.replace(task.app.signature("foreign", queue=key))

def to_locked(task, key):
    task.app.tasks["plain"].delay(key, "busy", gate="go")
    return task.replace(task.app.tasks["other"].si(key, "never", gate="never"))

Deeds.to_foreign, Deeds.to_locked = to_foreign, to_locked
Deeds.to_many, Deeds.to_later, Deeds.to_steps = to_many, to_later, to_steps
"""


def purge(site, queue):
    with site.app.connection_for_write() as connection:
        return connection.default_channel.queue_purge(queue)


def test_a_step_that_a_new_child_sends_keeps_duplicates_out(site):
    site.declare({"worker_max_tasks_per_child": 1}, DEEDS, job=UNIQUE).start(concurrency=2)
    first = site.job.delay(do="to_steps")
    site.witness.wait("start", tag="last")
    throughout(3, lambda: collapses(site, first))


def test_a_call_asks_once_about_the_queue_of_a_purged_group(site):
    site.declare({}, DEEDS, job=UNIQUE).start(concurrency=1)
    queue = f"{site.app.conf.task_default_queue}.slow"
    site.job.delay(queue, do="to_many")
    until(lambda: site.redis.client.llen(queue) == 100)
    throughout(2.2, lambda: site.redis.client.llen(queue))  # until it is old enough to be missed
    purge(site, queue)
    before = site.redis.client.info()["total_connections_received"]
    assert not site.job.delay(queue, gate="never").deduplicated
    opened = site.redis.client.info()["total_connections_received"] - before
    assert opened < 20


def test_a_replacement_that_is_given_back_and_then_purged_swallows_no_call(site):
    site.declare({"redlock_ttl": 2}, DEEDS, job=UNIQUE).start(concurrency=1)
    first = site.job.delay(do="to_later")
    site.witness.wait("end", task="job")
    throughout(1, lambda: collapses(site, first))
    site.workers[0].container.kill(signal.SIGTERM)
    until(lambda: site.workers[0].container.status != "running")
    assert purge(site, site.app.conf.task_default_queue) == 1
    until(lambda: not collapses(site, first))


FOREIGN = """
import pathlib, sys, time
from celery import Celery

app = Celery(broker=sys.argv[1])

@app.task(name="foreign")
def foreign():
    pathlib.Path(sys.argv[3]).touch()
    time.sleep(30)

app.worker_main(["worker", "-Psolo", "-Q", sys.argv[2], "--without-mingle", "--without-gossip"])
"""


def test_a_replacement_in_a_worker_without_locks_keeps_duplicates_out(site, tmp_path):
    site.declare({}, DEEDS, job=UNIQUE).start(concurrency=1)
    queue, started = f"{site.app.conf.task_default_queue}.slow", tmp_path / "started"
    command = [sys.executable, "-c", FOREIGN, site.app.conf.broker_url, queue, started]
    with subprocess.Popen(command) as worker:
        try:
            first = site.job.delay(queue, do="to_foreign")
            until(started.exists)
            throughout(4, lambda: collapses(site, first, queue))
        finally:
            worker.kill()


MEMBERS = """
import os, signal, time
from celery import group
from tests.support.app import Deeds

def to_chain(task, key):
    first = task.app.tasks["quiet"].si(key).set(task_id=f"before {task.request.id}")
    return task.replace(first | task.app.tasks["plain"].si(key))

def to_doomed(task, how):
    plain, quiet = task.app.tasks["plain"], task.app.tasks["quiet"]
    doomed = {
        "killed": plain.si(do="die"),
        "timed out": plain.si(gate="never").set(time_limit=1),
        "rejected": plain.si(do="reject"),
        "gave up": quiet.si(),
    }[how]
    doomed.set(task_id=f"doomed {task.request.id}")
    return task.replace(group(plain.si(tag="sibling", gate="never"), doomed))

def to_retrying(task, key):
    return task.replace(task.app.tasks["plain"].si(key, "replacement", do="retry_and_tidy"))

def retry_and_tidy(task, key):
    task.app.tasks["plain"].delay(tag="other", gate="never")
    try:
        raise task.retry(countdown=0)
    finally:
        time.sleep(1.2)

def to_pair(task, key):
    member = task.app.tasks["plain"].si(tag="member", gate="never")
    return task.replace(group(member.clone().set(queue=f"{key} {n}") for n in range(2)))

Deeds.to_pair = to_pair
def to_scheduled(task, key):
    plain = task.app.tasks["plain"]
    first = plain.si().set(task_id=f"before {task.request.id}", countdown=60)
    return task.replace(first | plain.si().set(task_id=f"unsent {task.request.id}") | plain.si())

Deeds.to_scheduled = to_scheduled
Deeds.die = lambda task, key: os.kill(os.getpid(), signal.SIGKILL)
Deeds.to_chain, Deeds.to_doomed = to_chain, to_doomed
Deeds.to_retrying, Deeds.retry_and_tidy = to_retrying, retry_and_tidy
"""


def test_a_replacement_that_is_revoked_in_a_backlog_swallows_no_call(site):
    site.declare({"redlock_ttl": 2}, MEMBERS, job=UNIQUE, quiet={"lock_key": "k"}).start()
    with site.locks.lock("k"):
        first = site.job.delay(do="to_chain")
        until(lambda: resting(site) == 1)
        step = site.app.AsyncResult(f"before {first.id}")
        step.revoke()
        until(lambda: step.state == "REVOKED" and not resting(site))
    until(lambda: not collapses(site, first))


@pytest.mark.parametrize("how", ["killed", "timed out", "rejected", "gave up"])
def test_a_replacement_that_has_lost_a_member_swallows_no_call(site, how):
    quiet = {"lock_key": "k", "lock_max_wait": 0.5}
    site.declare({"redlock_ttl": 2}, MEMBERS, job=UNIQUE, quiet=quiet).start()
    with site.locks.lock("k"):
        first = site.job.delay(how, do="to_doomed")
        site.witness.wait("start", tag="sibling")
        if how == "rejected":
            site.witness.wait("error", kind="Reject")
        else:
            until(lambda: site.app.AsyncResult(f"doomed {first.id}").state == "FAILURE")
    until(lambda: not collapses(site, first, how))


def test_a_replacements_queued_retry_keeps_the_claim(site):
    conf = {"redlock_ttl": 2, "worker_disable_prefetch": True}
    site.declare(conf, MEMBERS, job=UNIQUE).start(concurrency=1)
    first = site.job.delay(do="to_retrying")
    site.witness.wait("start", tag="other")
    assert site.redis.client.llen(site.app.conf.task_default_queue) == 1
    throughout(2, lambda: collapses(site, first))


def test_a_running_replacement_keeps_the_claim_beyond_the_unique_ttl(site):
    site.declare({"redlock_ttl": 2, "redlock_unique_ttl": 4}, job=UNIQUE).start()
    first = site.job.delay(do="replace_with_plain")
    site.witness.wait("start", tag="replacement")
    throughout(6, lambda: collapses(site, first))


@pytest.mark.parametrize("how", ["SIGKILL", "SIGQUIT"])
def test_a_replacement_that_loses_a_member_with_its_worker_swallows_no_call(site, how):
    site.declare({"redlock_ttl": 2}, MEMBERS, job=UNIQUE)
    queue = site.app.conf.task_default_queue
    site.start(concurrency=2, args=["-Q", f"{queue},{queue} 0"])
    doomed = site.start(concurrency=1, args=["-Q", f"{queue} 1"])
    first = site.job.delay(queue, do="to_pair")
    until(lambda: len(site.witness.events("start", tag="member")) == 2)
    assert collapses(site, first, queue)
    doomed.container.kill(how)
    until(lambda: doomed.container.status != "running")
    until(lambda: not collapses(site, first, queue))


@pytest.mark.parametrize("which", ["unsent", "before"])
def test_nor_does_one_whose_task_was_just_revoked(site, which):
    site.declare({}, MEMBERS, job=UNIQUE).start(concurrency=1)
    first = site.job.delay(do="to_scheduled")
    site.witness.wait("end", task="job")
    assert collapses(site, first)
    site.app.control.revoke(f"{which} {first.id}")
    assert not collapses(site, first)


@pytest.mark.wide
def test_a_worker_that_comes_back_does_not_hide_the_death_of_the_next(site, stack):
    proxy = stack.enter_context(Proxy(site.redis.port))
    tasks = {"job": UNIQUE, "other": {"lock_key": "k"}}
    site.declare({"redlock_nodes": proxy.url, "redlock_ttl": 6}, DEEDS, **tasks).start(
        concurrency=1
    )
    first = site.job.delay(do="to_locked")
    site.witness.wait("start", tag="busy")
    until(lambda: not site.redis.client.llen(site.app.conf.task_default_queue))
    conf = {
        name: site.app.conf[name]
        for name in ("task_default_queue", "redlock_prefix", "redlock_ttl")
    }
    conf["redlock_nodes"] = site.redis.url
    second = site.declare(conf, DEEDS, **tasks).start(concurrency=1)
    assert collapses(site, first)
    proxy.refusing = True
    proxy.cut()
    site.witness.open("go")
    site.witness.wait("start", tag="never")
    assert collapses(site, first)
    second.container.kill_everything()
    proxy.heal()
    until(lambda: not collapses(site, first), 15)
