"""Promise 9 under routing, calls by name and lost connections: which messages are copies."""

from functools import partial
from urllib.parse import urlparse

import pytest
from kombu import Exchange, Queue

from celery_redlock import LockTimeout

from ..support.proxy import Proxy
from ..support.site import results
from ..support.waiting import throughout, until
from .test_backlog import DIE_AT, started
from .test_waiting import ONE_KEY, resting

on_rabbitmq = pytest.mark.parametrize("broker", ["rabbitmq"])

FIRST_BY_PROXY = """
import sys
if "w0@test" in sys.argv:
    conf["broker_url"] = {url!r}
"""
SLOW_PRERUN = """
    from celery.signals import task_prerun
    from tests.support.waiting import until
    @task_prerun.connect(weak=False)
    def linger(**_):
        app.witness.note("prerun")
        until(lambda: app.witness.is_open("prerun"), 60)
"""


def proxied(site, stack):
    port = urlparse(site.broker_url).port
    proxy = stack.enter_context(Proxy(port))
    return proxy, FIRST_BY_PROXY.format(url=site.broker_url.replace(f":{port}", f":{proxy.port}"))


def cut_off(proxy):
    proxy.refusing = True
    proxy.cut()


@on_rabbitmq
def test_a_call_that_is_stored_and_not_acknowledged_runs_once(site):
    first = site.declare({}, DIE_AT.format(step="put", after=True), job=ONE_KEY).start()
    with site.locks.lock("k"):
        call = site.app.send_task("job", [1])
        site.witness.open("fetched")
        first.container.exit_code()
        site.start()
        until(lambda: resting(site) == 2)
    assert call.get(30) == 1
    until(lambda: not resting(site))
    throughout(1, lambda: started(site) == [1])


@on_rabbitmq
def test_a_warm_shutdown_repeats_no_call_of_send_task(site):
    first = site.declare(job=ONE_KEY).start()
    with site.locks.lock("k"):
        first.container.kill("SIGSTOP")
        calls = [site.app.send_task("job", [n]) for n in range(150)]
        first.container.kill("SIGCONT")
        site.witness.wait("waiting", 30)
        first.container.kill("SIGTERM")
        first.container.exit_code()
        site.start()
    results(calls)
    until(lambda: not resting(site))
    throughout(1, lambda: len(started(site)) >= 150)
    assert len(started(site)) == 150


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_each_queue_that_a_topic_feeds_runs_its_own_copy(site, prefix):
    topic = Exchange(prefix, "topic")
    queues = [Queue(f"{prefix}-{name}", topic, "event.#") for name in "ab"]
    site.declare({"task_queues": queues}, job=ONE_KEY)
    for queue in queues:
        site.start(concurrency=1, args=("-Q", queue.name))

    def send(n):
        site.job.apply_async([n], queue=queues[0], routing_key="event.x")

    send(0)
    until(lambda: started(site) == [0, 0])  # with a free key, both run
    with site.locks.lock("k"):
        send(1)
        until(lambda: resting(site) == 2)
    until(lambda: not resting(site))
    until(lambda: started(site) == [0, 0, 1, 1], 5)


@on_rabbitmq
def test_a_copy_in_a_queue_that_workers_share_does_not_run(site, stack, prefix):
    proxy, sabotage = proxied(site, stack)
    queue = Queue(prefix, Exchange(prefix, "fanout"), "x")
    site.declare({"task_queues": [queue]}, sabotage, job={**ONE_KEY, "acks_late": True}).start()
    call = site.job.apply_async([1], {"gate": "go"}, queue=queue)
    site.witness.wait("start")
    site.start()
    cut_off(proxy)
    until(lambda: resting(site) == 1)
    site.witness.open("go")
    assert call.get(30) == 1
    until(lambda: not resting(site))
    throughout(1, lambda: started(site) == [1])


@on_rabbitmq
def test_a_body_that_starts_after_the_connection_is_known_lost_runs_once(site, stack):
    proxy, sabotage = proxied(site, stack)
    first = site.declare({}, sabotage + SLOW_PRERUN, job=ONE_KEY).start()
    call = site.job.delay(1)
    site.witness.wait("prerun")
    site.start()
    cut_off(proxy)
    first.assert_log_exists("Cannot connect to")
    until(lambda: resting(site) == 1)
    site.witness.open("prerun")
    assert call.get(30) == 1
    until(lambda: not resting(site))
    throughout(1, lambda: started(site) == [1])


def test_a_copy_of_a_call_that_has_timed_out_waiting_does_not_run(site):
    site.declare(job={**ONE_KEY, "acks_late": True, "lock_max_wait": 0.3})
    call = site.job.delay(1)
    client, queue = site.redis.client, site.app.conf.task_default_queue
    message = client.lpop(queue)
    site.start()
    with site.locks.lock("k"):
        client.lpush(queue, message)
        with pytest.raises(LockTimeout):
            call.get(30)
    client.lpush(queue, message)
    throughout(2, lambda: not started(site))


