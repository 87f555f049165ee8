"""Empty tasks on distinct keys, through real workers."""

import itertools
import time
from functools import partial

from .app import ONCE, PLAIN, SINGLETON
from .contenders import await_releases
from .harness import (
    OURS,
    Row,
    alternate,
    at_least,
    at_most,
    by_quantity,
    calls,
    check,
    now,
    redis_servers,
    size,
)
from .workers import workers

_keys = itertools.count()


def rate():
    """Empty tasks through a real worker.

    Each contender has a prefork worker with four slots and no result backend. The worker is paused
    while a batch is sent, then timed until the last release. One node is the broker's Redis.
    celery-once and celery-singleton lock in `delay()`, so only the second row has all their work.
    The other peers' locks are taken inside a plain task.
    """
    with redis_servers(6) as (broker, *five):
        kinds = [OURS, PLAIN, ONCE, SINGLETON, "redis-py Lock"]
        terms = {kind: (kind, broker) for kind in kinds}
        for kind in size((OURS, "redlock-py", "pottery"), (OURS,)):
            terms[f"{kind}, 5 nodes"] = kind, broker, five
        with workers(**terms) as started:
            runs = {name: partial(_batch, each, name != PLAIN) for name, each in started.items()}
            rows = by_quantity(alternate(runs, 9))
    yield Row("Empty tasks, worker alone", "tasks/s", rows["run"], at_least(0.9, PLAIN))
    yield Row("Empty tasks, sent and run", "tasks/s", rows["both"], at_least(0.9, PLAIN))
    yield Row("Empty tasks: CPU of the worker's main process", "µs a task", rows["main"])


def _batch(worker, locks):
    keys, before = list(itertools.islice(_keys, size(1000, 150))), calls(worker.servers, "del")
    worker.process.suspend()
    start, used = now(), sum(worker.process.cpu_times()[:2])
    for key in keys:
        worker.job.delay(key)
    sent = now()
    worker.process.resume()
    worker.await_records("job", len(keys))
    await_releases(worker.servers, before, len(keys) * locks)
    end = now()
    used = sum(worker.process.cpu_times()[:2]) - used
    _check_ran(worker, keys)
    count = len(keys)
    return {"run": count / (end - sent), "both": count / (end - start), "main": used / count * 1e6}


def _check_ran(worker, keys):
    ran = sorted(body.key for body in worker.collect("job", len(keys)))
    check(ran == keys, "some task did not run exactly once")


def memory():
    """Memory over many tasks on distinct keys.

    The worker's figure is the resident memory of all its processes, the watchdog included. The
    lock node is not the broker, and its figure leaves out client buffers. Both are first read
    after a twentieth of the tasks. Tasks that are acknowledged early leave no marks to wait out.
    """
    total = size(200_000, 1_000)
    with redis_servers(2) as (broker, node), workers(ours=(OURS, broker, [node])) as started:
        worker, readings = started["ours"], []
        _reading(worker, node)  # Redis sets memory aside for each command at its first use
        for _ in range(20):
            keys, before = list(itertools.islice(_keys, total // 20)), calls([node], "del")
            for key in keys:
                worker.job.delay(key)
            _check_ran(worker, keys)
            await_releases([node], before, len(keys))
            readings.append(_reading(worker, node))
        time.sleep(0.5)  # Redis shrinks its tables in the background
        rows = by_quantity({"at the end": [_reading(worker, node)], "at the start": readings[:1]})
    rows["worker"]["half way"] = [readings[9]["worker"]]
    title = f"{total:,} tasks"
    yield Row(f"{title}: worker memory", "MiB", rows["worker"], at_most(1.05, "at the start"))
    yield Row(f"{title}: Redis memory", "KiB", rows["redis"], at_most(1.05, "at the start"))
    yield Row(f"{title}: Redis keys and fields", "count", rows["keys"], at_most(1, "at the start"))


def _reading(worker, node):
    family, redis = [worker.process, *worker.process.children(recursive=True)], node.client
    info = redis.info("memory")
    return {
        "worker": sum(process.memory_info().rss for process in family) / 2**20,
        "redis": (info["used_memory"] - info["mem_clients_normal"]) / 2**10,
        "keys": redis.dbsize() + sum(map(redis.hlen, redis.scan_iter(_type="hash"))),
    }
