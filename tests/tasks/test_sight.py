"""A worker gives up no call that is where it cannot look."""

import functools
import threading
import time
import uuid

import pytest

from celery_redlock._celery.context import Context

from ..support.app import build
from ..support.proxy import Proxy
from ..support.site import results
from ..support.waiting import throughout, until
from .test_backlog import started
from .test_waiting import resting

ORDERED = {"lock_key": "{key}", "lock_ordered": True}


def sender(site, broker_url):
    """Build the same app, with another URL for its broker."""
    names = "result_backend", "task_default_queue", "redlock_prefix", "redlock_nodes"
    conf = {name: site.app.conf[name] for name in names} | {"broker_url": broker_url}
    return build(site.folder, conf, {"job": {**ORDERED, "ignore_result": True}})


def send_out_of_sight(site, stack, other_broker):
    """Send an ordered call to a queue that no worker knows, and one to another broker."""
    with site.app.connection_for_write() as connection:
        site.app.amqp.queues["feeds"](connection).declare()
    site.job.apply_async(["queue"], queue="feeds", exchange="feeds", routing_key="feeds")
    stack.enter_context(sender(site, other_broker.url)).tasks["job"].delay("broker")
    return [site.job.delay(key) for key in ("queue", "broker")]


def test_a_call_in_an_unknown_queue_or_another_broker_keeps_its_place(site, servers, stack):
    site.declare({"redlock_nodes": site.redis.url}, job=ORDERED).start(concurrency=1)
    send_out_of_sight(site, stack, *servers(1))
    throughout(9, lambda: not (started(site) or site.witness.events("vanished")))


def test_but_not_for_ever_if_no_worker_can_see_it(site, servers, stack):
    conf = {"redlock_nodes": site.redis.url, "redlock_unique_ttl": 1}
    conf["broker_transport_options"] = {"visibility_timeout": 2}
    site.declare(conf, job=ORDERED).start(concurrency=1)
    assert results(send_out_of_sight(site, stack, *servers(1))) == ["queue", "broker"]


def test_nor_if_each_worker_reads_a_queue_that_the_other_does_not_know(site, servers, stack):
    conf = {"redlock_nodes": site.redis.url, "redlock_unique_ttl": 1}
    conf["broker_transport_options"] = {"visibility_timeout": 2}
    site.declare(conf, job=ORDERED)
    for own in ("one", "other"):
        site.start(concurrency=1, args=["-Q", f"{site.app.conf.task_default_queue},{own}"])
    assert results(send_out_of_sight(site, stack, *servers(1))) == ["queue", "broker"]


@pytest.mark.wide
def test_many_that_it_cannot_see_do_not_keep_it_from_the_rest(site, servers, stack):
    proxy = stack.enter_context(Proxy(site.redis.port))
    site.declare({"redlock_nodes": proxy.url}, job=ORDERED).start(concurrency=1)
    with sender(site, servers(1)[0].url) as other:
        for key in range(210):
            other.tasks["job"].delay(key)
            site.job.delay(key)
    until(lambda: resting(site) == 210)
    proxy.delay, keys = 0.002, "abcdef"  # so that a worker cannot look at all in one round
    for key in keys:
        site.job.apply_async([key, "lost"], queue="lost")
    site.redis.client.delete("lost")
    assert results([site.job.delay(key, "next") for key in keys], 90) == [*keys]


def test_a_lost_call_that_holds_nobody_back_is_swept_too(site):
    site.declare({"redlock_unique_ttl": 3}, job=ORDERED).start(concurrency=1)
    site.job.apply_async(["k"], queue="lost")
    site.redis.client.delete("lost")
    site.witness.wait("vanished")


def test_a_lost_call_is_looked_for_on_all_its_keys_at_once(site):
    keys = [f"{n}:{{key}}" for n in range(12)]  # one after another, they would take over a minute
    site.declare(job={"lock_keys": keys, "lock_ordered": True}).start(concurrency=1)
    site.job.apply_async([key := uuid.uuid4().hex], queue="lost")  # which looks like a hash
    site.redis.client.delete("lost")
    assert site.job.delay(key).get(40) == key
    site.witness.wait("vanished", 12)


