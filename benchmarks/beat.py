"""Beat, beside RedBeat: the gap after the sending beat's death, and many entries due together."""

import argparse
import gc
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from itertools import pairwise

from celery import Celery, signals
from celery.beat import Service

from . import report
from .harness import (
    OURS,
    SAME,
    Row,
    alternate,
    at_most,
    by_quantity,
    check,
    effort,
    faster,
    helper,
    now,
    python,
    redis_servers,
    settle,
    size,
    until,
)

REDBEAT = "RedBeat"
FLOOR = "publishing alone"
_SCHEDULERS = {OURS: "celery_redlock.beat:Scheduler", REDBEAT: "redbeat:RedBeatScheduler"}
_INTERVAL = 1
_TUNED = {OURS: {}, REDBEAT: {"beat_max_loop_interval": 1, "redbeat_lock_timeout": 5}}


def run():
    """Beat.

    Failover: two `celery beat` processes send an entry every second, and the one that sent last
    is killed. RedBeat is tuned to a 1 s loop and a 5 s lock; at its defaults the lock lasts
    1,500 s. Bursts: one scheduler's `tick` is called until every entry's message is in the broker
    and its run is recorded. The tasks are plain, there is no result backend, and one Redis is
    both broker and store. "Publishing alone" is Celery's `apply_async` in a loop.
    """
    with redis_servers(1) as (server,):
        yield from _failover(server)
        yield from _bursts(server)


def _failover(server):
    results = alternate({kind: partial(_kill_sender, kind, server) for kind in _SCHEDULERS}, 3)
    rows = by_quantity(results)
    yield Row("Ticks missed when the sending beat dies", "ticks", rows["missed"], at_most(0))
    yield Row("Longest gap between 1 s ticks when the sending beat dies", "s", rows["gap"])


def _bursts(server):
    many, per_entry = 1000, {}
    with ExitStack() as stack:
        helpers = {kind: stack.enter_context(helper()) for kind in (*_SCHEDULERS, FLOOR)}

        def burst(kind, count):
            start, lead = None, 0.3 + count * (0.002 if kind == REDBEAT else 0.0003)
            while start is None:  # the set-up took longer than the lead
                server.client.delete("celery")
                start, lead = helpers[kind](send_burst, kind, server.url, count, lead), lead * 2
            settle([server])
            elapsed = now() - start
            check(server.client.llen("celery") == count, f"{kind} sent a wrong number")
            return elapsed * 1000

        for kind in helpers:
            burst(kind, 50)
        samples = alternate({kind: partial(burst, kind, many) for kind in helpers}, 7)
        yield Row(f"{many:,} entries due together", "ms", samples, faster(2, REDBEAT))
        counts = (size(10, 3) * many, many, many // 10)
        for count, times in alternate({n: partial(burst, OURS, n) for n in counts}).items():
            per_entry[f"{count:,} entries"] = [each * 1000 / count for each in times]
    growth = at_most(SAME, f"{many:,} entries")
    yield Row("Entries due together: growth", "µs an entry", per_entry, growth)


def _job():
    pass


def _app(kind, url, name, entries, **conf):
    app = Celery(name, broker=url)
    app.conf.update(beat_schedule=entries, result_expires=None, **conf)
    if kind == REDBEAT:
        app.conf.update(redbeat_redis_url=url, redbeat_key_prefix=name)
    app.conf.beat_scheduler = _SCHEDULERS.get(kind, "celery.beat:Scheduler")
    app.task(_job, name="job", shared=False)
    return app


def _kill_sender(kind, server):
    name = uuid.uuid4().hex
    arguments = ("-c", f"from {__name__} import serve; serve()", kind, server.url, name)

    def sent():
        messages = map(json.loads, reversed(server.client.lrange(name, 0, -1)))
        return [(m["headers"]["sent_at"], m["headers"]["pid"]) for m in messages]

    with ExitStack() as stack:
        for _ in range(2):
            beat = stack.enter_context(python(*arguments, stdout=subprocess.PIPE))
            check(beat.stdout.readline(), f"{kind} did not start")
        before = len(sent()) + 2
        until(lambda: len(sent()) >= before, "ticks")
        time.sleep(_INTERVAL / 2)
        os.kill(sent()[-1][1], signal.SIGKILL)
        until(lambda: len(sent()) >= before + 4, "the other beat", pause=0.05)
    times = [at for at, _ in sent()[before - 1 :]]
    return {
        "missed": round((times[-1] - times[0]) / _INTERVAL) + 1 - len(times),
        "gap": max(later - earlier for earlier, later in pairwise(times)),
    }


def serve():
    """Be a beat whose messages say when and by whom they were sent."""
    kind, url, name = sys.argv[1:]
    entries = {"entry": {"task": "job", "schedule": _INTERVAL}}
    app = _app(kind, url, name, entries, task_default_queue=name, **_TUNED[kind])
    signals.before_task_publish.connect(
        lambda headers, **_: headers.update(sent_at=now(), pid=os.getpid()), weak=False
    )
    signals.beat_init.connect(lambda **_: print("started", flush=True), weak=False)
    app.Beat(loglevel="error", quiet=True, redirect_stdouts=False).run()


def send_burst(kind, url, count, lead):
    """Have hourly entries fall due in `lead` seconds, and send them. Say when the work began."""
    due = time.time() + lead
    last = datetime.fromtimestamp(due - 3600, UTC)
    entry = {"task": "job", "schedule": 3600, "last_run_at": last}
    app = _app(kind, url, uuid.uuid4().hex, {f"entry-{n}": entry for n in range(count)})
    service = Service(app, scheduler_cls=app.conf.beat_scheduler)
    scheduler, job = service.scheduler, app.tasks["job"]
    broker = scheduler.producer.channel.client
    if kind != FLOOR:
        signals.beat_init.send(sender=service)
        while not scheduler.tick():
            pass
    gc.collect()
    if time.time() > due:
        return None
    time.sleep(max(due - time.time(), 0))

    began = now()
    if kind == FLOOR:
        for _ in range(count):
            job.apply_async(producer=scheduler.producer)
    while broker.llen("celery") < count:
        pause = scheduler.tick()
        if broker.llen("celery") < count:
            time.sleep(max(pause, 0))
    return began


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.beat", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one round; the figures are rough")
    parser.add_argument("--rounds", type=int, metavar="N")
    vars(effort).update(vars(parser.parse_args()))
    print(*report.machine(), sep="\n")
    for row in run():
        print(report.text(row), flush=True)


if __name__ == "__main__":
    import_module(__spec__.name).main()  # helpers look functions up by the module's own name
