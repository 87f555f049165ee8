"""Tasks that wait for a key."""

import itertools
from functools import partial
from statistics import median

from celery_redlock import Redlock

from .app import RETRIES, key_of
from .harness import (
    OURS,
    SAME,
    Row,
    alternate,
    at_most,
    by_quantity,
    calls,
    check,
    now,
    redis_servers,
    settle,
    size,
)
from .workers import check_exclusive, workers

_CONTROL = "no contention"
_keys = itertools.count()


def recipes():
    """Tasks of 100 ms on one key, with 20 unrelated tasks sent right behind them.

    One worker with four slots. The recipes use redis-py's Lock and retry without limit; the
    blocking one polls each 1 ms. In the control, the unrelated tasks are sent behind as many
    empty locked tasks on distinct keys. A hand-off is from one body's end to the next one's start.
    """
    count = size(100, 5)
    with redis_servers(1) as (broker,):
        terms = {kind: (kind, broker) for kind in (OURS, *RETRIES)}
        with workers(**terms, blocking=("redis-py Lock", broker)) as started:
            runs = {name: partial(_queue, worker, count) for name, worker in started.items()}
            runs[_CONTROL] = partial(_control, started[OURS], count)
            rows = by_quantity(alternate(runs, 2))
    title = f"{count} tasks, one key"
    yield Row(f"{title}: total time", "x the bodies' sum", rows["total"], at_most(1.1))
    yield Row(f"{title}: lock idle", "ms", rows["idle"], at_most(0.1, "retry each second"))
    yield Row(f"{title}: median hand-off", "ms", rows["hand-off"], at_most(3))
    yield Row(f"{title}: broker messages", "per task", rows["messages"], at_most(2))
    yield Row(f"{title}: unrelated tasks' delay", "ms", rows["delay"], at_most(SAME, _CONTROL))


def _queue(worker, count):
    key, before, start = next(_keys), writes(worker), now()
    for _ in range(count):
        worker.job.delay(key, 0.1)
    delay = _unrelated(worker)
    bodies = worker.collect("job", count)
    check_exclusive(bodies)
    gaps = [second.start - first.end for first, second in itertools.pairwise(bodies)]
    return {
        "total": (bodies[-1].end - start) / sum(body.end - body.start for body in bodies),
        "idle": sum(gaps) * 1e3,
        "hand-off": median(gaps) * 1e3,
        "messages": (writes(worker) - before - 20) / count,
        "delay": delay,
    }


def writes(worker):
    """Count the messages written to a queue or, with one HSETNX each, to a backlog."""
    return calls(worker.servers, "lpush", "rpush", "hsetnx")


def _control(worker, count):
    for key in itertools.islice(_keys, count):
        worker.job.delay(key)
    delay = _unrelated(worker)
    worker.collect("job", count)
    return {"delay": delay}


def _unrelated(worker):
    for index in range(20):
        worker.unrelated.delay(index, now())
    return median(body.end - body.start for body in worker.collect("unrelated", 20)) * 1e3


def scale():
    """Long lines of empty tasks.

    The keys are held from outside until every task waits, and then released. The time runs from
    the first `delay()` to the last release. One round by default, as a round is long.
    """
    few, many, keys = size((500, 5000, 1000), (30, 300, 30))
    shapes = {
        f"{many:,} waiters": (1, many),
        f"{few:,} waiters": (1, few),
        f"{keys:,} keys, 5 waiters each": (keys, 5),
    }
    with redis_servers(1) as (broker,), workers(ours=(OURS, broker)) as started:
        runs = {name: partial(_lines, started["ours"], *shape) for name, shape in shapes.items()}
        rows = by_quantity(alternate(runs, 1))
    flat = at_most(SAME, f"{few:,} waiters")
    yield Row("Waiters: sending, waiting and running", "µs a task", rows["whole"], flat)
    yield Row("Waiters: from the release on", "µs a task", rows["drain"], flat)
    yield Row("Waiters: broker messages", "per task", rows["messages"], at_most(2))


def _lines(worker, width, depth):
    keys, count = list(itertools.islice(_keys, width)), width * depth
    locks = Redlock.for_app(worker.job.app)
    leases = [locks.try_lock(key_of(worker.job, key)) for key in keys]
    (worker.folder / "waits").write_bytes(b"")
    before, start = writes(worker), now()
    for key in keys * depth:
        worker.job.delay(key)
    worker.await_records("waits", count)
    released = now()
    for lease in leases:
        lease.release()
    worker.await_records("job", count)
    settle(worker.servers)
    end, bodies = now(), worker.collect("job", count)
    check_exclusive(bodies)
    check(bodies[0].start > released, "a task ran while its key was held")
    return {
        "whole": (end - start) / count * 1e6,
        "drain": (end - released) / count * 1e6,
        "messages": (writes(worker) - before) / count,
    }
