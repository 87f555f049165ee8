"""Waiting takes no slot, loses nothing, and ends when it should."""

import datetime
import os
import shutil
import signal
import time

import pytest
from celery import chain
from celery.exceptions import TaskRevokedError, WorkerLostError
from kombu.common import Broadcast

from celery_redlock import LockTimeout
from celery_redlock.inspect import Inspector

from ..support.looking import leftovers
from ..support.processes import rabbitmq
from ..support.proxy import Proxy
from ..support.site import POOLS, results
from ..support.waiting import throughout, until

ONE_KEY = {"lock_key": "k"}


def waiters(site):
    return {event.id for event in site.witness.events("waiting")}


def resting(site):
    return Inspector(site.app).backlog()


def park(site, count, **options):
    """Hold the key, and send calls that have all come to rest."""
    lease, before = site.locks.try_lock("k"), resting(site)
    calls = [site.job.apply_async([n], **options) for n in range(count)]
    until(lambda: resting(site) == before + count)
    return lease, calls


def published(site):
    return site.redis.client.info("commandstats")["cmdstat_lpush"]["calls"]


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.parametrize("pool", POOLS)
def test_waiters_take_no_slot_and_run_oldest_first(site, pool):
    site.declare(job={**ONE_KEY, "max_retries": 0}).start(pool, concurrency=1)
    lease, calls = park(site, 20)
    assert site.plain.delay(99).get(30) == 99
    lease.release()
    assert results(calls) == list(range(20))
    starts = site.witness.events("start", task="job")
    assert [start.key for start in starts] == list(range(20))
    assert {start.retries for start in starts} == {0}


def test_waiting_costs_no_message_no_hook_no_state_and_no_polling(site):
    worker = site.declare(job={**ONE_KEY, "base": "hooked", "track_started": True}).start()
    site.witness.open("hook")
    lease, calls = park(site, 10)
    throughout(1.5, lambda: len(site.witness.events("waiting")) == 10)
    assert {call.state for call in calls} == {"PENDING"}
    lease.release()
    results(calls)
    assert published(site) == 10
    assert not site.witness.events("on_retry")
    assert "WARNING" not in worker.logs().partition(" ready.")[2]

    running = site.job.delay(gate="go")
    until(lambda: running.state == "STARTED")


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_task_that_has_waited_is_the_same_task(site):
    conf = {"accept_content": ["json", "pickle"], "task_queue_max_priority": 9}
    site.declare(conf, job=ONE_KEY)
    queue = f"{site.app.conf.task_default_queue}-other"
    site.start(args=["-Q", queue])
    lease = site.locks.try_lock("k")
    expires = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
    first = site.job.s({1}, do="describe").set(
        serializer="pickle",
        compression="gzip",
        headers={"custom": "kept"},
        argsrepr="(hidden)",
        kwargsrepr="{hidden}",
        priority=3,
        queue=queue,
        expires=expires,
        retries=2,
    )
    call = chain(first, site.plain.s().set(queue=queue)).delay()
    until(lambda: resting(site))
    lease.release()

    assert call.get(30) == {
        "id": call.parent.id,
        "retries": 2,
        "custom": "kept",
        "reprs": ["(hidden)", "{hidden}"],
        "priority": 3,
        "queue": queue,
        "expires": expires.isoformat(),
        "key_type": "set",
    }
    assert len(site.witness.events("start", task="job")) == 1


@pytest.mark.timeout(200)
def test_a_long_wait_outlasts_rabbitmqs_consumer_timeout(site, stack):
    url = stack.enter_context(rabbitmq("consumer_timeout = 5000"))
    worker = site.declare({"broker_url": url}, job=ONE_KEY).start()
    lease, calls = park(site, 3)
    throughout(7, lambda: "PRECONDITION_FAILED" not in worker.logs())
    lease.release()
    assert results(calls) == [0, 1, 2]


STATIC_PREFETCH = {
    "eta limit": ("redis", {"worker_eta_task_limit": 6}),
    "no prefetch": ("redis", {"worker_disable_prefetch": True}),
    "rabbitmq quorum queue": ("rabbitmq", {"task_default_queue_type": "quorum"}),
}


