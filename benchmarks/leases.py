"""The cost of keeping leases alive."""

import ctypes
import time
from contextlib import ExitStack

import psutil

from .contenders import TTL, take_many
from .harness import (
    OURS,
    SAME,
    Row,
    alternate,
    at_most,
    by_quantity,
    check,
    helper,
    now,
    redis_servers,
    size,
    urls,
)
from .workers import workers

_leases = []


def run():
    """Held leases.

    With the default TTL, on one node. In a worker, one task holds them all and the CPU is that of
    its process and the watchdog process. Outside a worker a thread renews. The holders run side by
    side, each on its own Redis, and a round is one renewal period.
    """
    few, many = size((1000, 10_000), (100, 1000))
    places = [(place, n) for place in ("in a worker", "outside a worker") for n in (many, few)]
    with redis_servers(5) as (broker, *servers), ExitStack() as stack:
        nodes = dict(zip(places, servers, strict=True))
        terms = {str(n): (OURS, broker, [nodes["in a worker", n]]) for n in (many, few)}
        started, holders, outside = stack.enter_context(workers(**terms)), {}, {}
        for n in many, few:
            worker, outside[n] = started[str(n)], stack.enter_context(helper())
            worker.hold.delay(n)
            outside[n](_keep, urls([nodes["outside a worker", n]]), n)
            (task,), (watchdog,) = worker.collect("holding", 1), worker.watchdogs()
            holders["in a worker", n] = [watchdog, psutil.Process(task.key)]
            holders["outside a worker", n] = [psutil.Process(outside[n].pid)]
        taken = now()
        rounds = alternate({"all": lambda: _period(holders, nodes)}, 3)["all"]
        rows = by_quantity({place: [each[place] for each in rounds] for place in places})
        for (_, n), node in nodes.items():
            _check_renewed(node.client, n, taken)
        for n in many, few:
            (started[str(n)].folder / "stop").touch()
            check(outside[n](_held) == started[str(n)].collect("held", 1)[0].key == n, "a loss")

    for place in "in a worker", "outside a worker":
        for n in few, many:
            cpu = {OURS: rows["cpu"][place, n], "its Redis": rows["redis"][place, n]}
            yield Row(f"{n:,} leases {place}: CPU", "% of a core", cpu, at_most(2))
        each = {f"{n:,} leases": [c * 1e4 / n for c in rows["cpu"][place, n]] for n in (many, few)}
        flat = at_most(SAME, f"{few:,} leases")
        yield Row(f"Leases {place}: CPU for each", "µs a second", each, flat)
    memory = {f"{n:,} leases": rows["memory"]["in a worker", n] for n in (many, few)}
    yield Row("Watchdog process: resident memory", "MiB", memory)


def _cpu_seconds(pid):
    """Read a process's CPU clock. `cpu_times` counts in 10 ms, more than 1,000 leases take."""
    clock = ctypes.c_int()
    check(ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0, "a holder is gone")
    return time.clock_gettime(clock.value)


def _period(holders, nodes):
    def seconds_used(place):
        redis = nodes[place].client.info("cpu")
        ours = sum(_cpu_seconds(process.pid) for process in holders[place])
        return ours, redis["used_cpu_user"] + redis["used_cpu_sys"]

    start, before = now(), {place: seconds_used(place) for place in holders}
    time.sleep(TTL / 6)
    results, percent = {}, 100 / (now() - start)
    for place, processes in holders.items():
        cpu, redis = (b - a for a, b in zip(before[place], seconds_used(place), strict=True))
        memory = processes[0].memory_info().rss / 2**20
        results[place] = {"cpu": cpu * percent, "redis": redis * percent, "memory": memory}
    return results


def _check_renewed(redis, count, taken):
    keys, pipeline = redis.keys("*lease:*"), redis.pipeline(transaction=False)
    for key in keys:
        pipeline.pttl(key)
    unrenewed = (TTL - (now() - taken)) * 1000
    check(len(keys) == count and min(pipeline.execute()) > unrenewed, "a lease was not renewed")


def _keep(nodes, count):
    _leases.extend(take_many(nodes, count))


def _held():
    return sum(lease.held for lease in _leases)
