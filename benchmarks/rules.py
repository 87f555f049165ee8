"""Order, rates and several keys, through real workers."""

import itertools
import random
import tempfile
import uuid
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from celery_redlock import Rate, Redlock
from tests.support.processes import postgresql
from tests.support.witness import most_in_a_window

from .app import LIMITS, PLAIN, RATE, build
from .backlog import await_rest
from .harness import (
    OURS,
    SAME,
    Row,
    alternate,
    at_least,
    at_most,
    by_quantity,
    calls,
    now,
    redis_servers,
    repeat,
    size,
    urls,
)
from .proxy import slow_link
from .queues import DOCKET, PROCRASTINATE, peer
from .waiting import writes
from .workers import Worker, workers

_keys = itertools.count(1)


def _folder(stack):
    return Path(stack.enter_context(tempfile.TemporaryDirectory()))


def _send(task, jobs):
    for job in jobs:
        task.delay(*job)


def _disorder(bodies):
    """Count the jobs that started after a later one of their key."""
    highest, late = defaultdict(int), 0
    for body in bodies:
        key, number = divmod(body.key, 2**32)
        late += number < highest[key]
        highest[key] = max(highest[key], number)
    return late


def order():
    """Empty jobs in order.

    Each contender has one worker with four slots, which is paused while a batch is sent. The rate
    is from the first start to the last. procrastinate is on a PostgreSQL that, like Redis,
    does not sync to disk. pydocket keeps no order. Both are tuned to poll often.
    """
    with redis_servers(2) as (broker, other), ExitStack() as stack:
        ours = stack.enter_context(workers(ours=(OURS, broker)))["ours"]
        database = f"postgresql://postgres@127.0.0.1:{stack.enter_context(postgresql())}"
        peers = {
            kind: stack.enter_context(peer(kind, url, _folder(stack)))
            for kind, url in ((PROCRASTINATE, database), (DOCKET, other.url))
        }
        senders = {OURS: (ours, partial(_send, ours.ordered))}
        senders |= {kind: (each, each.send) for kind, each in peers.items()}
        for width, times in (1, 3), (20, 2):
            runs = {name: partial(_batch, *each, width) for name, each in senders.items()}
            rows, title = (
                by_quantity(alternate(runs, 3)),
                f"In order, {width} key{'s' * (width > 1)}",
            )
            yield Row(title, "jobs/s", rows["rate"], at_least(times, PROCRASTINATE))
            yield Row(f"{title}: out of order", "jobs", rows["late"], at_most(0))
    yield _round_trips()


def _batch(worker, send, width):
    keys, count = list(itertools.islice(_keys, width)), size(1000, 200)
    worker.process.suspend()
    send([(keys[number % width], number) for number in range(count)])
    worker.process.resume()
    bodies = worker.collect("job", count)
    return {"rate": count / (bodies[-1].end - bodies[0].start), "late": _disorder(bodies)}


def _round_trips():
    def cost(task):
        task.delay(0, 0)
        began = now()
        count = repeat(lambda n: task.delay(0, n), 0.5)
        return (now() - began) / count

    with redis_servers(4) as servers, slow_link(servers, 0.01) as ((broker, *far), round_trip):
        plain = cost(build(PLAIN, broker).tasks["job"])
        samples = {
            f"{len(nodes)} nodes": [
                (cost(build(OURS, broker, nodes).tasks["ordered"]) - plain) / round_trip
            ]
            for nodes in (far, far[:1])
        }
    return Row("An ordered delay(): beyond a plain one", "round trips", samples, at_most(SAME))


def depth():
    """Draining a deep backlog of ordered calls.

    The key is held until all wait. The time is that of the first 1,000.
    """
    samples = {}
    for count in size((100_000, 1000), (3000, 1000)):
        with redis_servers(1) as (broker,), workers(ours=(OURS, broker)) as started:
            worker, key = started["ours"], next(_keys)
            with Redlock.for_app(worker.job.app).lock(str(key)):
                _send(worker.ordered, ((key, number) for number in range(count)))
                await_rest(worker, count)
            worker.await_records("job", 1000)
            bodies = worker.peek("job", 1000)
            samples[f"{count:,} waiting"] = [(bodies[-1].end - bodies[0].start) * 1e3]
    yield Row("An ordered call in a backlog", "µs", samples, at_most(SAME, "1,000 waiting"))