@pytest.mark.parametrize(("broker", "conf"), STATIC_PREFETCH.values(), ids=STATIC_PREFETCH)
def test_where_prefetch_cannot_grow_other_tasks_still_flow(site, conf):
    site.declare(conf, job=ONE_KEY).start(concurrency=1)
    lease, calls = park(site, 20)
    assert site.plain.delay(99).get(30) == 99
    lease.release()
    assert results(calls) == list(range(20))
    assert len(site.witness.events("start", task="job")) == 20


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_waiters_honour_revoke_expiry_and_their_limit(site):
    site.declare(job=ONE_KEY, hasty={**ONE_KEY, "lock_max_wait": 0.5}).start()
    lease, (revoked, last) = park(site, 2)
    stamped = site.job.s().stamp(batch="b").delay()
    expiring, hasty = site.job.apply_async(expires=2), site.hasty.delay()
    until(lambda: Inspector(site.app).waiter(stamped.id))
    revoked.revoke()
    site.app.control.revoke_by_stamped_headers({"batch": "b"})

    for call in (revoked, stamped, expiring):
        with pytest.raises(TaskRevokedError):
            call.get(30)
    with pytest.raises(LockTimeout, match=r"after 0\.5 s"):
        hasty.get(30)
    until(lambda: resting(site) == 1)
    lease.release()
    assert last.get(30) == 1
    assert len(site.witness.events("start")) == 1


def test_waiters_honour_the_rate_limit(site):
    site.declare(job={**ONE_KEY, "rate_limit": "5/s"}).start()
    lease, calls = park(site, 6)
    lease.release()
    results(calls)
    starts = site.witness.events("start")
    assert starts[-1].at - starts[0].at > 0.7


def test_a_free_lock_does_not_wait_for_a_worker_with_no_free_slot(site):
    site.declare(job=ONE_KEY)
    other = f"{site.app.conf.task_default_queue}-other"
    site.start(concurrency=1)
    lease, older = park(site, 3)
    blocker = site.plain.delay(gate="go")
    site.witness.wait("start")
    site.start(args=["-Q", other])
    younger = [site.job.apply_async([n], queue=other) for n in range(3)]
    until(lambda: resting(site) == 6)
    lease.release()
    assert results(younger) == [0, 1, 2]
    site.witness.open("go")
    assert results([blocker, *older]) == [0, 0, 1, 2]


def test_a_worker_cut_off_from_the_nodes_gives_its_tasks_to_the_others(site, stack):
    proxy = stack.enter_context(Proxy(site.redis.port))
    behind_proxy = f"import sys\nif 'w0@test' in sys.argv: conf['redlock_nodes'] = '{proxy.url}'"
    site.declare({"redlock_ttl": 6}, behind_proxy, job=ONE_KEY).start()
    lease, calls = park(site, 5)
    proxy.refusing = True
    proxy.cut()
    calls += [site.job.delay(n) for n in range(5, 10)]
    until(lambda: len(waiters(site)) == 10)
    site.start()
    lease.release()
    assert results(calls) == list(range(10))


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_waiters_run_after_the_lock_nodes_are_wiped(site, servers):
    nodes = servers(3)
    site.declare({"redlock_nodes": [node.url for node in nodes]}, job=ONE_KEY).start()
    lease, calls = park(site, 5)
    for node in nodes:
        node.kill()
    lease.release()
    calls.append(site.job.delay(5))
    until(lambda: len(waiters(site)) == 6)
    for node in nodes:
        node.start()
    assert results(calls) == list(range(6))
    assert site.witness.peak() == 1


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_waiters_run_once_after_a_broker_reconnect(site, stack, pool, steady):
    port = int(site.broker_url.rstrip("/").rpartition(":")[2])
    proxy = stack.enter_context(Proxy(port))
    conf = {"broker_url": site.broker_url.replace(str(port), str(proxy.port))}
    site.declare({**conf, "redlock_nodes": steady[0].url}, job=ONE_KEY).start(pool)
    lease, calls = park(site, 8)
    proxy.cut()
    site.workers[0].assert_log_exists("Connection to broker lost")
    lease.release()
    assert results(calls) == list(range(8))
    assert site.job.delay(8).get(30) == 8
    assert len(site.witness.events("start")) == 9


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_waiters_outlive_a_crash_of_the_redis_that_is_both_broker_and_node(site, pool):
    worker = site.declare(job=ONE_KEY).start(pool)
    lease, calls = park(site, 4)
    site.redis.client.save()  # they are as durable as the queue
    site.redis.kill()
    lease.release()
    worker.assert_log_exists("Connection to broker lost")
    site.redis.start()
    assert results(calls) == list(range(4))
    assert len(site.witness.events("start", task="job")) == 4


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_waiters_outlive_their_worker(site, stop):
    worker = site.declare(job=ONE_KEY).start()
    lease, calls = park(site, 6)
    worker.kill(stop)
    worker.container.exit_code()
    lease.release()
    site.start()
    assert results(calls) == list(range(6))
    assert len(site.witness.events("start")) == 6


