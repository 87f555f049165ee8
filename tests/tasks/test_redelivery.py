"""Promise 9: one message runs once, however often the broker delivers it."""

import json
import math
import os
import signal

import pytest

from celery_redlock._base.clock import now
from celery_redlock._celery.context import Context
from celery_redlock._celery.header import MessageName

from ..support.looking import await_guards
from ..support.proxy import Proxy
from ..support.site import results
from ..support.waiting import throughout, until

LATE = {"lock_key": "k", "acks_late": True}
ALL_REDELIVERED = "from celery_redlock._celery import header; header.MOMENT = 99"
FORGETFUL = "from celery_redlock._celery.context import Context; Context.mark_done = lambda *_: 0"


def restore(site):
    """Do what kombu does when the visibility timeout has passed."""
    until(lambda: site.redis.client.exists("unacked"))
    with site.app.connection_for_write() as connection:
        for tag in site.redis.client.hkeys("unacked"):
            connection.default_channel.qos.restore_by_tag(tag)


def drained(site):
    return not site.redis.client.exists("unacked", site.app.conf.task_default_queue)


@pytest.mark.parametrize(
    "options",
    [{}, {"lock_conflict": "drop"}, {"lock_limit": 3}, {"lock_max_wait": 0}],
    ids=["waits", "drop", "limit", "max_wait"],
)
def test_a_copy_neither_runs_beside_nor_after_nor_overwrites(site, options):
    site.declare(job={**LATE, "track_started": True, **options}).start()
    call = site.app.send_task("job", [1], {"gate": "go", "do": "fail"})
    site.witness.wait("start")
    restore(site)
    site.witness.wait("waiting")
    assert call.state == "STARTED"
    site.witness.open("go")
    site.workers[0].assert_log_exists("has run already")
    until(lambda: drained(site))
    assert isinstance(site.app.AsyncResult(call.id).result, ValueError)
    assert len(site.witness.events("start")) == 1


def test_without_the_mark_the_copy_would_run(site):
    site.declare(sabotage=FORGETFUL, job=LATE).start()
    site.job.delay(gate="go")
    site.witness.wait("start")
    restore(site)
    site.witness.open("go")
    assert site.witness.wait("start", 2).id == site.witness.wait("start").id


@pytest.mark.parametrize("copy", ["has waited", "has a time limit"])
def test_a_mark_that_one_node_has_missed_outlives_the_restart_of_another(
    site, servers, stack, copy
):
    missed, restarted, slow = servers(3)
    nodes = [missed.url, restarted.url, (proxy := stack.enter_context(Proxy(slow.port))).url]
    site.declare({"redlock_nodes": nodes, "redlock_ttl": 6}, job=LATE).start(concurrency=1)
    call = site.job.delay(1, gate="go", do="fail")
    site.witness.wait("start")
    message = json.loads(*site.redis.client.hvals("unacked"))[0]
    message["properties"]["delivery_info"]["redelivered"] = True
    message["headers"]["timelimit"] = [20 if copy == "has a time limit" else None, None]
    site.witness.open("go")
    assert isinstance(call.get(30, propagate=False), ValueError)
    marks = until(lambda: missed.client.keys("*:done:*"))
    until(lambda: slow.client.exists(*marks) and restarted.client.exists(*marks))
    missed.client.delete(*marks)
    restarted.restart()
    await_guards(site.locks)
    proxy.delay = 0.2  # each way
    with site.locks.lock("k" if copy == "has waited" else "another"):
        site.redis.client.lpush(site.app.conf.task_default_queue, json.dumps(message))
        until(lambda: copy != "has waited" or site.witness.events("waiting"))
    until(lambda: "has run already" in site.workers[0].logs() or site.witness.events("start")[1:])
    assert len(site.witness.events("start")) == 1


@pytest.mark.parametrize(
    "limit", [{"soft_time_limit": 1}, {"time_limit": 2}, {"lock_max_hold": 1.4}], ids=str
)
@pytest.mark.parametrize("fault", ["slow", "hung"])
def test_a_minority_does_not_use_up_a_short_time_limit(site, servers, stack, fault, limit):
    *quick, third = servers(3)
    proxy = stack.enter_context(Proxy(third.port))
    conf = {"redlock_nodes": [node.url for node in (*quick, proxy)]}
    if fault == "hung":
        conf["worker_max_tasks_per_child"] = 1
    site.declare(conf, ALL_REDELIVERED, job={"acks_late": True, **limit})
    site.start(concurrency=1)
    assert site.job.delay(0).get(30) == 0
    if fault == "hung":
        third.freeze()
        stack.callback(third.thaw)
    else:
        proxy.delay = 0.8  # each way, so it answers within the node timeout
    calls = [site.job.delay(n) for n in (1, 2)]
    assert results(calls) == [1, 2]


