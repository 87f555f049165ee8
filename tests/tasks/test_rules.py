"""Limits for each tenant, rates, readers and pauses, on tasks."""

import os
import signal
import threading
from pathlib import Path

import pytest
from celery import Celery

from celery_redlock import ConfigurationError, Limit, LockedTask, Rate, Shared
from celery_redlock._base.clock import now
from celery_redlock.inspect import Inspector

from ..operating.command import redlock
from ..support.looking import await_guards
from ..support.site import results
from ..support.waiting import throughout, until
from ..support.witness import most_in_a_window
from .test_backlog import released, started  # noqa: F401
from .test_waiting import resting

on_both = pytest.mark.parametrize("broker", ["redis", "rabbitmq"])


def echo(a):
    return a


def seats(tag):
    return {"free": 1, "paid": 3}[tag[:4]]


def from_a_file():
    return int(Path("limit").read_text())


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"lock_key": Limit("{nobody}", 2)}, "nobody"),
        ({"lock_keys": [Rate("{a}", lambda x, y, z: 1)]}, "must take the task's arguments"),
        ({"lock_limit": lambda x, y, z: 1}, "must take the task's arguments"),
        ({"lock_key": Shared("{a}"), "lock_limit": 2}, "terms of its own"),
        ({"lock_debounce_max": 5}, "needs a lock_debounce"),
        ({"lock_debounce_max": 1, "lock_debounce": 2}, "needs a lock_debounce"),
        ({"lock_ordered": True, "lock_conflict": "drop"}, "lock_ordered"),
        ({"lock_ordered": True, "lock_debounce": 1}, "lock_ordered"),
        ({"lock_ordered": "sometimes"}, "lock_ordered"),
    ],
)
def test_what_cannot_work_is_refused_at_declaration(options, complaint):
    app = Celery(set_as_current=False)
    with pytest.raises(ConfigurationError, match=complaint):
        app.task(echo, base=LockedTask, shared=False, lazy=False, **options)


def test_a_callable_that_gives_a_bad_rate_fails_the_call_and_says_why():
    app = Celery(set_as_current=False)
    app.conf.redlock_nodes = "memory://"
    task = app.task(echo, base=LockedTask, shared=False, lock_key=Rate("k", lambda a: a))
    assert task("5/s") == "5/s"
    with pytest.raises(ConfigurationError, match="A rate must be like"):
        task("often")


@on_both
def test_each_tenant_has_its_limit_and_all_have_one(site):
    site.declare(job={"lock_keys": [Limit("all", 4), Limit("{tag}", seats)]}).start(concurrency=6)
    tags = ["free1", "free2", "paid1", "paid2"]
    calls = [site.job.delay(n, tag, 0.03, "go") for tag in tags for n in range(20)]
    site.witness.wait("start", 4)
    site.witness.open("go")
    results(calls)
    assert [site.witness.peak(tag=tag) for tag in tags[:2]] == [1, 1]
    assert max(site.witness.peak(tag=tag) for tag in tags[2:]) in (2, 3)
    assert site.witness.peak(task="job") == 4
    if site.redis:  # one write to the queue, and at most one to the backlog
        assert site.redis.client.info("commandstats")["cmdstat_hsetnx"]["calls"] <= 80


@on_both
def test_a_noisy_tenant_does_not_delay_a_quiet_one(site):
    site.declare(job={"lock_keys": [Limit("all", 2), Limit("{tag}", 2)]}).start()
    with site.locks.lock("all"):
        calls = [site.job.delay(tag, tag, 0.01) for tag in ["noisy"] * 60 + ["quiet"] * 3]
        until(lambda: resting(site) == 63)
    results(calls)
    assert started(site)[:8].count("quiet") == 3


