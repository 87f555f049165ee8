"""Promise 12: ordered calls start in the order sent."""

import itertools
import os
import random
import signal
import uuid

import pytest
from celery import chain
from kombu import Exchange, Queue

from celery_redlock import Limit, LockUnavailable
from celery_redlock.inspect import Inspector

from ..operating.command import redlock
from ..support.looking import await_guards
from ..support.site import POOLS, results
from ..support.waiting import throughout, until
from .test_backlog import on_each_broker, started
from .test_waiting import resting

ORDERED = {"lock_key": "k", "lock_ordered": True}
on_both = pytest.mark.parametrize("broker", ["redis", "rabbitmq"])


def first(site, key="k"):
    call = Inspector(site.app).key(key).first
    return call and (call.task_id, call.state)


def places_left(site):
    return [
        key
        for key in site.redis.client.keys("*:places:*")
        if not key.endswith((b"ended", b"workers"))
    ]


def scattered(site):
    """Send calls to two queues, with priorities and one retry, and say in what order they start."""
    queues = [site.app.conf.task_default_queue + end for end in "ab"]
    for queue in queues:
        site.launch(concurrency=2, args=["-Q", queue])
    dice = random.Random(0)
    calls = [
        site.job.apply_async(
            [n],
            {"do": "retry_once" if n == 2 else None},
            queue=dice.choice(queues),
            priority=dice.randrange(10),
        )
        for n in range(60)
    ]
    results(calls)
    return started(site)


@on_each_broker
@pytest.mark.parametrize("count", [1, 3], ids=["1-node", "3-nodes"])
def test_order_holds_across_workers_queues_priorities_and_a_retry(site, conf, steady, count):
    site.declare({**conf, "redlock_nodes": [node.url for node in steady[:count]]}, job=ORDERED)
    assert scattered(site) == [0, 1, 2, *range(2, 60)]


def test_without_the_option_it_does_not(site):
    site.declare(job={"lock_key": "k"})
    assert scattered(site) != [0, 1, 2, *range(2, 60)]


@pytest.mark.parametrize("pool", POOLS)
def test_every_end_lets_the_next_go_and_no_sooner(site, pool):
    retrying = {"autoretry_for": (ValueError,), "max_retries": 1, "default_retry_delay": 0.2}
    site.declare(job={**ORDERED, **retrying, "acks_late": True})
    deeds = ["fail", "ignore", "reject", "requeue_once", "replace", "replace_with_chain"]
    for deed in deeds:
        site.job.delay(deed, do=deed)
    site.job.apply_async(["expired"], expires=0.001)
    revoked, last = site.job.delay("revoked"), site.job.delay("last")
    with site.locks.lock("k"):
        site.start(pool)
        until(lambda: site.app.control.revoke(revoked.id, reply=True, limit=1))
    assert last.get(60) == "last"
    counts = [2, 1, 1, 2, 2, 3]
    expected = [deed for deed, count in zip(deeds, counts, strict=True) for _ in range(count)]
    assert [start.key for start in site.witness.events("start")] == [*expected, "last"]
    assert not site.witness.events("vanished")
    until(lambda: not places_left(site))


def test_a_retry_keeps_its_place_and_holds_up_no_other_key(site):
    site.declare(job={"lock_key": "{tag}", "lock_ordered": True}).start()
    calls = [site.job.delay(0, "k", do="retry_later"), site.job.delay(1, "k")]
    until(lambda: first(site) == (calls[0].id, "waiting to retry"))
    assert site.job.delay(2, "other").get(30) == 2
    results(calls)
    assert started(site) == [0, 2, 0, 1]


@on_both
def test_a_call_in_a_queue_that_nobody_reads_is_waited_for_until_it_is_skipped(site):
    site.declare(job=ORDERED).start()
    stuck = site.job.apply_async([0], queue=f"{site.app.conf.task_default_queue}-unread")
    call = site.job.delay(1)
    throughout(7, lambda: not started(site))
    assert "in its queue" in redlock(site.app, "show", "k").out
    assert redlock(site.app, "skip", "k", typed="n\n").code == 1
    assert redlock(site.app, "skip", "k", "-y", "--json").json["skipped"]["task_id"] == stuck.id
    assert call.get(30) == 1