def test_a_child_that_dies_while_it_tries_the_lock_loses_no_task(site):
    die_once = """
import os
from celery_redlock._celery.run.admission import Admission
admit = Admission.decide
def dying(*args):
    if not (folder / "died").exists():
        (folder / "died").touch()
        os.kill(os.getpid(), 9)
    return admit(*args)
Admission.decide = dying"""
    site.declare(sabotage=die_once, job=ONE_KEY).start()
    assert site.job.delay(1).get(30) == 1
    assert (site.folder / "died").exists()


def test_a_limit_is_reached_and_never_passed(site, steady):
    conf = {"redlock_nodes": [node.url for node in steady[:3]]}
    site.declare(conf, job={**ONE_KEY, "lock_limit": 3}).start(workers=2)
    calls = [site.job.delay(n, gate="go", sleep=0.01) for n in range(30)]
    until(lambda: len(site.witness.events("start")) == 3 and len(waiters(site)) >= 27)
    site.witness.open("go")
    assert results(calls) == list(range(30))
    assert site.witness.peak() == 3


def test_opposite_transfers_all_run_one_at_a_time(site, steady):
    conf = {"redlock_nodes": [node.url for node in steady[:3]]}
    site.declare(conf, job={"lock_keys": ["account:{key}", "account:{tag}"]}).start(workers=2)
    calls = [site.job.delay(*pair, sleep=0.005) for pair in ["ab", "ba", "bc", "ca"] * 10]
    assert results(calls) == list("abbc" * 10)
    assert site.witness.peak() == 1


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_every_worker_runs_its_own_copy_of_a_broadcast(site):
    listen = "from kombu.common import Broadcast; conf['task_queues'] = [Broadcast('all')]"
    site.declare({"task_queues": [Broadcast("all")]}, listen, job=ONE_KEY).start(workers=2)
    site.job.apply_async(kwargs={"sleep": 0.2}, queue="all", declare=[Broadcast("all").exchange])
    site.witness.wait("end", 2)
    assert site.witness.peak() == 1


def test_nothing_is_left_behind(site):
    conf = {"broker_transport_options": {"visibility_timeout": 2}, "redlock_unique_ttl": 1}
    site.declare(conf, job={**ONE_KEY, "lock_unique": "until_done"}).start()
    results([site.job.delay(n, sleep=0.01) for n in range(20)])
    until(lambda: not leftovers(site.redis, site.app.conf.redlock_prefix), 15)
    assert not site.redis.client.keys("*backlog*") + site.redis.client.keys("unacked")


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_waiters_do_not_wait_for_a_worker_that_drains_its_pool(site, pool):
    worker = site.declare(job=ONE_KEY).start(pool)
    site.plain.delay(gate="go")
    lease, calls = park(site, 10)
    site.plain.delay().get(30)
    worker.kill(signal.SIGTERM)
    site.start()
    lease.release()
    assert results(calls) == list(range(10))
    assert worker.container.status == "running"


def test_under_a_rate_limit_a_waiter_goes_before_later_calls(site):
    site.declare(job={**ONE_KEY, "rate_limit": "5/s"}).start()
    lease, (waiter,) = park(site, 1)
    site.plain.delay().get(30)
    for n in range(1, 40):
        site.job.delay(n, sleep=0.01)
    site.plain.delay().get(30)  # by now they fill the rate limit's queue
    lease.release()
    assert waiter.get(30) == 0
    assert [start.key for start in site.witness.events("start", task="job")].index(0) < 10


def test_a_solo_worker_stops_between_waiters(site):
    worker = site.declare(job=ONE_KEY).start("solo", 1)
    lease = site.locks.try_lock("k")
    for n in range(6):
        site.job.delay(n, sleep=0.1, gate="go")
    until(lambda: resting(site) == 6)
    lease.release()
    site.witness.wait("start")
    worker.kill(signal.SIGTERM)
    site.witness.open("go")
    worker.container.exit_code()
    assert len(site.witness.events("start")) == 1