@on_both
def test_a_rate_holds_across_workers_oldest_first(site):
    site.declare(job={"lock_key": Rate("k", "10/s")}).start(concurrency=1)
    site.locks.pause("k")
    calls = [site.job.delay(n) for n in range(32)]
    until(lambda: resting(site) == 32)
    site.start(concurrency=1)
    site.locks.resume("k")
    results(calls)
    assert most_in_a_window([start.at for start in site.witness.events("start")], 0.8) <= 10
    assert all(abs(place - key) <= 2 for place, key in enumerate(started(site)))


def test_a_raised_limit_applies_to_calls_that_wait(site):
    (site.folder / "limit").write_text("1")
    site.declare(job={"lock_key": "k", "lock_limit": from_a_file}).start()
    with site.locks.lock("k"):
        calls = [site.job.delay(n, gate="go") for n in range(5)]
        until(lambda: resting(site) == 5)
        (site.folder / "limit").write_text("3")
    site.witness.wait("start", 3)
    throughout(0.3, lambda: len(started(site)) == 3)
    assert "3 of 3 holders" in redlock(site.app, "list").out
    site.witness.open("go")
    results(calls)


def test_readers_run_together_and_in_turn_with_a_writer(site):
    site.declare(job={"lock_key": Shared("k")}, writer={"lock_key": "k"}).start()
    with site.locks.lock("k"):
        calls = []
        for task, gate in [(site.job, "a")] * 3 + [(site.writer, "b"), (site.job, None)]:
            calls.append(task.delay(len(calls), gate=gate))
            until(lambda: resting(site) == len(calls))
    site.witness.wait("start", 3)
    assert "readers: 3" in redlock(site.app, "show", "k").out
    site.witness.open("a")
    site.witness.wait("start", task="writer")
    throughout(0.2, lambda: len(site.witness.events("start")) == 4)
    site.witness.open("b")
    assert results(calls) == list(range(5))


def test_a_task_pauses_its_key_and_an_operator_resumes_it(site):
    site.declare({"redlock_ttl": 600}, job={"lock_key": Rate("k", "100/s")}).start()
    pausing = site.job.delay(do="pause_key")
    pausing.get(30)
    call = site.job.delay(1)
    until(lambda: resting(site) == 1)
    assert pausing.id in redlock(site.app, "list").out
    assert Inspector(site.app).call(site.job, 1).locked
    assert redlock(site.app, "resume", "k").code == 0
    assert call.get(30) == 1
    assert redlock(site.app, "resume", "k").code == 1
    assert redlock(site.app, "pause", "k", "--for", "soon").code == 78
    assert (
        290
        < redlock(site.app, "pause", "k", "--for", "5m", "--json").json["key"]["pause"]["left"]
        <= 300
    )


@pytest.mark.parametrize("longest", [1.5, None], ids=["bounded", "control"])
def test_a_burst_that_never_pauses_still_runs(site, longest):
    site.declare(job={"lock_debounce": 1, "lock_debounce_max": longest}).start()
    for _ in range(40):
        site.job.delay()
        throughout(0.1, lambda: True)
    assert len(started(site)) in ((1, 2, 3) if longest else (0,))


def test_the_first_release_sees_readers_pauses_and_cooldowns_as_holders(site, released):  # noqa: F811
    site.declare(job={"lock_key": "{tag}", "lock_cooldown": 3600}, other={"lock_key": "{tag}"})
    site.job(0, "cooling")
    site.locks.pause("paused")
    with site.locks.lock(Shared("read")):
        old = site.start(package=released)
        site.job.delay(1, "cooling")
        calls = [site.other.delay(2, "paused"), site.other.delay(3, "read")]
        site.witness.wait("waiting", 3)
        assert site.job.delay(4, "theirs").get(30) == 4
        assert Inspector(site.app).call(site.job, 5, "theirs").locked
        assert [start.key for start in site.witness.events("start")] == [0, 4]
    site.locks.resume("paused")
    assert results(calls) == [2, 3]
    assert "Traceback" not in old.logs()


