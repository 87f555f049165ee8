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

from .contenders import LOCKS, able, await_releases, on
from .harness import (
    BEST,
    OURS,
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

_ALONE = "alone"


def contended():
    """Eight processes on one key.

    Each block adds one to a number in a file, and the total must come out right. Every peer runs
    twice: polling each 1 ms, and each 100 ms, which lets one process keep the lock to itself. The
    control is one process with no rival, which eight that take turns cannot outrun.
    """
    with redis_servers(5) as five, ExitStack() as stack:
        processes = [stack.enter_context(helper()) for _ in range(8)]
        for nodes in size((1, 5), (1,)):
            race = partial(_race, processes, five[:nodes])
            runs = {OURS: partial(race, OURS, None)}
            for name in able(nodes)[1:]:
                runs |= {f"{name}, {ms} ms": partial(race, name, ms / 1000) for ms in (1, 100)}
            runs[_ALONE] = partial(_race, processes[:1], five[:nodes], OURS, None)
            results, title = alternate(runs, 3), f"8 processes, one key, {on(nodes)}"
            control = {OURS: [result["rate"] for result in results.pop(_ALONE)]}
            rows = by_quantity(results)
            yield Row(title, "locks/s", rows["rate"], at_least(2, BEST))
            yield Row(f"Control: 1 process, one key, {on(nodes)}", "locks/s", control)
            yield Row(f"{title}: longest wait", "ms", rows["wait"])
            yield Row(f"{title}: least served process", "% of an even share", rows["least"])
            yield Row(f"{title}: most served process", "% of an even share", rows["most"])


def _race(processes, servers, name, poll):
    lock, seconds = (name, urls(servers), poll), size(1, 0.2)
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
        "most": max(counts) / total * 100 * len(counts),
    }


@cache
def _lock(terms, seat=0):
    name, nodes, poll = terms
    lock = LOCKS[name](nodes, poll)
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
    lock = name, urls(servers), 0.001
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