@on_both
def test_messages_that_are_gone_are_given_up_together_and_reported(site):
    site.declare(job=ORDERED)
    gone = [site.job.delay(n).id for n in range(20)]
    with site.app.connection_for_write() as connection:
        connection.default_channel.queue_purge(site.app.conf.task_default_queue)
    worker = site.start()
    assert site.job.delay(20).get(30) == 20
    site.witness.wait("vanished", 20)
    assert [(event.id, event.keys) for event in site.witness.events("vanished")] == [
        (id_, ["k"]) for id_ in gone
    ]
    assert "is gone from the broker" in worker.logs()


def test_a_producer_that_dies_before_its_publish_holds_the_key_back_briefly(site):
    worker = site.declare(job=ORDERED).start()
    worker.container.python(
        "import os; from celery import signals; from tests.support.worker_app import app\n"
        "signals.before_task_publish.connect(lambda **_: os._exit(0), weak=False)\n"
        "app.tasks['job'].delay(0)"
    )
    assert first(site)
    assert site.job.delay(1).get(30) == 1


@pytest.mark.wide
@pytest.mark.parametrize(("broker", "pool"), [("rabbitmq", "solo"), ("redis", "prefork")])
def test_a_call_behind_slow_work_in_another_worker_is_never_given_up(site, pool):
    queue = f"slow-{site.folder.name}"
    site.declare(job=ORDERED).start()
    site.start(pool, concurrency=1, args=["-Q", queue])
    site.plain.apply_async(kwargs={"gate": "go"}, queue=queue)
    site.witness.wait("start")
    calls = [site.job.apply_async([0], queue=queue), site.job.delay(1)]
    throughout(9, lambda: not started(site))
    site.witness.open("go")
    assert results(calls) == started(site) == [0, 1]


@on_both
def test_order_outlives_a_killed_worker(site):
    worker = site.declare({"redlock_ttl": 2}, job={**ORDERED, "acks_late": True}).start(
        concurrency=1
    )
    calls = [site.job.delay(n, gate="go") for n in range(20)]
    site.witness.wait("start")
    worker.container.kill_everything()
    site.witness.open("go")
    site.start()
    assert results(calls) == list(range(20))
    assert started(site) == [0, *range(20)]


def test_so_it_does_if_the_nodes_know_nothing_of_that_worker(site):
    """It died before its first report, or long ago."""
    worker = site.declare({"redlock_ttl": 2}, job={**ORDERED, "acks_late": True}).start()
    calls = [site.job.delay(n, gate="go") for n in range(3)]
    site.witness.wait("start")
    worker.container.kill_everything()
    site.redis.client.delete(f"{site.app.conf.redlock_prefix}:{{v1}}:places:workers")
    site.witness.open("go")
    site.start()
    assert results(calls, 30) == [0, 1, 2]


def test_a_dead_workers_call_comes_back_under_topic_routing(site):
    name = uuid.uuid4().hex
    conf = {
        "redlock_ttl": 2,
        "task_queues": [Queue(name, Exchange(name, type="topic"), "feed.#")],
        "task_routes": {"job": {"queue": name, "routing_key": "feed.import"}},
    }
    worker = site.declare(conf, job={**ORDERED, "acks_late": True}).start(concurrency=1)
    calls = [site.job.delay(n, gate="go") for n in range(10)]
    site.witness.wait("start")
    worker.container.kill_everything()
    site.witness.open("go")
    site.start()
    assert results(calls, 20) == list(range(10))
    assert started(site) == [0, *range(10)]


@on_both
def test_order_outlives_a_wiped_node(site, servers):
    (node,) = servers(1)
    site.declare({"redlock_nodes": node.url}, job=ORDERED).start()
    late = f"{site.app.conf.task_default_queue}-late"
    calls = [site.job.apply_async([0], queue=late), *(site.job.delay(n) for n in range(1, 10))]
    until(lambda: resting(site) == 9)
    node.restart()
    with site.locks.lock("other"):
        pass
    calls += [site.job.delay(n) for n in range(10, 15)]
    until(lambda: first(site) == (calls[0].id, "in its queue"))
    site.start(args=["-Q", late])
    assert results(calls) == started(site) == list(range(15))


