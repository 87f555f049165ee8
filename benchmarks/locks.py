"""One thread that takes and releases free locks."""

import uuid
from contextlib import ExitStack
from functools import partial

from celery_redlock import Redlock

from .contenders import LOCKS, able, await_releases, on, ours
from .harness import (
    SAME,
    Row,
    alternate,
    at_most,
    calls,
    check,
    faster,
    now,
    redis_servers,
    repeat,
    size,
    urls,
)
from .proxy import slow_link


def cycle(lock, servers, seconds, nodes=None, release="del"):
    """Return the µs for each `with` block of a loop, up to when the servers have done it all."""
    prefix, before = uuid.uuid4().hex[:8], calls(servers, release)

    def step(index):
        with lock(f"{prefix}:{index}"):
            pass

    start = now()
    count = repeat(step, seconds)
    await_releases(servers, before, count, nodes, release)
    return (now() - start) / count * 1e6


def warm(lock):
    for index in range(10):
        with lock(f"{uuid.uuid4()}:{index}"):
            pass
    return lock


def loopback():
    """Acquire and release on loopback.

    A loop of `with` blocks on fresh keys, timed until every node has run the last release. Peers
    have a dedicated connection to each node and no socket timeout. redis-py's Lock has no quorum,
    so it runs on one node only.
    """
    with redis_servers(5) as five:
        for nodes in 1, 3, 5:
            servers = five[:nodes]
            locks = {name: warm(LOCKS[name](urls(servers))) for name in able(nodes)}
            runs = {n: partial(cycle, lock, servers, size(0.25, 0.1)) for n, lock in locks.items()}
            yield Row(f"Lock, {on(nodes)}", "µs", alternate(runs), faster(2))


def latency():
    """Acquire and release over a slow link.

    The same loop, through a proxy process that delays each direction by 1 ms.
    """
    with redis_servers(5) as servers, slow_link(servers, 0.002) as (far, round_trip):
        yield Row("Round trip through the proxy", "ms", {"PING": [round_trip * 1e3]})
        locks = {name: warm(LOCKS[name](far)) for name in able(5)}
        runs = {n: partial(cycle, lock, servers, size(0.4, 0.2)) for n, lock in locks.items()}
        yield Row("Lock, 5 nodes, 2 ms away", "µs", alternate(runs), faster(2))


def hung():
    """Acquire and release with two of five nodes hung.

    Two nodes are stopped with their connections open, and stay so: the rounds cover the time both
    before and after the node timeout. Five other nodes are the healthy control.
    """
    with redis_servers(10) as ten:
        sick, healthy, seconds = ten[:5], ten[5:], size(0.5, 0.3)
        runs = {
            "2 hung": partial(cycle, warm(ours(urls(sick))), sick[2:], seconds, nodes=5),
            "healthy": partial(cycle, warm(ours(urls(healthy))), healthy, seconds),
        }
        for server in sick[:2]:
            server.freeze()
        yield Row("Lock, 2 of 5 nodes hung", "µs", alternate(runs, 7), at_most(1.2, "healthy"))


def limit():
    """Round trips to take the last free slot of a key.

    On three nodes, with all other slots held. The count is the time that a 10 ms link adds to a
    loop, over that link's measured round trip.
    """
    with (
        redis_servers(3) as servers,
        slow_link(servers, 0.01) as (far_urls, round_trip),
        ExitStack() as held,
    ):
        near, far = Redlock(urls(servers)), Redlock(far_urls)
        warm(far.lock)

        def round_trips(most):
            # Only slot 0 has a key to delete. The others are rows in a hash.
            slow, fast = (
                cycle(
                    lambda _, via=via: via.lock(f"{most}", limit=most),
                    servers,
                    size(0.3, 0.2),
                    release="hdel",
                )
                for via in (far, near)
            )
            return (slow - fast) / 1e6 / round_trip

        for most in 100, 2:
            leases = [near.try_lock(f"{most}", limit=most) for _ in range(most)]
            check(all(leases), f"fewer than {most} holders were let in")
            check(not near.try_lock(f"{most}", limit=most), f"over {most} holders were let in")
            leases.pop(most // 2).release()
            for lease in leases:
                held.enter_context(lease)
        samples = alternate({f"limit {most}": partial(round_trips, most) for most in (100, 2)}, 3)
        yield Row("Acquire at limit 100", "round trips", samples, at_most(SAME, "limit 2"))