def test_readers_that_wait_for_a_rate_do_not_starve_a_writer(site):
    site.declare(job={"lock_keys": [Rate("api", (1, 0.05)), Shared("k")]}, writer={"lock_key": "k"})
    site.start(concurrency=6)
    for n in range(300):
        site.job.delay(n, sleep=0.2)
    site.witness.wait("start", 3)
    assert site.writer.delay(1).get(30) == 1
    assert resting(site) > 100


def rate_in_a_file():
    return Path("rate").read_text()


def test_a_changed_period_reaches_the_calls_that_wait(site):
    (site.folder / "rate").write_text("1/h")
    site.declare({"redlock_ttl": 3}, job={"lock_key": Rate("k", rate_in_a_file)}).start()
    calls = [site.job.delay(n) for n in range(4)]
    until(lambda: resting(site) == 3)
    (site.folder / "rate").write_text("100/s")
    assert results(calls, 30) == [0, 1, 2, 3]


def test_a_cooldown_holds_for_calls_made_inside_a_lock_on_its_key(site):
    site.declare(job={"lock_key": "sms:{key}", "lock_cooldown": 2})
    with await_guards(site.locks).lock("sms:7"):
        site.job(7)
        site.job(7)
    assert most_in_a_window([start.at for start in site.witness.events("start")], 2) == 1


def test_a_rate_holds_though_before_start_outlasts_the_ttl(site):
    site.declare({"redlock_ttl": 2})
    await_guards(site.locks)
    starts, granted, go = [], threading.Event(), threading.Event()

    class Slow(LockedTask):
        def before_start(self, task_id, args, kwargs):
            if args[0] == "slow":
                granted.set()
                go.wait(5)

    @site.app.task(base=Slow, name="send", lock_key=Rate("sms", "1/s"), shared=False)
    def send(kind):
        starts.append(now())
        go.set()

    slow = threading.Thread(target=send.apply, args=[["slow"]])
    slow.start()
    granted.wait()
    send.apply(["quick"])
    slow.join()
    assert (len(starts), most_in_a_window(starts, 1)) == (2, 1)


SLOW_PRERUN = """
import time
from celery.signals import task_prerun

@task_prerun.connect(weak=False)
def prepare(task, args, **_):
    task.app.witness.note("prerun", key=args[0])
    time.sleep(60 if len(task.app.witness.events("prerun")) == 1 else 0)
"""


def test_a_call_that_waits_for_a_further_key_has_spent_no_start(site):
    site.declare(job={"base": "renaming", "lock_keys": ["{key}", Rate("api", "1/h")]}).start()
    with site.locks.lock("7"):
        call = site.job.delay("old")
        until(lambda: resting(site) == 1)
    assert call.get(30) == "7"


def test_a_child_killed_before_its_body_does_not_stall_a_rate(site):
    site.declare(sabotage=SLOW_PRERUN, job={"lock_key": Rate("sms", "1/s")}).start()
    site.job.delay(1)
    os.kill(site.witness.wait("prerun").pid, signal.SIGKILL)
    site.job.delay(0)
    until(lambda: site.witness.events("start"), 20)  # sooner than the TTL


def reads_or_writes(key):
    return "catalogue" if key == "7" else Shared("catalogue")


def test_a_call_whose_arguments_are_mapped_takes_their_terms_and_cooldown(site):
    sms = {"base": "renaming", "lock_key": "sms:{key}", "lock_cooldown": 600}
    site.declare(sms=sms, job={"base": "renaming", "lock_key": reads_or_writes}).start("threads")
    assert site.sms.delay("7").get(30) == "7"
    site.job.delay("reader", gate="go")
    site.witness.wait("start", task="job")
    cooling, writer = site.sms.delay("old"), site.job.delay("old")  # `__call__` makes that "7"
    for call in cooling, writer:
        site.witness.wait("waiting", id=call.id)
    assert len(site.witness.events("start", key="7")) == 1
    site.witness.open("go")
    assert writer.get(30) == "7"
