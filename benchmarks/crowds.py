"""Many processes, threads or greenlets that lock at once."""

import os
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial

import psutil

from .contenders import FAIR, LOCKS, able, await_releases, on
from .harness import (
    BEST,
    Row,
    alternate,
    at_least,
    at_most,
    by_quantity,
    calls,
    check,
    helper,
    now,
    redis_servers,
    repeat,
    size,
    urls,
)


def contended():
    """Eight processes on one key.

    Each block adds one to a number in a file, and the total must come out right. The peer also
    serves its waiters in turn, and works on one node only.
    """
    with redis_servers(1) as servers, ExitStack() as stack:
        processes = [stack.enter_context(helper()) for _ in range(8)]
        runs = {name: partial(_race, processes, servers, name) for name in FAIR}
        rows, title = by_quantity(alternate(runs)), "8 processes, one key"
    yield Row(title, "locks/s", rows["rate"], at_least(1, BEST))
    yield Row(f"{title}: longest wait", "ms", rows["wait"])
    yield Row(f"{title}: least served process", "% of an even share", rows["least"])


def _race(processes, servers, name):
    lock, seconds = (name, urls(servers)), size(1, 0.2)
    for process in processes:
        process.start(_prepare, lock)
    for process in processes:
        process.result()
    with tempfile.NamedTemporaryFile() as counter:
        before, start = calls(servers, "del"), now() + 0.02
        for process in processes:
            process.start(_compete, lock, counter.name, start, start + seconds)
        counts, waits, in_time = zip(*(process.result() for process in processes), strict=True)
        total = sum(counts)
        await_releases(servers, before, total)
        check(int.from_bytes(counter.read(), "big") == total, f"{name}: blocks overlapped")
    # Once time is up each process stops after its next block, and the lock idles while the last
    # ones sleep. So the rate is over the time that all eight competed. The next holder cannot
    # start before a release has been run, so no release is left out but the last.
    return {
        "rate": sum(in_time) / seconds,
        "wait": max(waits) * 1e3,
        "least": min(counts) / total * 100 * len(counts),
    }


@cache
def _lock(terms, seat=0):
    name, nodes = terms
    lock = (LOCKS | FAIR)[name](nodes)
    if not seat:
        with lock(uuid.uuid4().hex):
            pass
    return lock


def _prepare(terms):
    _lock(terms)


def _compete(terms, path, start, end):
    lock, counter, count, in_time, longest = _lock(terms), os.open(path, os.O_RDWR), 0, 0, 0
    time.sleep(max(start - now(), 0))
    while (asked := now()) < end:
        with lock(path):
            entered = now()
            value = int.from_bytes(os.pread(counter, 8, 0), "big")
            os.pwrite(counter, (value + 1).to_bytes(8, "big"), 0)
        count, in_time, longest = (
            count + 1,
            in_time + (entered < end),
            max(longest, entered - asked),
        )
    os.close(counter)
    return count, longest, in_time


def threads():
    """Threads on their own keys.

    Each contender has a process. For the peers, each thread has a connection of its own to every
    node, opened before the clock starts.
    """
    return _crowd(64, "threads", 5)


def greenlets():
    """Greenlets on their own keys.

    As for threads, in processes that gevent has patched.
    """
    return _crowd(size(1000, 200), "greenlets", 3)


def _crowd(members, kind, most_nodes):
    with redis_servers(most_nodes) as servers:
        for nodes in size((1, most_nodes), (1,)):
            with ExitStack() as stack:
                runs = {}
                for name in able(nodes):
                    process = stack.enter_context(helper(green=kind == "greenlets"))
                    runs[name] = partial(_rush, process, servers[:nodes], name, members)
                rows = by_quantity(alternate(runs, 3))
            title = f"{members:,} {kind}, {on(nodes)}"
            yield Row(title, "locks/s", rows["rate"], at_least(2, BEST))
            yield Row(f"{title}: connections", "per node", rows["connections"], at_most(2))


def _rush(process, servers, name, members):
    lock = name, urls(servers)
    process(_seat, lock, members)
    before = calls(servers, "del")
    start, count = process(_loop_together, lock, members, size(0.6, 0.2))
    await_releases(servers, before, count)
    rate, ports = count / (now() - start), {server.port for server in servers}
    links = psutil.Process(process.pid).net_connections("tcp")
    connections = sum(bool(link.raddr) and link.raddr.port in ports for link in links)
    return {"rate": rate, "connections": connections / len(servers)}


def _seat(terms, members):
    for seat in range(members):
        _lock(terms, seat)


def _loop_together(terms, members, seconds):
    """Under gevent these threads are greenlets."""
    starts = []
    barrier = threading.Barrier(members, lambda: starts.append(now()))

    def loop(seat):
        lock, prefix = _lock(terms, seat), uuid.uuid4().hex[:12]

        def step(index):
            with lock(f"{prefix}:{index}"):
                pass

        barrier.wait()
        return repeat(step, starts[0] + seconds - now())

    with ThreadPoolExecutor(members) as pool:
        count = sum(pool.map(loop, range(members)))
    return starts[0], count