def keep_leaving(site, stack, queue):
    """Report, five times a second, that a worker of this queue has stopped."""
    places, over = Context.of(site.app).places, threading.Event()

    def leave():
        while not over.wait(0.2):
            places.report(uuid.uuid4().hex, 0, 0, [queue])

    (thread := threading.Thread(target=leave)).start()
    stack.callback(thread.join)
    stack.callback(over.set)
    return over


def test_only_the_workers_of_its_own_queue_put_off_giving_a_call_up(site, stack):
    site.declare(job=ORDERED).start(concurrency=1)
    leaving = keep_leaving(site, stack, "busy")
    for key in ("busy", "calm"):
        site.job.apply_async([key, "lost"], queue=key)
        site.redis.client.delete(key)
    busy, calm = site.job.delay("busy"), site.job.delay("calm")
    assert calm.get(30) == "calm"
    throughout(2, lambda: not busy.ready())
    leaving.set()
    assert busy.get(30) == "busy"


def test_a_worker_that_reconnects_has_left_and_come_again(site, stack):
    proxy = stack.enter_context(Proxy(site.redis.port))
    site.declare({"broker_url": proxy.url, "redlock_nodes": site.redis.url}, job=ORDERED)
    site.start(concurrency=1)
    look = functools.partial(Context.of(site.app).places.look, "order:k", 1)
    queue = site.app.conf.task_default_queue
    throughout(2, lambda: not look().departed)
    proxy.cut()
    assert until(lambda: look().departed)[0].queues == [queue]
    assert len(look().workers) == 1


def test_a_worker_that_left_an_hour_ago_is_swept(site):
    places = Context.of(site.declare(job=ORDERED).app).places
    workers, moment = f"{site.app.conf.redlock_prefix}:{{v1}}:places:workers", time.time() - 3601
    earlier = f"{(moment + 9999) * 1000:.0f} 1"
    left = f'{moment * 1000:.0f} 1 ["queue"]'
    site.redis.client.hset(workers, mapping={"worker old": left, "returned": earlier})
    for name in "ab":
        places.report(name, 0, 0, ["queue"])
    fields = site.redis.client.hgetall(workers)
    assert fields.keys() == {b'left ["queue"]', b"returned"}
    assert fields[b"returned"].decode().split()[1] == left.split(maxsplit=1)[0]


#: The second of each two looks takes longer than the margin for a report.
SLOW_LOOK = """
import time
from celery_redlock._celery.worker import place_checker

def slowly(*args, original=place_checker.locate_closely):
    found = original(*args)
    if app.witness.events("looked"):
        time.sleep(6)
    app.witness.note("looked")
    return found

place_checker.locate_closely = slowly
"""


def test_a_slow_look_gives_up_no_call_that_a_stalled_worker_may_have(site):
    site.declare(sabotage=SLOW_LOOK, job=ORDERED).start(concurrency=1)
    site.job.apply_async(["k"], queue="stalled")
    Context.of(site.app).places.report("stalled", 300, 0, ["stalled"])
    site.redis.client.delete("stalled")
    site.job.delay("k")
    site.witness.wait("looked", 2)
    throughout(2, lambda: not site.witness.events("vanished"))


def test_a_worker_learns_the_other_names_of_its_broker(site):
    site.declare({"redlock_nodes": site.redis.url}, job=ORDERED).start(concurrency=1)
    with sender(site, site.broker_url.replace("127.0.0.1", "localhost")) as other:
        other.tasks["job"].apply_async(["k", "lost"], queue="lost")
        site.redis.client.delete("lost")
        other.tasks["job"].delay("k", "next")
    site.witness.wait("start", tag="next")


