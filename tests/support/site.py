"""An app with its workers."""

import pickle
import uuid

from celery.backends.redis import RedisBackend
from pytest_celery import CeleryTestWorker

from celery_redlock import Redlock

from .app import build
from .looking import await_guards
from .processes import Process
from .waiting import until

POOLS = ["prefork", "threads", "solo", "gevent", "eventlet"]


class Site:
    """`site.job` is the task named "job"."""

    def __init__(self, setup, folder):
        self._setup, self.folder = setup, folder
        #: The broker's Redis, which is also the default lock node.
        self.redis = setup.broker.container.server
        self.broker_url = setup.broker.config()["host_url"]
        self.workers, self.app = [], None

    def __getattr__(self, name):
        return self.app.tasks[name]

    def declare(self, conf=(), sabotage="", **tasks):
        name = uuid.uuid4().hex
        conf = {
            "broker_url": self.broker_url,
            "result_backend": self._setup.backend.config()["host_url"],
            "task_default_queue": name,
            "control_exchange": name,
            "redlock_prefix": name,
            **dict(conf),
        }
        (self.folder / "site.pickle").write_bytes(pickle.dumps((conf, tasks, sabotage)))
        self.app = build(self.folder, conf, tasks)
        self.app.set_current()
        self.witness = self.app.witness
        return self

    def launch(self, pool="prefork", concurrency=4, args=(), package=None):
        """Start a worker, perhaps on another `package` of the library, and do not wait for it."""
        worker = self._setup.worker
        if self.workers:
            worker = CeleryTestWorker(Process(self.folder, f"w{len(self.workers)}"), self.app)
        self.workers.append(worker)
        worker.container.package = package
        worker.container.start(
            *("worker", "-P", pool, "-c", str(concurrency), "-l", "info"),
            *("-n", f"{worker.name()}@test", *args),
            *("--without-mingle", "--without-gossip", "--without-heartbeat"),
        )
        return worker

    def start(self, pool="prefork", concurrency=4, workers=1, args=(), package=None):
        """Start workers, and wait for them and for the nodes' restart guard."""
        started = [self.launch(pool, concurrency, args, package) for _ in range(workers)]
        for worker in started:
            until(lambda w=worker: w.ready() or w.container.status != "running", 60)
            assert worker.ready(), worker.logs()
        await_guards(self.locks)
        return started[-1]

    @property
    def locks(self):
        return Redlock.for_app(self.app)

    def is_free(self, key):
        lease = self.locks.try_lock(key)
        if lease:
            lease.release()
        return lease is not None

    def stop(self):
        for worker in self.workers[1:]:
            worker.teardown()
        if self.app:
            # Results that are collected later would try to unsubscribe from a stopped server.
            if isinstance(self.app.backend, RedisBackend):
                consumer = self.app.backend.result_consumer
                consumer.stop()
                consumer.cancel_for = lambda task_id: None
            self.app.close()


def results(calls, timeout=60):
    """Poll: with many results pending, Celery's subscription can miss one and hang."""
    return [until(call.ready, timeout) and call.get(timeout=timeout) for call in calls]