def rates():
    """500 empty jobs at 50 a second.

    `limits` has a moving window, and its task retries when that will open. The use of the rate is
    over the starts after the first window's, which are free. Writes are messages put in the broker.
    """
    with redis_servers(3) as (broker, second, third), ExitStack() as stack:
        started = stack.enter_context(workers(ours=(OURS, broker), limits=(LIMITS, second)))
        ours, limits = started.values()
        docket = stack.enter_context(peer(DOCKET, third.url, _folder(stack)))
        runs = {
            OURS: partial(_metered, ours, partial(_send, ours.metered), partial(writes, ours)),
            LIMITS: partial(
                _metered, limits, partial(_send, limits.metered), partial(writes, limits)
            ),
            DOCKET: partial(
                _metered,
                docket,
                partial(docket.send, task="metered"),
                partial(calls, [third], "xadd"),
            ),
        }
        rows = by_quantity(alternate(runs, 1))
        key = next(_keys)
        _send(ours.cooled, ((key, number) for number in range(200)))
        bodies = ours.collect("job", 200)[50:]
    yield Row("50 a second: most in any second", "starts", rows["most"], at_most(RATE))
    yield Row("50 a second: used", "%", rows["used"], at_least(95))
    yield Row("50 a second: out of order", "jobs", rows["late"])
    yield Row("50 a second: broker writes", "per job", rows["writes"], at_most(2))
    achieved = (len(bodies) - 1) / (bodies[-1].start - bodies[0].start)
    yield Row("lock_cooldown=0.02", "starts/s", {OURS: [achieved]}, at_least(47.5))


def _metered(worker, send, count_writes):
    key, count, before = next(_keys), size(500, 150), count_writes()
    send([(key, number) for number in range(count)])
    bodies = worker.collect("job", count)
    starts = [body.start for body in bodies]
    windows = [later - first for first, later in zip(starts, starts[RATE:], strict=False)]
    return {
        "most": most_in_a_window(starts, 1),
        "used": 100 * len(windows) / sum(windows),
        "late": _disorder(bodies),
        "writes": (count_writes() - before) / count,
    }


def rate_sizes():
    """One try for a rate, by its count.

    `try_lock` in a loop on one node, for a rate that is nearly or wholly used up.
    """

    def cost(rate, keys=1, used=0):
        name = uuid.uuid4().hex

        def step(number):
            if lease := locks.try_lock(Rate(f"{name}:{number % keys}", rate)):
                lease.release()

        for number in range(size(used, used // 20)):
            step(number)
        began = now()
        count = repeat(step, 1)
        return [(now() - began) / count * 1e6]

    with redis_servers(1) as servers:
        locks = Redlock(urls(servers))
        samples = {
            "100,000 a day": cost("100000/d", used=70_000),
            "100,000 keys": cost("5/h", 100_000, 100_000),
            "1,000 a second": cost("1000/s", used=3000),
            "5 a second": cost("5/s"),
            "an empty key": cost("100000/d"),
        }
    yield Row("A try for a rate", "µs", samples, at_most(SAME, "an empty key"))


def pairs():
    """256 tasks of 0.5 s that each take 2 of 128 keys, on 16 slots."""
    dice, count = random.Random(1), size(256, 64)
    with redis_servers(1) as (broker,), ExitStack() as stack:
        worker = Worker(stack, OURS, broker, slots=16)
        worker.until((worker.folder / "ready").exists, "a worker to start")
        _send(worker.pair, ((-n, n + 200, 0.2) for n in range(1, 33)))
        worker.collect("job", 32)
        began = now()
        _send(worker.pair, ((*dice.sample(range(128), 2), 0.5) for _ in range(count)))
        took = max(body.end for body in worker.collect("job", count)) - began
    yield Row("2 of 128 keys", "x the ideal time", {OURS: [took / (count / 32)]}, at_most(1.15))