def test_so_does_a_new_one_from_what_it_finds_there(site):
    conf = {"redlock_nodes": site.redis.url, "redlock_ttl": 2}
    worker = site.declare(conf, job={**ORDERED, "acks_late": True}).start(concurrency=2)
    with sender(site, site.broker_url.replace("127.0.0.1", "localhost")) as other:
        other.tasks["job"].delay("k", "first", gate="go")
        other.tasks["job"].delay("k", "next")
    site.witness.wait("start", tag="first")
    until(lambda: resting(site) == 1)
    worker.container.kill_everything()
    site.start(concurrency=2)
    site.witness.open("go")
    site.witness.wait("start", tag="next")


#: The first worker stops before it can report its message. The third looks just after its fetch.
UNREPORTED = """
import sys
from celery_redlock._celery.run.admission import Admission
from celery_redlock._celery.worker.place_checker import PlaceChecker
from celery_redlock._celery.worker.place_reporter import PlaceReporter
from tests.support.waiting import until

def check(self, key, original=PlaceChecker._check):
    until(lambda: app.witness.is_open("fetched"))
    original(self, key)
    app.witness.open("looked")

def decide(*args, original=Admission.decide):
    app.witness.open("fetched")
    until(lambda: app.witness.is_open("looked"))
    return original(*args)

if "w1@test" not in sys.argv:
    PlaceReporter.received = lambda *_: None
if "w2@test" in sys.argv:
    PlaceChecker._check, Admission.decide = check, decide
"""


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_a_call_that_goes_from_a_stopped_worker_to_a_new_one_is_not_given_up(site, servers):
    (node,), queue = servers(1), f"slow-{site.folder.name}"
    site.declare({"redlock_nodes": node.url}, UNREPORTED, job=ORDERED)
    workers = [site.start(concurrency=1, args=["-Q", queue]), site.start(concurrency=1)]
    site.plain.apply_async(kwargs={"gate": "go"}, queue=queue)
    site.witness.wait("start")
    first = site.job.apply_async(["k", "first"], queue=queue)
    workers[0].assert_log_exists(f"{first.id}] received")
    workers[0].kill("SIGTERM")
    until(lambda: "Warm shutdown" in workers[0].logs())
    throughout(2, lambda: not site.witness.events("vanished"))
    second = site.job.delay("k", "second")
    places = f"{site.app.conf.redlock_prefix}:{{v1}}:places:places"
    until(lambda: any(text.split()[3] != b"0" for text in node.client.hvals(places)))  # missing
    throughout(2, lambda: not site.witness.events("vanished"))
    workers[1].kill("SIGTERM")
    workers[1].container.exit_code()
    site.witness.open("go")
    workers[0].container.exit_code()
    site.start(concurrency=1, args=["-Q", f"{queue},{site.app.conf.task_default_queue}"])
    assert results([first, second]) == ["k", "k"]
    assert not site.witness.events("vanished")


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_an_index_that_comes_back_stale_hides_no_waiter(site, servers, stack):
    first, *others = servers(3)
    proxy = stack.enter_context(Proxy(first.port))
    conf = {"redlock_nodes": [proxy.url, *(node.url for node in others)]}
    site.declare(conf, job={**ORDERED, "lock_key": "y"}, other={"lock_key": "x"})
    site.start(concurrency=2)
    with site.locks.lock("x"):
        earlier = [site.other.delay(n) for n in range(5)]
        until(lambda: resting(site) == 5)
        proxy.refusing = True
        proxy.cut()
    results(earlier)
    until(lambda: resting(site) == 0)
    with site.locks.lock("x"):
        with site.locks.lock("y"):
            calls = [site.job.delay(n) for n in range(3)]
            until(lambda: resting(site) == 3)
            proxy.heal()
            throughout(1, lambda: not site.witness.events("start", task="job"))  # it is found again
        results([*calls, site.job.delay(3)])
    assert [event.key for event in site.witness.events("start", task="job")] == [0, 1, 2, 3]
