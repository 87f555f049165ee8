"""What a deep backlog costs everyone else."""

import itertools
import time
from contextlib import ExitStack, contextmanager
from statistics import median
from types import SimpleNamespace

from celery_redlock import Redlock
from celery_redlock.inspect import Inspector
from tests.support.processes import rabbitmq

from .app import key_of
from .harness import OURS, SAME, Row, at_most, now, redis_servers, size, until
from .workers import Worker, check_exclusive, workers

_NONE = "no backlog"
_QUORUM = {"task_default_queue_type": "quorum"}
_keys = itertools.count()


def on_redis():
    """Waiters for one key that is held from outside, on a Redis that is broker and node.

    One worker with four slots runs while they are sent. The delay is that of a locked task on
    another key. CPU and memory are those of the worker's main process, CPU over 12 s at rest. The
    drain is timed over the first 1,000.
    """
    for count, pad in size([(5000, 20_000), (100_000, 0)], [(300, 20_000)]):
        with redis_servers(1) as (broker,), workers(ours=(OURS, broker)) as started:
            yield from _deep("Redis", started["ours"], count, pad)


def on_rabbitmq():
    """The same on RabbitMQ, with a Redis as the node."""
    with rabbitmq() as url:
        for name, conf in (("classic", {}), ("quorum", _QUORUM)):
            with redis_servers(1) as nodes:
                terms = OURS, SimpleNamespace(url=url), nodes, conf
                with workers(ours=terms) as started:
                    yield from _deep(f"RabbitMQ, {name}", started["ours"], size(100_000, 300), 0)


def _deep(where, worker, count, pad):
    key, title = next(_keys), f"{where}, {count:,} waiters" + f" of {pad // 1000} KB" * bool(pad)
    idle, memory = _delays(worker), worker.process.memory_info().rss
    with _holding(worker, [key]):
        began = now()
        for _ in range(count):
            worker.job.delay(key, 0, "x" * pad)
        behind = _delays(worker, 1)
        await_rest(worker, count)
        stored = (now() - began) / count * 1e6
        cpu, resting = _cpu(worker), _delays(worker)
        grown = (worker.process.memory_info().rss - memory) / 2**20
    drained = min(count, 1000)
    worker.await_records("job", drained)
    bodies = worker.peek("job", drained)
    check_exclusive(bodies)
    gaps = [(second.start - first.end) * 1e3 for first, second in itertools.pairwise(bodies)]
    delays = {"at rest": resting, _NONE: idle, "sent right behind them": behind}
    yield Row(f"{title}: another key's delay", "ms", delays, at_most(SAME, _NONE))
    yield Row(f"{title}: CPU", "% of a core", {OURS: [cpu]}, at_most(2))
    yield Row(f"{title}: growth", "MiB", {OURS: [grown]}, at_most(10))
    yield Row(f"{title}: sending and storing", "µs a task", {OURS: [stored]})
    yield Row(f"{title}: hand-off", "ms", {OURS: [median(gaps)]}, at_most(3))


def workers_and_keys():
    """Workers that die or join, and many keys that only wait, on Redis.

    The killed worker has a backlog of tasks of 10 ms, and goes with its watchdog, so its lease
    runs out. The second worker joins six free keys whose tasks outlast the test. Commands are
    counted over 20 s, beside the same keys held with nobody waiting.
    """
    with redis_servers(1) as (broker,), workers(ours=(OURS, broker)) as started:
        yield _many_keys(started["ours"], broker)
    with redis_servers(1) as (broker,), workers(ours=(OURS, broker)) as started:
        yield from _killed(started["ours"], broker)
    with redis_servers(1) as (broker,), workers(ours=(OURS, broker)) as started:
        yield _joined(started["ours"], broker)


def _many_keys(worker, broker):
    def commands():
        before, span = broker.client.info("stats")["total_commands_processed"], size(20, 5)
        time.sleep(span)
        return (broker.client.info("stats")["total_commands_processed"] - before) / span

    samples, resting = {}, 0
    with ExitStack() as stack:
        for count in size((20, 1980), (20, 180)):
            keys = list(itertools.islice(_keys, count))
            stack.enter_context(_holding(worker, keys, ttl=3600))
            before = commands() if not resting else samples[_NONE][0]
            samples[_NONE] = [before]
            for key in keys:
                worker.job.delay(key)
            await_rest(worker, resting := resting + count)
            samples = {f"{resting:,} keys": [commands()], **samples}
    return Row("Keys that only wait", "commands/s", samples, at_most(2, "20 keys"))


def _killed(worker, broker):
    key, count = next(_keys), size(2000, 200)
    with _holding(worker, [key]):
        for _ in range(count):
            worker.job.delay(key, 0.01)
        await_rest(worker, count)
    worker.await_records("job", 10)
    with ExitStack() as stack:
        for process in (*worker.watchdogs(), *worker.process.children(), worker.process):
            process.kill()
        killed, ran = now(), worker.count("job")
        Worker(stack, OURS, broker, folder=worker.folder).await_records("job", ran + 1)
        yield Row(
            "A killed worker: the rest go on after", "s", {OURS: [now() - killed]}, at_most(30)
        )
    yield Row(
        "A killed worker: stranded", "calls", {OURS: [broker.client.hlen("unacked")]}, at_most(8)
    )


def _joined(worker, broker):
    keys, inspector = list(itertools.islice(_keys, 8)), Inspector(worker.job.app)
    with _holding(worker, keys):
        for key in keys * 3:
            worker.job.delay(key, 600)
        await_rest(worker, 24)
    await_rest(worker, 20)
    with ExitStack() as stack:
        (worker.folder / "ready").unlink()
        Worker(stack, OURS, broker, folder=worker.folder)
        worker.until((worker.folder / "ready").exists, "a worker to start")
        ready = now()
        until(lambda: sum(key.held for key in inspector.keys("*")) == 8, "all slots to be busy")
        return Row("A worker joins: all slots busy after", "s", {OURS: [now() - ready]}, at_most(2))


@contextmanager
def _holding(worker, keys, **settings):
    nodes = worker.job.app.conf.redlock_nodes
    locks = Redlock(nodes, restart_guard=False, **settings)
    with ExitStack() as stack:
        for key in keys:
            stack.enter_context(locks.try_lock(key_of(worker.job, key)))
        yield


def await_rest(worker, count):
    inspector = Inspector(worker.job.app)
    until(lambda: inspector.backlog() == count, f"{count} waiters", 60 + count / 200, 0.1)


def _delays(worker, count=41):
    delays = []
    for key in itertools.islice(_keys, count):
        sent = now()
        worker.job.delay(key)
        delays.append((worker.collect("job", 1)[0].start - sent) * 1e3)
    return delays


def _cpu(worker):
    before, span = sum(worker.process.cpu_times()[:2]), size(12, 2)
    time.sleep(span)
    return (sum(worker.process.cpu_times()[:2]) - before) / span * 100