def test_an_ended_call_that_a_restart_brings_back_goes_though_nobody_waits(site, servers):
    (node,) = servers(1)
    site.declare({"redlock_nodes": node.url}, job=ORDERED).start()
    calls = [site.job.delay(n, gate=f"go{n}") for n in range(2)]
    site.witness.open("go0")
    site.witness.wait("start", key=1)
    node.restart()
    until(lambda: node.client.keys("*:places:places"))
    site.witness.open("go1")
    assert results(calls) == [0, 1]
    until(lambda: not node.client.keys("*:places:places"), 15)


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_ended_calls_that_restarted_nodes_bring_back_wait_for_no_killed_worker(site, servers):
    nodes = servers(3)
    conf = {"redlock_nodes": [node.url for node in nodes], "redlock_ttl": 3}
    killed = site.declare(conf, job=ORDERED).start(concurrency=1)
    site.job.delay(-1).get(30)
    until(lambda: nodes[2].client.keys("*:places:workers"))
    killed.container.kill_everything()
    site.start()
    calls = [site.job.delay(n, gate=f"go{n}") for n in range(4)]
    for n, node in enumerate(nodes[:2]):
        site.witness.open(f"go{n}")
        site.witness.wait("start", key=n + 1)
        node.restart()  # the running call tells it of the one before
        until(lambda node=node: node.client.keys("*:places:places"))
        await_guards(site.locks)
    site.witness.open("go2")
    site.witness.open("go3")
    assert results(calls, 20) == list(range(4))


def test_order_owes_nothing_to_clocks(site, steady):
    """One node's counter is an hour ahead, as its clock would have made it."""
    site.declare({"redlock_nodes": [node.url for node in steady[:3]]}, job=ORDERED).start()
    ahead = (steady[0].client.time()[0] + 3600) * 10**6
    steady[0].client.hset(f"{site.app.conf.redlock_prefix}:{{v1}}:state", "ticket", ahead)
    with site.locks.lock("k"):
        calls = [site.job.delay(n) for n in range(40)]
    assert results(calls) == started(site) == list(range(40))


def test_calls_by_name_join_on_arrival_and_later_ones_when_due(site):
    site.declare(job=ORDERED).start()
    calls = [site.job.apply_async([30], countdown=3)]
    calls += [site.app.send_task("job", [n]) for n in range(30)]
    results(calls)
    assert [key for key in started(site) if key != 30] == list(range(30))
    assert started(site)[0] == 0


NOTE_GRANTS = """
from celery_redlock.signals import lock_acquired
@lock_acquired.connect
def note_grant(sender, **_):
    app.witness.note("granted", key=sender.request.args[0])
"""


def test_under_a_limit_the_starts_are_in_order(site):
    site.declare({}, NOTE_GRANTS, job={**ORDERED, "lock_limit": 3}).start()
    calls = [site.job.delay(n, gate="go") for n in range(20)]
    site.witness.wait("start", 3)
    site.witness.open("go")
    results(calls)
    assert [event.key for event in site.witness.events("granted")] == list(range(20))
    assert site.witness.peak() == 3


def test_several_keys_cause_no_deadlock_and_a_common_limit_orders_nothing(site):
    keys = ["{tag[0]}", "{tag[1]}", Limit("all", 3)]
    site.declare(job={"lock_keys": keys, "lock_ordered": True}).start(workers=2)
    site.job.apply_async([-1, "yz"], queue="unread")
    pairs = list(itertools.permutations("abcd", 2)) * 5
    results([site.job.delay(n, "".join(pair)) for n, pair in enumerate(pairs)])
    for key in "abcd":
        order = [start.key for start in site.witness.events("start") if key in start.tag]
        assert order == sorted(order)


def test_it_combines_with_uniqueness_chains_and_a_purge(site):
    site.declare(job={**ORDERED, "lock_unique": "until_done"}).start()
    with site.locks.lock("k"):
        assert site.job.delay("purged").id == site.job.delay("purged").id
        until(lambda: Inspector(site.app).purge("k"))
        calls = [chain(site.job.si(0), site.job.si(2)).delay(), site.job.delay(1)]
    results(calls)
    assert started(site) == [0, 1, 2]
    assert not site.witness.events("vanished")


def test_without_a_place_nothing_is_sent(site, servers):
    (node,) = servers(1)
    site.declare({"redlock_nodes": node.url}, job=ORDERED)
    node.kill()
    with pytest.raises(LockUnavailable):
        site.job.delay()
    assert not site.redis.client.exists(site.app.conf.task_default_queue)


