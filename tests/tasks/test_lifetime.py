"""Promises 5 and 6: the lock lives as long as the body, and the body no longer than the lock."""

import math
import os
import re
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from billiard.exceptions import TimeLimitExceeded, WorkerLostError

from celery_redlock import LockLost, Redlock
from celery_redlock._base.clock import now
from celery_redlock._lease.watchdog import shared_ledger
from celery_redlock._node.settings import Settings
from celery_redlock._quorum.locking import Attempt
from celery_redlock.inspect import Inspector

from ..support.looking import FORK, granted
from ..support.proxy import Proxy
from ..support.site import POOLS
from ..support.waiting import throughout, until

ONE_KEY = {"lock_key": "k"}
SHORT = {"redlock_ttl": 2}
SUPERVISOR = "from celery_redlock._lease.watchdog import supervisor"
THREAD_ONLY = f"{SUPERVISOR}; supervisor.supervise = id"
#: Far below the default TTL, with room for a loaded machine.
PROMPTLY = 5


def is_dead(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def held_until_the_end(site):
    """Try for the key all through the body. Say whether the body had ended when we got it."""
    site.witness.wait("start")
    until(lambda: granted(site.locks), 60)
    return bool(site.witness.events("end"))


@pytest.mark.parametrize("pool", POOLS)
def test_a_body_that_holds_the_gil_for_three_ttls_keeps_its_lock(site, pool):
    site.declare(SHORT, job=ONE_KEY).start(pool)
    call = site.job.delay(6, do="hold_gil")
    assert held_until_the_end(site)
    assert call.get(30) is True


def test_a_thread_in_place_of_the_watchdog_process_would_lose_it(site):
    site.declare(SHORT, THREAD_ONLY, job=ONE_KEY).start()
    site.job.delay(20, do="hold_gil")
    assert not held_until_the_end(site)


@pytest.mark.wide
def test_a_worker_takes_no_task_until_its_watchdog_is_watching(site, steady):
    slow = (
        f"{SUPERVISOR}; supervisor._PROGRAM = 'import time; time.sleep(4);' + supervisor._PROGRAM"
    )
    site.declare({**SHORT, "redlock_nodes": steady[0].url}, slow, job=ONE_KEY).start()
    assert site.job.delay(3, do="hold_gil").get(30) is True


def test_a_worker_does_not_wait_for_a_watchdog_that_has_ended(site):
    ended = f"{SUPERVISOR}; supervisor._PROGRAM = 'pass'; supervisor._STARTUP = 3600"
    site.declare({}, ended, job=ONE_KEY).start()
    assert site.job.delay(3).get(30) == 3


#: Notes each start of a watchdog, and makes it fail until the gate "mended" opens.
CANNOT_START = f"""{SUPERVISOR}
import sys
def start(where, start=supervisor._start, program=supervisor._PROGRAM, python=sys.executable):
    supervisor._PROGRAM, sys.executable = program, python
    if not app.witness.is_open("mended"):
        %s
    app.witness.note("spawn")
    return start(where)
supervisor._start = start
"""
FAULTS = {
    "Permission denied": "sys.executable = '/dev/null'",
    "No module named 'gone'": "supervisor._PROGRAM = program.replace('celery_redlock', 'gone')",
}


@pytest.mark.parametrize("reason", FAULTS)
@pytest.mark.wide
def test_a_watchdog_that_cannot_start_is_reported_once_and_tried_ever_less_often(site, reason):
    worker = site.declare(SHORT, CANNOT_START % FAULTS[reason], job=ONE_KEY).start()
    call = site.job.delay(1, sleep=3)
    assert held_until_the_end(site)
    assert call.get(30) == 1

    assert site.witness.wait("spawn", 7).at - site.witness.wait("spawn", 6).at > 1.5
    (report,) = re.findall("watchdog cannot start.*", worker.logs())
    assert reason in report
    assert "Traceback" not in worker.logs()
    site.witness.open("mended")
    mended = now()
    until(lambda: site.witness.events("spawn")[-1].at > mended and worker.container.watchdogs())


#: An interrupt lands just as a block is left, and something keeps the exception.
LEFT_OPEN = """
import sys
from celery import shared_task
from celery_redlock import Redlock
kept = []
def interrupt(frame, event, _):
    if event == "call":
        raise TimeoutError
@shared_task(name="careless")
def careless():
    try:
        with Redlock.for_app(app).lock("k"):
            sys.setprofile(interrupt)
    except TimeoutError as error:
        kept.append(error)
        return "interrupted"
"""


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_the_watchdog_does_not_renew_a_block_that_a_plain_task_left_open(site, pool):
    site.declare({}, LEFT_OPEN, job=ONE_KEY).start(pool, concurrency=1)
    assert site.app.send_task("careless").get(30) == "interrupted"
    until(lambda: site.is_free("k"), 15)


@pytest.mark.wide
def test_a_killed_watchdog_is_replaced_even_under_a_body_stuck_in_c(site):
    worker = site.declare({"redlock_ttl": 6}, job=ONE_KEY).start()
    call = site.job.delay(8, do="hold_gil")
    site.witness.wait("start")
    (first,) = worker.container.watchdogs()
    first.kill()
    assert held_until_the_end(site)
    assert call.get(30) is True
    assert len(worker.container.watchdogs()) == 1


def test_a_holder_renews_for_itself_while_the_watchdog_is_frozen(site):
    worker = site.declare(SHORT, job=ONE_KEY).start()
    call = site.job.delay(1, sleep=4)
    site.witness.wait("start")
    worker.container.watchdogs()[0].suspend()
    assert held_until_the_end(site)
    assert call.get(30) == 1


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_a_warm_shutdown_keeps_the_lock_and_then_leaves_nothing(site, pool):
    worker = site.declare(SHORT, job=ONE_KEY).start(pool)
    call = site.job.delay(1, sleep=4)
    site.witness.wait("start")
    (watchdog,) = worker.container.watchdogs()
    folder = watchdog.cmdline()[3]
    watchdog.terminate()  # as systemd does to all of a service's processes
    worker.kill(signal.SIGTERM)
    assert held_until_the_end(site)
    assert call.get(30) == 1
    assert worker.container.exit_code() == 0
    until(lambda: is_dead(watchdog.pid))
    assert not os.access(folder, os.F_OK)
    assert not site.redis.client.exists("unacked", site.app.conf.task_default_queue)


def test_the_lock_is_kept_through_a_broker_outage(site, steady):
    worker = site.declare({**SHORT, "redlock_nodes": steady[0].url}, job=ONE_KEY).start()
    call = site.job.delay(1, sleep=5)
    site.witness.wait("start")
    until(lambda: not site.redis.client.exists("unacked"))
    site.redis.kill()
    assert held_until_the_end(site)
    site.redis.start()
    assert call.get(30) == 1
    assert "Connection to broker lost" in worker.logs()


@pytest.mark.parametrize("death", ["sigkill", "hard limit", "terminate"])
def test_the_key_is_free_once_the_child_is_dead_and_not_before(site, death):
    site.declare(job=ONE_KEY).start()
    limit = {"time_limit": 1} if death == "hard limit" else {}
    call = site.job.apply_async(kwargs={"do": "stuck_in_c"}, **limit)
    pid = site.witness.wait("start").pid
    if death == "terminate":
        call.revoke(terminate=True)  # which the body blocks
        until(lambda: call.state == "REVOKED")
        throughout(1, lambda: not site.is_free("k"))
    if death != "hard limit":
        os.kill(pid, signal.SIGKILL)
    until(lambda: site.is_free("k"), PROMPTLY + 5)
    assert is_dead(pid)
    if death != "terminate":
        with pytest.raises((TimeLimitExceeded, WorkerLostError)):
            call.get(30)
    assert len(site.witness.events("start")) == 1


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_terminated_body_releases_as_it_unwinds(site, pool):
    site.declare(job=ONE_KEY).start(pool)
    call = site.job.delay(gate="never")
    site.witness.wait("start")
    call.revoke(terminate=True)
    assert held_until_the_end(site)


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_the_watchdog_frees_the_keys_of_a_killed_worker(site, pool):
    worker = site.declare(job=ONE_KEY).start(pool)
    site.job.delay(gate="never")
    pid = site.witness.wait("start").pid
    (watchdog,) = worker.container.watchdogs()
    worker.kill()
    until(lambda: site.is_free("k"), PROMPTLY)
    assert is_dead(pid)
    until(lambda: is_dead(watchdog.pid))


def test_the_keys_of_a_dead_host_expire(site):
    worker = site.declare(SHORT, job=ONE_KEY).start()
    site.job.delay(gate="never")
    site.witness.wait("start")
    worker.container.kill_everything()
    until(lambda: site.is_free("k"), PROMPTLY)


SPAWN = {
    "worker_pool_start_method": "spawn",
    "worker_proc_alive_timeout": 60,
    "imports": ["tests.support.worker_app"],
}
CHURN = {
    "max_tasks_per_child": ({"worker_max_tasks_per_child": 1}, []),
    "autoscale": ({}, ["--autoscale", "3,0"]),
    "spawn": (SPAWN, []),
}


@pytest.mark.parametrize(("conf", "args"), CHURN.values(), ids=CHURN)
@pytest.mark.wide
def test_new_children_are_watched_too(site, conf, args):
    site.declare({**SHORT, **conf}, job=ONE_KEY).start(concurrency=2, args=args)
    assert [site.job.delay(n).get(60) for n in range(3)] == [0, 1, 2]
    calls = [site.job.delay(3, do="hold_gil"), site.job.delay(4)]
    assert [call.get(60) for call in calls] == [True, 4]
    assert site.witness.peak() == 1


def test_a_bodys_fork_neither_releases_the_lock_nor_keeps_it(site):
    site.declare(job=ONE_KEY).start()
    site.job.delay(do="fork")
    site.witness.wait("forked")
    assert not site.is_free("k")
    os.kill(site.witness.wait("start").pid, signal.SIGKILL)
    until(lambda: site.is_free("k"), PROMPTLY)
    assert not is_dead(site.witness.wait("forked").pid)
    site.witness.open("orphan")


@pytest.mark.wide
def test_one_body_keeps_a_thousand_leases_for_longer_than_a_ttl(site):
    site.declare({"redlock_ttl": 6}, job=ONE_KEY).start()
    call = site.job.delay(1000, do="hold_many")
    until(lambda: site.witness.events("holding"), 90)
    throughout(7, lambda: not site.is_free("many:999"))
    site.witness.open("after")
    assert call.get(90) == 1000


@pytest.fixture
def cut_off(site, stack, steady):
    """Declare an app whose workers reach the node through a proxy, and make a rival."""

    def declare(sabotage="", **options):
        proxy = stack.enter_context(Proxy(steady[0].port))
        conf = {"redlock_ttl": 6, "redlock_nodes": proxy.url}
        site.declare(conf, sabotage, job={**ONE_KEY, **options})
        return proxy, Redlock(steady[0].url, ttl=6, prefix=site.app.conf.redlock_prefix)

    return declare


@pytest.mark.parametrize("body", [{"gate": "never"}, {"do": "spin"}], ids=["waits", "spins"])
@pytest.mark.parametrize("pool", POOLS)
def test_a_body_is_interrupted_before_a_rival_can_start(site, cut_off, pool, body):
    proxy, rival = cut_off()
    site.start(pool)
    call = site.job.delay(**body)
    site.witness.wait("start")
    proxy.silence()
    with rival.lock("k", wait=30):
        assert site.witness.events("end")
    with pytest.raises(LockLost, match="'k' was lost"):
        call.get(30)
    assert site.witness.events("error", kind="LockLost")


def test_without_the_alarm_the_rival_would_overlap(site, cut_off):
    proxy, rival = cut_off("from celery_redlock._lease.alarm import Alarm; Alarm.arm = lambda _: 0")
    site.start()
    site.job.delay(gate="never")
    site.witness.wait("start")
    proxy.silence()
    with rival.lock("k", wait=30):
        assert not site.witness.events("end")


@pytest.mark.parametrize("deed", ["swallow", "stuck_in_c"])
def test_a_child_that_runs_on_is_killed_in_time_and_not_run_again(site, cut_off, deed):
    proxy, rival = cut_off(acks_late=True, reject_on_worker_lost=True)
    site.start()
    call = site.job.delay(do=deed)
    pid = site.witness.wait("start").pid
    proxy.silence()
    with rival.lock("k", wait=30):
        assert is_dead(pid)
    proxy.heal()
    with pytest.raises(LockLost, match="killed"):
        call.get(30)
    assert site.job.delay(1).get(30) == 1
    assert len(site.witness.events("start", id=call.id)) == 1


def test_a_thread_that_swallows_the_loss_still_fails_with_it(site):
    site.declare(job={**ONE_KEY, "lock_max_hold": 0.5}).start("threads")
    call = site.job.delay(do="swallow")
    site.witness.wait("swallowed")
    site.witness.open("after")
    with pytest.raises(LockLost, match="lock_max_hold"):
        call.get(30)


def test_max_hold_ends_a_hung_body_and_autoretry_can_catch_it(site):
    retry = {"autoretry_for": (LockLost,), "max_retries": 1, "default_retry_delay": 0}
    site.declare(job={**ONE_KEY, "lock_max_hold": 0.5, **retry}).start()
    began = now()
    with pytest.raises(LockLost, match="lock_max_hold"):
        site.job.delay(sleep=100).get(30)
    assert now() - began > 1
    assert [start.retries for start in site.witness.events("start")] == [0, 1]
    until(lambda: site.is_free("k"), PROMPTLY)


def test_continue_only_reports_the_loss(site, cut_off):
    proxy, _ = cut_off(lock_lost="continue")
    worker = site.start()
    call = site.job.delay(do="held_after_gate")
    site.witness.wait("start")
    proxy.silence()
    assert call.get(30) == "finished"
    worker.assert_log_exists("lost its lock on 'k'")


#: The watchdog finds a child's ledger only after it has seen the node come back.
LATE_LEDGER = """
import os, pathlib, threading, time
def rename(path, target, rename=pathlib.Path.rename, worker=os.getpid()):
    def later():
        while not app.witness.is_open("restarted"):
            time.sleep(0.005)
        time.sleep(0.4)
        rename(path, target)
    rename(path, target) if os.getpid() == worker else threading.Thread(target=later).start()
pathlib.Path.rename = rename
"""


@pytest.mark.parametrize("sabotage", ["", LATE_LEDGER], ids=["plain", "late-ledger"])
def test_a_restart_of_the_node_interrupts_no_task(site, servers, sabotage):
    (node,) = servers(1)
    site.declare({"redlock_nodes": node.url}, sabotage, job=ONE_KEY).start()
    first = site.job.delay(do="token", gate="go")
    site.witness.wait("start")
    node.restart()
    site.witness.open("restarted")
    second = site.job.delay(do="token")
    with site.locks.lock("other"):
        assert not site.is_free("k")
        assert len(site.witness.events("start")) == 1
    site.witness.open("go")
    assert first.get(30) < second.get(30)


def test_a_new_worker_removes_the_folder_of_a_dead_host_and_no_other(site):
    worker = site.declare(job=ONE_KEY).start()
    live = Path(worker.container.watchdogs()[0].cmdline()[3])
    dead = Path(tempfile.mkdtemp(prefix="redlock-worker-", dir=live.parent))

    def die_long_ago():
        ledger = shared_ledger.SharedLedger.create(dead, site.locks._locker.settings)
        ledger._words[shared_ledger._HEARTBEAT] = 1

    process = FORK.Process(target=die_long_ago)
    process.start()
    process.join()
    site.start()
    assert (live.exists(), dead.exists()) == (True, False)


#: The soft time limit lands while the first run's mark is being written.
LIMIT_IN_THE_RELEASE = """
import os, signal
from celery_redlock._celery.context import Context
def mark_done(*args, mark_done=Context.mark_done):
    if not app.witness.events("limit"):
        app.witness.note("limit")
        os.kill(os.getpid(), signal.SIGUSR1)
    mark_done(*args)
Context.mark_done = mark_done
"""


@pytest.mark.parametrize("deed", [None, "ignore", "retry_once"])
def test_a_soft_time_limit_that_lands_in_the_release_keeps_no_lock(site, deed):
    options = {**ONE_KEY, "acks_late": True}
    site.declare({}, LIMIT_IN_THE_RELEASE, job=options).start(concurrency=1)
    site.job.delay(1, do=deed)
    site.witness.wait("limit")
    until(lambda: site.is_free("k"), PROMPTLY)
    assert site.redis.client.keys("*:done:*")


#: Holds the main process between finding one child dead and going through the pool's jobs.
SLOW_REAPER = """
from celery.concurrency.asynpool import AsynPool
from tests.support.waiting import until
def flush(pool, child, flush=AsynPool.process_flush_queues):
    flush(pool, child)
    app.witness.note("reaping")
    until(lambda: app.witness.is_open("reap"))
AsynPool.process_flush_queues = flush
"""


def occupy_both_children(site, task):
    """Return an inspector, the children's pids, and the gate at which the last one waits."""
    inspect = site.app.control.inspect(timeout=30, limit=1)
    for n in range(2):
        task.delay(n, gate=n + 1)
    gates = {site.witness.wait("start", key=n).pid: n + 1 for n in range(2)}
    (stats,) = inspect.stats().values()
    # The pool looks at its last child first, and must find that one alive.
    first, last = stats["pool"]["processes"]
    return inspect, first, last, gates[last]


@pytest.mark.parametrize("rival", [False, True], ids=["key free", "key taken"])
def test_a_child_that_dies_while_another_is_reaped_fails_its_task(site, rival):
    worker = site.declare(sabotage=SLOW_REAPER, job=ONE_KEY).start(concurrency=2)
    inspect, first, last, gate_of_last = occupy_both_children(site, site.plain)
    site.witness.open(gate_of_last)
    until(lambda: [task["worker_pid"] for task in inspect.active()["w0@test"]] == [first])

    os.kill(last, signal.SIGSTOP)
    call = site.job.delay(gate="never")
    until(lambda: call.id in worker.logs())
    inspect.ping()  # by now the task is in the child's pipe
    os.kill(first, signal.SIGKILL)
    site.witness.wait("reaping")
    os.kill(last, signal.SIGCONT)
    site.witness.wait("start", task="job")
    os.kill(last, signal.SIGKILL)
    until(lambda: is_dead(last))
    lease = until(lambda: site.locks.try_lock("k"))
    if not rival:
        lease.release()
    site.witness.open("reap")

    with pytest.raises(WorkerLostError):
        call.get(15)
    assert len(site.witness.events("start", task="job")) == 1
    lease.release()


NOTE_REPORTS = """
from billiard.pool import READY
from billiard.queues import _SimpleQueue
def put(queue, message, put=_SimpleQueue.put):
    put(queue, message)
    if message and message[0] == READY:
        app.witness.note("reported")
_SimpleQueue.put = put
"""


def test_a_child_that_dies_while_another_is_reaped_keeps_the_result_that_it_sent(site):
    worker = site.declare(sabotage=SLOW_REAPER + NOTE_REPORTS, job={}).start(concurrency=2)
    inspect, first, last, gate_of_last = occupy_both_children(site, site.job)
    until(lambda: len(inspect.active()["w0@test"]) == 2)

    os.kill(first, signal.SIGKILL)
    site.witness.wait("reaping")
    site.witness.open(gate_of_last)
    site.witness.wait("reported", pid=last)
    os.kill(last, signal.SIGKILL)
    until(lambda: is_dead(last))
    site.witness.open("reap")

    until(lambda: not inspect.active()["w0@test"])
    assert len(set(re.findall(r"exited prematurely.* Job: (\d+)", worker.logs()))) == 1


def test_a_lease_does_not_inherit_the_deadline_of_its_cells_last_one(tmp_path):
    ledger = shared_ledger.SharedLedger.create(tmp_path, Settings.parse("memory://"))
    # The same attempt twice stands for two whose checksums agree.
    attempt = Attempt(b"owner", (b"k",), (1,), (0,), 0.0)
    first = ledger.add(attempt)
    first.valid_until = 1.0
    first.close()
    cell = first._at
    del first
    second = ledger.add(attempt)
    second.grant(30.0, math.inf)
    assert (second._at, second.valid_until) == (cell, 30.0)


INSIDE_A_LOCK = """
from celery_redlock import Redlock
from tests.support.app import Deeds

def call_inside_lock(task, key):
    with Redlock.for_app(task.app).lock("k"):
        task.app.tasks["job"](key, do="swallow")

Deeds.call_inside_lock = call_inside_lock
"""


@pytest.mark.parametrize("more", [{"lock_cooldown": 1}, {}], ids=["cooldown", "plain"])
def test_a_reentered_body_that_swallows_its_loss_is_killed(site, more):
    site.declare({"redlock_ttl": 4}, INSIDE_A_LOCK, job={"lock_key": "k", **more}).start()
    site.plain.delay(7, do="call_inside_lock")
    pid = site.witness.wait("start", task="job").pid
    Inspector(site.app).release("k")
    try:
        until(lambda: site.is_free("k"))
        assert is_dead(pid)
    finally:
        site.witness.open("after")