def test_all_the_reads_of_an_attempt_share_its_time_for_that(site, servers, stack):
    nodes = servers(3)
    conf = {"redlock_nodes": [node.url for node in nodes], "redlock_restart_guard": False}
    site.declare({**conf, "redlock_ttl": 600, "redlock_node_timeout": 200})
    context, name = Context.of(site.app), MessageName("own", "shared")
    assert context.progress(name, math.inf) == ""
    nodes[2].freeze()
    stack.callback(nodes[2].thaw)
    assert context.progress(name, math.inf, until=(began := now()) + 0.1) == ""
    assert now() - began < 100


def test_nor_is_it_waited_for_by_a_call_that_shows_no_sign_of_being_a_copy(site, servers, stack):
    nodes = servers(3)
    conf = {"redlock_nodes": [node.url for node in nodes], "redlock_restart_guard": False}
    site.declare({**conf, "redlock_ttl": 600, "redlock_node_timeout": 200}, job=LATE)
    site.start(concurrency=1)
    assert site.job.delay(0).get(30) == 0
    nodes[2].freeze()
    stack.callback(nodes[2].thaw)
    assert site.job.delay(1).get(30) == 1


def test_a_countdown_beyond_the_visibility_timeout_runs_once(site):
    worker = site.declare(job={}).start()
    call = site.job.apply_async([1], countdown=4)
    for received in (2, 3):
        restore(site)
        until(lambda received=received: worker.logs().count("received") >= received)
    assert call.get(30) == 1
    worker.assert_log_exists("has run already")
    throughout(1, lambda: len(site.witness.events("start")) == 1)


def test_a_copy_that_has_expired_leaves_the_result_alone(site):
    site.declare(job=LATE).start()
    call = site.job.apply_async([1], {"sleep": 2, "gate": "go", "do": "fail"}, expires=2)
    site.witness.wait("start")
    message = json.loads(*site.redis.client.hvals("unacked"))[0]
    site.witness.open("go")
    call.get(30, propagate=False)
    until(lambda: drained(site) and site.is_free("k"))
    site.redis.client.lpush(site.app.conf.task_default_queue, json.dumps(message))
    assert site.plain.delay(2).get(30) == 2
    until(lambda: drained(site))
    assert site.app.AsyncResult(call.id).state == "FAILURE"


def test_the_copy_runs_if_the_originals_worker_dies(site):
    first = site.declare(job=LATE).start(concurrency=1, args=["--prefetch-multiplier", "1"])
    call = site.job.delay(1, gate="go")
    site.witness.wait("start")
    site.app.control.cancel_consumer(site.app.conf.task_default_queue, reply=True)
    site.start()
    restore(site)
    site.witness.wait("waiting")
    first.kill()
    site.witness.wait("start", 2)
    site.witness.open("go")
    assert call.get(30) == 1


def test_a_message_requeued_on_purpose_runs_again(site):
    site.declare(job={**LATE, "reject_on_worker_lost": True}).start()
    assert site.job.delay(1, do="requeue_once").get(30) == 1
    call = site.job.delay(2, gate="go")
    os.kill(site.witness.wait("start", key=2).pid, signal.SIGKILL)
    site.witness.wait("start", 2, key=2)
    site.witness.open("go")
    assert call.get(30) == 2


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_reused_id_and_a_retry_are_new_messages(site):
    site.declare(job=LATE).start()
    for count in (1, 2):
        site.job.apply_async(task_id="mine")
        site.witness.wait("end", count, id="mine")
        site.app.send_task("job", task_id="by name")
        site.witness.wait("end", count, id="by name")
    assert site.job.delay(1, do="retry_once").get(30) == 1


@pytest.mark.parametrize("broker", ["rabbitmq"])
@pytest.mark.parametrize("send", ["delay", "send_task"])
def test_a_copy_after_a_broker_reconnect_does_not_run(site, stack, send):
    port = int(site.broker_url.rstrip("/").rpartition(":")[2])
    proxy = stack.enter_context(Proxy(port))
    conf = {"broker_url": site.broker_url.replace(str(port), str(proxy.port))}
    worker = site.declare(conf, job=LATE).start("threads")
    body = {"gate": "go"}
    call = site.job.delay(**body) if send == "delay" else site.app.send_task("job", (), body)
    site.witness.wait("start")
    proxy.cut()
    site.witness.wait("waiting")
    site.witness.open("go")
    assert call.get(30) == 0
    worker.assert_log_exists("has run already")
    assert len(site.witness.events("start")) == 1


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_nor_does_one_whose_early_acknowledgement_was_lost(site, stack):
    port = int(site.broker_url.rstrip("/").rpartition(":")[2])
    proxy = stack.enter_context(Proxy(port))
    conf = {"broker_url": site.broker_url.replace(str(port), str(proxy.port))}
    worker = site.declare(conf, job={"lock_key": "k"}).start()
    proxy.requests.clear()
    with site.app.connection_for_write(site.broker_url) as direct:
        assert site.job.apply_async([1], connection=direct).get(30) == 1
    proxy.cut()
    proxy.heal()
    worker.assert_log_exists("has run already")
    assert len(site.witness.events("start")) == 1