@pytest.mark.parametrize("text", ["[" * 2000, "[]", '[["a","id","","q",0,[]],[["k",-1,"n","id"]]]'])
def test_an_unsound_header_counts_as_none(site, text):
    site.declare(job=ORDERED).start()
    assert (
        site.app.send_task("job", [1], task_id="id", headers={"redlock_places": text}).get(30) == 1
    )


def test_a_call_that_is_sent_again_under_its_id_does_not_keep_its_lost_message_alive(site):
    site.declare(job=ORDERED)
    site.job.apply_async([0], task_id="event 7")
    site.redis.client.delete(site.app.conf.task_default_queue)
    site.start()
    assert site.job.apply_async([1], task_id="event 7").get(30) == 1


@pytest.mark.wide
@pytest.mark.parametrize("prefix", ["", "shop:"])
def test_a_call_in_a_busy_queue_is_not_taken_for_lost(site, prefix):
    """Another key's retry is fetched from that queue early, and runs late."""
    conf = {
        "broker_transport_options": {"global_keyprefix": prefix},
        "worker_prefetch_multiplier": 1,
    }
    site.declare(conf, job={"lock_key": "{tag}", "lock_ordered": True}).start()
    site.start(concurrency=2, args=["-Q", "busy"])
    site.job.apply_async([9, "other"], {"do": "retry_later"}, queue="busy")
    site.witness.wait("end")
    for _ in range(8):
        site.plain.apply_async(kwargs={"gate": "go"}, queue="busy")
    calls = [site.job.apply_async([0, "k"], queue="busy"), site.job.delay(1, "k")]
    throughout(8, lambda: not site.witness.events("start", tag="k"))
    site.witness.open("go")
    results(calls)
    assert [start.key for start in site.witness.events("start", tag="k")] == [0, 1]


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_nor_is_one_that_a_stopping_worker_had_fetched(site):
    queue = f"slow-{site.folder.name}"
    site.declare(job=ORDERED).start()
    worker = site.start(concurrency=1, args=["-Q", queue])
    site.plain.apply_async(kwargs={"gate": "go"}, queue=queue)
    site.witness.wait("start")
    calls = [site.job.apply_async([0], queue=queue), site.job.delay(1)]
    worker.assert_log_exists(f"{calls[0].id}] received")
    worker.kill("SIGTERM")
    throughout(9, lambda: not started(site))
    site.witness.open("go")
    site.start(args=["-Q", queue])
    assert results(calls) == started(site) == [0, 1]


def test_a_call_that_ended_before_a_wipe_holds_its_successor_back_only_once(site, servers):
    (node,) = servers(1)
    site.declare({"redlock_nodes": node.url}, job=ORDERED)
    calls = [site.job.delay(0), site.job.apply_async([1], queue="late")]
    site.start()
    calls[0].get(30)
    until(lambda: first(site)[0] == calls[1].id)
    node.restart()
    site.start(args=["-Q", "late"])
    assert calls[1].get(60) == 1


def test_a_retry_from_before_start_keeps_its_place(site):
    site.declare(job={**ORDERED, "base": "hesitant, locked"})
    calls = [site.job.delay(n) for n in range(3)]
    site.start()
    assert results(calls) == started(site) == [0, 1, 2]


def test_a_retry_that_is_revoked_lets_the_next_go_before_its_countdown_ends(site):
    worker = site.declare(job={**ORDERED, "autoretry_for": (ValueError,)}).start()
    failing, behind = site.job.delay(0, do="fail"), site.job.delay(1)
    until(lambda: worker.logs().count(f"{failing.id}] received") == 2)
    site.app.control.revoke(failing.id, reply=True, limit=1, timeout=10)
    assert behind.get(30) == 1


@pytest.mark.parametrize("delay", [0, 2])
def test_a_retry_after_a_lost_child_keeps_its_place(site, delay):
    options = {**ORDERED, "retry_on_worker_lost": True, "default_retry_delay": delay}
    site.declare(job=options).start()
    calls = [site.job.delay(0, gate="go"), site.job.delay(1)]
    start = site.witness.wait("start")
    until(lambda: resting(site) == 1)
    os.kill(start.pid, signal.SIGKILL)
    site.witness.open("go")
    results(calls)
    assert started(site) == [0, 0, 1]