@on_rabbitmq
def test_a_call_with_a_limit_runs_once_after_its_connection_is_known_lost(site, stack):
    proxy, sabotage = proxied(site, stack)
    slow = SLOW_PRERUN.replace(
        'is_open("prerun")', 'is_open("prerun") or "w0@test" not in sys.argv'
    )
    first = site.declare({}, sabotage + slow, job={**ONE_KEY, "lock_limit": 2}).start()
    call = site.job.delay(1)
    site.witness.wait("prerun")
    cut_off(proxy)
    first.assert_log_exists("Cannot connect to")
    site.start()
    until(lambda: started(site) or resting(site))
    site.witness.open("prerun")
    assert call.get(30) == 1
    throughout(3, lambda: started(site) == [1])


@on_rabbitmq
@pytest.mark.parametrize("how", ["send_task", "delay"])
def test_a_prefetched_call_with_acks_late_does_not_run_after_its_copy(site, stack, how):
    proxy, sabotage = proxied(site, stack)
    first = site.declare({}, sabotage, job={**ONE_KEY, "acks_late": True}).start(concurrency=1)
    site.plain.delay(0, gate="go")
    site.witness.wait("start")
    call = site.app.send_task("job", [1]) if how == "send_task" else site.job.delay(1)
    first.assert_log_exists(f"{call.id}] received")
    site.start()
    give_up_unheard(proxy)
    assert call.get(30) == 1
    site.witness.open("go")
    throughout(3, lambda: started(site) == [1])


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_one_worker_runs_the_message_of_each_queue_that_a_topic_feeds(site, prefix):
    topic = Exchange(prefix, "topic")
    queues = [Queue(f"{prefix}-{name}", topic, "event.#") for name in "ab"]
    site.declare({"task_queues": queues}, job={**ONE_KEY, "acks_late": True}).start()
    site.job.apply_async([0], queue=queues[0], routing_key="event.x")
    until(lambda: started(site) == [0, 0])


@on_rabbitmq
def test_a_reused_id_is_a_new_message_though_the_earlier_one_was_redelivered(site):
    first = site.declare(job=ONE_KEY).start(concurrency=1)
    site.plain.delay(0, gate="never")
    site.witness.wait("start")
    site.app.send_task("job", [1], task_id="nightly")
    first.assert_log_exists("nightly] received")
    first.container.kill_everything()
    site.start()
    site.witness.wait("end", task="job")
    with site.locks.lock("k"):
        site.app.send_task("job", [1], task_id="nightly")
        until(lambda: resting(site) == 1)
    until(lambda: started(site) == [1, 1])


def give_up_unheard(proxy):
    """Have RabbitMQ give the connection up, and the worker not hear of it."""
    proxy.replies.clear()
    for to_broker in proxy._sockets[1::2]:
        proxy._shut(to_broker)


@on_rabbitmq
@pytest.mark.parametrize("how", ["send_task", "delay"])
def test_a_countdown_that_must_wait_does_not_run_after_its_copy(site, stack, how):
    proxy, sabotage = proxied(site, stack)
    # Only the consumer's connection goes through the proxy.
    sabotage = sabotage.replace('"broker_url"', '"broker_read_url"')
    first = site.declare({}, sabotage, job={**ONE_KEY, "acks_late": True}).start(concurrency=1)
    site.plain.delay(0, gate="go")
    site.witness.wait("start")
    send = site.job.apply_async if how == "delay" else partial(site.app.send_task, "job")
    call = send([1], countdown=0.1)
    first.assert_log_exists(f"{call.id}] received")
    site.start()
    throughout(6, lambda: not started(site))  # Celery has set its prefetch count back
    give_up_unheard(proxy)
    assert call.get(30) == 1
    with site.locks.lock("k"):
        site.witness.open("go")
        until(lambda: resting(site) == 1)
    throughout(4, lambda: started(site) == [1])


@on_rabbitmq
@pytest.mark.parametrize("how", ["send_task", "delay"])
@pytest.mark.parametrize(("pool", "lies_for"), [("solo", 1.5), ("prefork", 10)])
def test_a_call_that_lay_in_a_worker_does_not_run_after_its_copy(site, stack, how, pool, lies_for):
    proxy, sabotage = proxied(site, stack)
    sabotage = sabotage.replace('"broker_url"', '"broker_read_url"')
    first = site.declare({}, sabotage, job=ONE_KEY).start(pool, concurrency=1)
    site.plain.delay(0, gate="go")
    site.witness.wait("start")
    call = site.app.send_task("job", [1]) if how == "send_task" else site.job.delay(1)
    throughout(lies_for, lambda: not started(site))
    site.start()
    give_up_unheard(proxy)
    assert call.get(30) == 1
    site.witness.open("go")
    first.assert_log_exists("has run already")
    assert started(site) == [1]