def test_a_started_body_is_not_run_again_though_the_workers_folder_is_gone(site):
    worker = site.declare({"worker_max_tasks_per_child": 1}, job=ONE_KEY).start(concurrency=1)
    shutil.rmtree(worker.container.watchdogs()[0].cmdline()[3])
    site.job.delay(1).get(30)
    call = site.job.delay(2, gate="never")
    os.kill(site.witness.wait("start", key=2).pid, signal.SIGKILL)
    with pytest.raises(WorkerLostError):
        call.get(30)


@pytest.mark.parametrize(
    ("conf", "options"),
    [({}, {"time_limit": 4}), ({"task_time_limit": 4}, {"lock_cooldown": 1, "acks_late": True})],
    ids=["of the task", "of the worker"],
)
def test_a_hung_node_does_not_use_up_a_time_limit(site, servers, conf, options):
    (node,) = servers(1)
    conf = {"redlock_nodes": node.url, "redlock_node_timeout": 10, **conf}
    site.declare(conf, job=options).start(concurrency=1)
    node.freeze()
    call = site.job.delay(1)
    until(lambda: site.witness.events("waiting") or call.ready())
    node.thaw()
    assert call.get(30) == 1


#: The first grant is slow enough to be asked for again, and the node hangs just then.
HANG_AFTER_A_SLOW_GRANT = """
import os, signal, time
from celery_redlock._quorum.locking import Locking
def acquire(*args, acquire=Locking.acquire, **terms):
    outcome = yield from acquire(*args, **terms)
    if not app.witness.events("granted"):
        app.witness.note("granted")
        os.kill({pid}, signal.SIGSTOP)
        time.sleep(1.1)
    return outcome
Locking.acquire = acquire
"""


def test_nor_does_one_that_hangs_after_a_slow_grant(site, servers):
    (node,) = servers(1)
    conf = {"redlock_nodes": node.url, "redlock_node_timeout": 10}
    sabotage = HANG_AFTER_A_SLOW_GRANT.format(pid=node._process.pid)
    site.declare(conf, sabotage, job={"time_limit": 6}).start(concurrency=1)
    call = site.job.delay(1)
    until(lambda: site.witness.events("waiting") or call.ready())
    node.thaw()
    assert call.get(30) == 1
    assert site.witness.events("waiting")


@pytest.mark.parametrize("options", [{"lock_conflict": "drop"}, {"lock_cooldown": 1}], ids=str)
def test_max_wait_holds_in_an_outage(site, servers, options):
    (node,) = servers(1)
    site.declare({"redlock_nodes": node.url}, job={"lock_max_wait": 0.5, **options}).start()
    node.kill()
    with pytest.raises(LockTimeout):
        site.job.delay(1).get(30)


#: Connecting takes over a third of the time limit.
FAR_NODE = """
import time
from celery_redlock._node.dial import Dialer
Dialer.dial = lambda *args, dial=Dialer.dial: time.sleep(3.1) or dial(*args)
"""


def test_a_new_child_has_time_to_connect_within_its_tasks_time_limit(site):
    conf = {"worker_max_tasks_per_child": 1, "redlock_node_timeout": 10}
    site.declare(conf, FAR_NODE, job={"time_limit": 9}).start(concurrency=1)
    assert site.job.delay(1).get(30) == 1
    assert not waiters(site)


#: Each reading of a mark takes a while, and as long as it may if that is less.
SLOW_MARKS = """
import time
from celery_redlock import LockUnavailable
from celery_redlock._quorum.marks import Marks
def read(*args, timeout, read=Marks.read, **_):
    if not app.witness.events("waiting"):
        time.sleep(min(1.3, timeout))
        if timeout < 1.3:
            raise LockUnavailable("slow")
    return read(*args)
Marks.read = read
"""


def test_slow_answers_do_not_add_up_to_a_time_limit(site):
    site.declare({}, SLOW_MARKS, job={"base": "singleton", "acks_late": True, "time_limit": 4})
    site.start(concurrency=1)
    assert site.job.delay(1).get(30) == 1


def slow_key(key):
    time.sleep(3.2)
    return "k"


@pytest.mark.wide
def test_a_slow_key_leaves_the_attempt_time_for_the_nodes(site, steady, stack):
    conf = {"redlock_nodes": stack.enter_context(Proxy(steady[0].port, 0.05)).url}
    site.declare(conf, job={"lock_key": slow_key, "time_limit": 6}).start(concurrency=1)
    assert site.job.delay(1).get(30) == 1


def test_a_time_limit_that_is_no_number_does_not_end_the_worker(site):
    site.declare(job={}).start("threads")
    assert results(site.job.apply_async([1], time_limit=odd) for odd in ([30], "soon")) == [1, 1]
