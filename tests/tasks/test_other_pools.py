"""What differs where bodies run in the worker's main process."""

import pytest
from celery.exceptions import WorkerLostError

from celery_redlock import locked

from ..support.site import results

DEEDS = """
import asyncio, time
from celery_redlock import current_lease
from tests.support.app import Deeds

leases = []

def fetch_then_compute(task, key):
    leases.append(current_lease())
    task.app.witness.note("fetching")
    while len(leases) < 2:
        time.sleep(0.005)
    task.app.witness.note("computing")
    while not task.app.witness.is_open("stop"):
        pass

def busy_at_the_deadline(task, key):
    task.app.witness.note("busy")
    while leases[0].held:
        pass
    end = time.monotonic() + 0.1
    while time.monotonic() < end:
        pass
    leases.append(None)

def cancelled(task, key):
    async def main():
        child = asyncio.create_task(asyncio.sleep(1))
        child.cancel()
        await child
    asyncio.run(main())

def own_timeout(task, key):
    import gevent
    with gevent.Timeout(0.01):
        time.sleep(5)

for deed in fetch_then_compute, busy_at_the_deadline, cancelled, own_timeout:
    setattr(Deeds, deed.__name__, deed)
"""


@pytest.mark.parametrize("pool", ["gevent", "eventlet"])
def test_a_greenlet_is_interrupted_though_another_ran_at_its_deadline(site, servers, pool):
    (node,) = servers(1)
    conf = {"redlock_nodes": [node.url], "redlock_ttl": 3}
    site.declare(conf, DEEDS, job={"lock_key": "k"}).start(pool)
    site.job.delay(do="fetch_then_compute")
    site.witness.wait("fetching")
    site.plain.delay(do="busy_at_the_deadline")
    site.witness.wait("busy")
    node.freeze()
    site.witness.wait("end", task="plain")
    node.thaw()
    with site.locks.lock("k", wait=15):
        assert site.witness.events("end", task="job"), "the body runs beside a rival"


@pytest.mark.parametrize(
    ("pool", "do"), [("solo", "cancelled"), ("threads", "cancelled"), ("gevent", "own_timeout")]
)
def test_a_base_exception_costs_neither_a_key_nor_a_slot(site, pool, do):
    site.declare({}, DEEDS, job={"lock_key": "k", "lock_ordered": True}).start(pool, 1)
    for call in site.job.si(do=do), locked(site.plain.si(do=do), "k"):
        with pytest.raises(WorkerLostError):
            results([call.delay()])
    with site.locks.lock("k", wait=30):
        site.witness.wait("waiting", id=(waiter := site.job.delay(1)).id)
    assert results([waiter]) == [1]
