"""The Celery app of one contender. A worker imports only that contender's library."""

import json
import os
import struct
import time
from functools import cache, partial
from pathlib import Path

from celery import Celery, signals

from .contenders import DEDICATED, LOCKS, TTL, client, take_many
from .harness import OURS, now

PLAIN, ONCE, SINGLETON = "plain Task", "celery-once", "celery-singleton"
#: `OURS` with `lock_unique="until_done"`.
UNIQUE = "celery_redlock, unique"
#: Recipes that try redis-py's Lock once and then retry the task, by their countdown.
RETRIES = {"retry each second": 1, "retry each 0.1 s": 0.1}
#: A plain task that asks the library of this name, and retries.
LIMITS = "limits with self.retry"
#: Starts a second of the task `metered`.
RATE = 50
#: A line of the journal: a body's key, start and end.
RECORD = struct.Struct("qdd")


def build(kind, broker, nodes=(), folder=None, conf=()):
    """Return an app whose tasks write in `folder`."""
    nodes = tuple(nodes) or (broker,)
    app = Celery("bench", broker=broker, set_as_current=False)
    app.conf.update(task_default_queue=Path(folder or "bench").name, task_ignore_result=True)
    app.conf.update(conf)
    options = configure(app, kind, nodes)
    # Opened at first use, so that each pool process has its own.
    journal = cache(lambda name: Path(folder, name).open("ab", buffering=0))  # noqa: SIM115
    lock, node = cache(lambda: LOCKS[kind](nodes)), cache(lambda: client(nodes[0]))

    def body(key, seconds=0, padding=""):
        start = now()
        if seconds:
            time.sleep(seconds)
        journal("job").write(RECORD.pack(key, start, now()))

    def locking(key, seconds=0):
        with lock()(f"{folder}:{key}"):
            body(key, seconds)

    def retrying(key, seconds=0):
        attempt = node().lock(f"{folder}:{key}", timeout=TTL, thread_local=False)
        if not attempt.acquire(blocking=False):
            raise app.tasks["job"].retry(countdown=RETRIES[kind], max_retries=10**9)
        try:
            body(key, seconds)
        finally:
            attempt.release()

    def unrelated(index, sent):
        journal("unrelated").write(RECORD.pack(index, sent, now()))

    def hold(count):
        leases = take_many(nodes, count)
        journal("holding").write(RECORD.pack(os.getpid(), now(), now()))
        while not Path(folder, "stop").exists():
            time.sleep(1)
        journal("held").write(RECORD.pack(sum(lease.held for lease in leases), now(), now()))

    job = retrying if kind in RETRIES else locking if kind in LOCKS and kind != OURS else body
    app.task(job, name="job", shared=False, **options)
    app.task(unrelated, name="unrelated", shared=False)
    app.task(hold, name="hold", shared=False, base=options.get("base"))
    _add_ruled_tasks(app, kind, nodes, body)
    if kind == OURS and "BENCHMARK_APP" in os.environ:
        from celery_redlock.signals import lock_waiting

        lock_waiting.connect(lambda **_: journal("waits").write(bytes(RECORD.size)), weak=False)
    return app


def _add_ruled_tasks(app, kind, nodes, body):
    def numbered(key, number):
        body(key << 32 | number)

    def pair(first, second, seconds):
        body(first, seconds)

    if kind == OURS:
        from celery_redlock import LockedTask, Rate

        task = partial(app.task, base=LockedTask, shared=False)
        task(numbered, name="ordered", lock_key="{key}", lock_ordered=True)
        task(numbered, name="metered", lock_key=Rate("{key}", (RATE, 1)))
        task(numbered, name="cooled", lock_key="{key}", lock_cooldown=0.02)
        task(pair, name="pair", lock_keys=["{first}", "{second}"])
    elif kind == LIMITS:
        import limits

        window = limits.strategies.MovingWindowRateLimiter(limits.storage.RedisStorage(nodes[0]))
        rate = limits.RateLimitItemPerSecond(RATE)

        @app.task(name="metered", bind=True, shared=False, max_retries=None)
        def metered(self, key, number):
            if not window.hit(rate, key):
                opens = window.get_window_stats(rate, key).reset_time
                raise self.retry(countdown=max(opens - time.time(), 0))
            numbered(key, number)


def configure(app, kind, nodes):
    """Point the contender's library at the nodes, and return the options of its tasks."""
    if kind in (OURS, UNIQUE):
        from celery_redlock import LockedTask

        app.conf.redlock_nodes = list(nodes)
        unique = "until_done" if kind == UNIQUE else None
        return {"base": LockedTask, "lock_key": ["key"], "lock_unique": unique}
    if kind == ONCE:
        from celery_once import QueueOnce
        from celery_once.backends import redis as backend

        # Its settings cannot ask for a dedicated connection.
        connect = cache(client)
        backend.get_redis = lambda settings: connect(settings["url"])
        app.conf.ONCE = {"backend": "celery_once.backends.Redis", "settings": {"url": nodes[0]}}
        return {"base": QueueOnce, "once": {"graceful": True}}
    if kind == SINGLETON:
        from celery_singleton import Singleton

        app.conf.singleton_backend_url = nodes[0]
        app.conf.singleton_backend_kwargs = DEDICATED
        return {"base": Singleton}
    return {}


def key_of(task, *args):
    """Return the lock key of a call to a `LockedTask`, which has no public way to ask."""
    return task._options.keys(args, {})[0][0]


if "BENCHMARK_APP" in os.environ:
    app = build(*json.loads(os.environ["BENCHMARK_APP"]))
    signals.worker_ready.connect(lambda **_: Path("ready").touch(), weak=False)
