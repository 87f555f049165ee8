"""`memory://` passes the lock's contract, as far as that holds within one process."""

import inspect
import subprocess
import sys
from types import SimpleNamespace

import pytest
from celery import Celery
from freezegun import freeze_time

from celery_redlock import LockedTask, Redlock, current_lease
from celery_redlock._node import memory

from ..support.looking import granted
from ..support.waiting import throughout
from . import test_line, test_locking

CONTRACT = [
    test
    for module in (test_locking, test_line)
    for name, test in vars(module).items()
    if name.startswith("test_")
    and "locks" in inspect.signature(test).parameters
    and "FORK" not in inspect.getsource(test)
]


@pytest.fixture(params=[1, 3], ids=lambda count: f"{count}-nodes")
def nodes(request, prefix):
    names = [f"{prefix}-{n}" for n in range(request.param)]
    return [SimpleNamespace(url=f"memory://{name}", client=memory._client(name)) for name in names]


@pytest.mark.parametrize("test", CONTRACT, ids=lambda test: test.__name__)
def test_the_contract(test, request, nodes):
    test(*map(request.getfixturevalue, inspect.signature(test).parameters))


def test_leases_are_renewed_and_tokens_rise(nodes, connect):
    locks = connect(nodes, ttl=2)
    with locks.lock("k") as first:
        token = first.token
        throughout(2.5, lambda: first.held and not granted(locks))
    with locks.lock("k") as second:
        assert second.token > token


def test_eager_tasks_lock_with_no_server_and_under_a_frozen_clock(prefix):
    app = Celery(set_as_current=False, broker="memory://")
    app.conf.update(redlock_nodes="memory://", redlock_prefix=prefix, task_always_eager=True)

    @app.task(base=LockedTask, lock_key="k", shared=False)
    def job():
        return current_lease().held and not granted(Redlock.for_app(app))

    assert job.delay().get()
    with freeze_time("2001-01-01"):
        assert job.delay().get()


@pytest.mark.parametrize(
    ("broker", "pool"), [("memory://", "prefork"), (None, "solo"), ("memory://", "threads")]
)
def test_a_worker_refuses_it_where_it_would_not_be_shared(steady, broker, pool):
    program = f"""
from celery import Celery
from celery.contrib.testing.worker import start_worker
from celery_redlock import LockedTask
app = Celery(broker="{broker or steady[0].url}", backend="cache+memory://")
app.conf.redlock_nodes = "memory://"
@app.task(base=LockedTask, lock_unique="until_done")
def job():
    return 7
first = job.delay() if "{pool}" == "threads" else None
assert first is None or job.delay().id == first.id
with start_worker(app, pool="{pool}", perform_ping_check=False):
    print(first.get(30))"""
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=90, check=False
    )
    if pool == "threads":
        assert run.stdout.strip() == "7", run.stderr
    else:
        assert "locks within one process" in run.stderr