def test_only_messages_that_can_come_again_leave_a_mark_and_it_expires(site):
    conf = {"broker_transport_options": {"visibility_timeout": 100}, "redlock_unique_ttl": 20}
    site.declare(conf, job={}, late=LATE).start()
    results([site.job.delay(n) for n in range(5)])
    throughout(0.2, lambda: not site.redis.client.keys("*:done:*"))
    site.late.delay().get(30)
    (mark,) = until(lambda: site.redis.client.keys("*:done:*"))
    assert 100 < site.redis.client.ttl(mark) <= 120


@pytest.mark.parametrize("deed", ["reject", "fail"])
def test_a_rejected_message_may_be_replayed(site, deed):
    site.declare(job={**LATE, "acks_on_failure_or_timeout": False}).start()
    site.job.delay(gate="go", do=deed)
    site.witness.wait("start")
    message = json.loads(*site.redis.client.hvals("unacked"))[0]
    site.witness.open("go")
    until(lambda: drained(site))
    site.redis.client.lpush(site.app.conf.task_default_queue, json.dumps(message))
    site.witness.wait("start", 2)


def test_a_copy_does_not_run_after_the_original_has_timed_out(site):
    worker = site.declare(job=LATE).start()
    site.job.apply_async(kwargs={"do": "stuck_in_c"}, time_limit=2)
    site.witness.wait("start")
    restore(site)
    worker.assert_log_exists("has run already")
    assert len(site.witness.events("start")) == 1


def test_a_skipped_copy_starts_no_cooldown(site):
    worker = site.declare(job={**LATE, "lock_cooldown": 600}).start()
    site.job.delay(gate="go")
    site.witness.wait("start")
    message = json.loads(*site.redis.client.hvals("unacked"))[0]
    site.witness.open("go")
    until(lambda: drained(site))
    client, state = site.redis.client, site.locks._locker.settings.state_key
    (cooldown,) = [field for field in client.hkeys(state) if field.endswith(b":cooldown:k")]
    client.hdel(state, cooldown)  # as if it had passed
    client.lpush(site.app.conf.task_default_queue, json.dumps(message))
    worker.assert_log_exists("has run already")
    until(lambda: not client.hexists(state, cooldown))


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_a_request_queued_for_a_full_pool_does_not_run_after_its_copy(site, stack):
    port = int(site.broker_url.rstrip("/").rpartition(":")[2])
    proxy = stack.enter_context(Proxy(port))
    url = site.broker_url.replace(str(port), str(proxy.port))
    behind_proxy = f"import sys\nif 'w0@test' in sys.argv: conf['broker_url'] = '{url}'"
    first = site.declare(sabotage=behind_proxy, job={"lock_key": "k"}).start("threads", 1)
    site.plain.delay(gate="go")
    site.witness.wait("start")
    call = site.job.delay(1)
    first.assert_log_exists(f"{call.id}] received")
    proxy.refusing = True
    proxy.cut()
    first.assert_log_exists("Cannot connect")
    site.start()
    assert call.get(30) == 1
    until(lambda: site.is_free("k"))
    site.witness.open("go")
    first.assert_log_exists("has run already")
    assert len(site.witness.events("start", task="job")) == 1


NOTE_GRANTS = """
import os
from celery_redlock._lease.lease import Lease
from tests.support.witness import Witness
def noting(self, *args, original=Lease.__init__):
    Witness(os.environ["TEST_SITE"]).note("granted")
    original(self, *args)
Lease.__init__ = noting
"""


@pytest.mark.parametrize("why", ["repeated", "superseded"])
def test_a_message_that_will_not_run_never_holds_what_calls_collapse_into(site, why):
    options = {"base": "singleton"} if why == "superseded" else {"lock_unique": "until_done"}
    site.declare(sabotage=NOTE_GRANTS, job={"acks_late": why == "repeated", **options})
    client, queue = site.redis.client, site.app.conf.task_default_queue
    await_guards(site.locks)  # copies that wait together would be merged
    site.job.delay()
    if why == "repeated":
        client.lpush(queue, client.lindex(queue, 0))
    else:
        site.job._context.claims.clear(next(client.scan_iter("*:claim:*")).decode().split("m:")[1])
        assert not site.job.delay().deduplicated
    worker = site.start(concurrency=1)
    worker.assert_log_exists("has run already" if why == "repeated" else "superseded by")
    assert len(site.witness.events("granted")) == len(site.witness.events("start")) == 1


def test_no_node_has_the_release_before_a_majority_has_the_mark(site, servers, stack):
    near, *far = servers(3)
    proxies = [stack.enter_context(Proxy(node.port)) for node in far]
    conf = {"redlock_nodes": [each.url for each in (near, *proxies)], "redlock_node_timeout": 10}
    site.declare(conf, job={"acks_late": True}).start()
    site.job.delay(gate="go")
    site.witness.wait("start")
    until(lambda: near.client.keys("*:message:*"))
    for proxy in proxies:
        proxy.requests.clear()
    site.witness.open("go")
    until(lambda: near.client.keys("*:done:*"))
    throughout(0.3, lambda: near.client.keys("*:message:*"))
    for proxy in proxies:
        proxy.heal()
    until(lambda: not near.client.keys("*:message:*"))
