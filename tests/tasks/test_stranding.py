"""Promise 11: a waiter that a worker has taken comes back, whatever becomes of its delivery."""

import itertools

import pytest

from ..support.proxy import Proxy
from ..support.site import results
from ..support.waiting import throughout, until
from .test_backlog import started
from .test_copies import cut_off, on_rabbitmq, proxied
from .test_order import ORDERED
from .test_waiting import ONE_KEY, resting

pytestmark = pytest.mark.wide


def received(worker, call):
    return worker.logs().count(f"{call.id}] received")


def test_a_waiter_kept_in_the_worker_outlives_a_reconnect(site, stack):
    proxy, sabotage = proxied(site, stack)
    conf = {"redlock_nodes": site.broker_url, "redlock_ttl": 6}
    worker = site.declare(conf, sabotage, job={"lock_keys": ["a", "b"]}).start(concurrency=1)
    lease = site.locks.try_lock("a")
    call = site.job.delay(7)
    until(lambda: resting(site) == 1)
    # Two busy keys pass it to and fro, until the worker keeps it.
    for count, key in enumerate(itertools.cycle("ba"), 2):
        other = until(lambda key=key: site.locks.try_lock(key))
        lease.release()
        lease = other
        site.witness.wait("waiting", count)
        throughout(0.5, lambda: not started(site))
        if not resting(site):
            break
    site.plain.delay(0, gate="go")
    site.witness.wait("start", task="plain")
    before = received(worker, call)
    lease.release()
    until(lambda: received(worker, call) > before)  # it now queues for the full pool
    proxy.cut()
    until(lambda: worker.logs().count("Connected to") == 2)
    site.witness.open("go")
    assert site.plain.delay(1).get(30) == 1
    until(call.ready, 20)


def test_waiters_that_expire_while_the_result_backend_is_down_stall_nobody(site, servers, stack):
    (backend,) = servers(1)
    proxy = stack.enter_context(Proxy(backend.port))
    conf = {"result_backend": proxy.url, "redlock_ttl": 6}
    worker = site.declare(conf, job=ONE_KEY).start(concurrency=1)
    with site.locks.lock("k"):
        for n in range(4):
            site.job.apply_async([n], expires=3)
        site.job.delay(7)
        until(lambda: resting(site) == 5)
        cut_off(proxy)
        until(lambda: worker.logs().count("Discarding revoked task") >= 4)
        throughout(2, lambda: not started(site))
        proxy.refusing = False
    site.plain.delay(1)
    site.witness.wait("end", task="plain")
    until(lambda: started(site) == [7], 20)


@on_rabbitmq
def test_an_ordered_retry_that_is_stored_during_an_outage_is_found(site, servers, stack):
    count = 210  # more than a search of a side queue passes at first
    (node,) = servers(1)
    proxy = stack.enter_context(Proxy(node.port))
    worker = site.declare({"redlock_nodes": proxy.url}, job=ORDERED).start(concurrency=2)
    first = site.job.delay(0, gate="go", do="retry_later")
    site.witness.wait("start")
    calls = [site.job.delay(n) for n in range(1, count + 1)]
    until(lambda: resting(site) == count)
    site.witness.open("go")
    until(lambda: received(worker, first) == 2)
    throughout(0.7, lambda: started(site) == [0])
    cut_off(proxy)
    site.witness.wait("waiting", id=first.id)
    throughout(3, lambda: started(site) == [0])
    proxy.refusing = False
    until(lambda: len(started(site)) > 1, 45)
    results([first, *calls])
    assert started(site) == [0, *range(count + 1)]
