"""Real beats and workers, with the beats killed and frozen."""

import os
import signal

import pytest

from ..support.waiting import until

STEP = 0.5
OURS = "celery_redlock.beat:Scheduler"

#: Runs in every process. Notes each publish, and lets one beat signal itself around one.
SPY = """
import signal
from celery import signals

def spy(moment):
    def handler(headers, **_):
        app.witness.note(moment, id=headers["id"], task=headers["task"])
        trap = folder / f"{moment} {headers['task']}"
        if trap.exists():
            number = int(trap.read_text())
            trap.unlink()
            app.witness.note("trapped", id=headers["id"])
            os.kill(os.getpid(), number)
    return handler

signals.before_task_publish.connect(spy("sending"), weak=False)
signals.after_task_publish.connect(spy("sent"), weak=False)
signals.beat_init.connect(lambda **_: app.witness.note("beat"), weak=False)
"""

NEW_NONCES = """
import uuid
from celery_redlock._celery.beat import scheduling
scheduling._with_id = lambda entry, id, _, real=scheduling._with_id: real(entry, id, uuid.uuid4())
"""

UNREGISTERED = """
signals.beat_init.connect(lambda **_: app.tasks.pop("job"), weak=False)
"""


def declare(site, *tasks, sabotage=""):
    entries = {task: {"task": task, "schedule": STEP} for task in tasks}
    site.declare({"beat_schedule": entries}, SPY + sabotage, job={})


def trap(site, moment, task, number):
    """Have the next beat to reach this moment of a publish get a signal. Return the event."""
    count = len(site.witness.events("trapped"))
    (site.folder / "trap").write_text(str(int(number)))
    (site.folder / "trap").rename(site.folder / f"{moment} {task}")
    return site.witness.wait("trapped", count + 1)


class Rhythm:
    """Tells from the times of publishes alone whether a tick has gone missing or come twice."""

    def __init__(self, site, task, beats):
        self._witness, self._task = site.witness, task
        self._witness.wait("beat", beats)
        self._witness.wait("sent", len(self.ids()) + 2, task=task)
        self._first = len(self.ids())
        until(lambda: len(self._lateness()) >= 4)
        self._usual = min(self._lateness())

    def ids(self):
        return [event.id for event in self._witness.events("sent", task=self._task)]

    def check(self):
        """Wait for ticks to be on time again. After a lost one, they would stay a step late."""
        count = len(self._lateness()) + 2
        until(lambda: any(late < self._usual + STEP / 2 for late in self._lateness()[count:]), 15)
        assert min(self._lateness()) > self._usual - STEP / 2

    def _lateness(self):
        times = {}
        for event in self._witness.events("sent", task=self._task):
            times.setdefault(event.id, event.at)
        return [at - n * STEP for n, at in enumerate(times.values())][self._first :]


@pytest.mark.wide
def test_killing_and_freezing_beats_loses_no_tick(site, servers, start_beat):
    nodes = ",".join(node.url for node in servers(3))
    entries = {"e": {"task": "plain", "schedule": STEP}}
    site.declare({"beat_schedule": entries, "redlock_nodes": nodes}, SPY)
    for _ in range(3):
        start_beat()
    rhythm = Rhythm(site, "plain", beats=3)

    trap(site, "sending", "plain", signal.SIGKILL)
    rhythm.check()
    assert len(rhythm.ids()) == len(set(rhythm.ids()))

    frozen = trap(site, "sent", "plain", signal.SIGSTOP)
    rhythm.check()
    os.kill(frozen.pid, signal.SIGCONT)
    rhythm.check()
    ids = rhythm.ids()
    assert [id_ for id_ in set(ids) if ids.count(id_) > 1] == [frozen.id]


@pytest.mark.parametrize(
    ("sabotage", "runs"),
    [("", 1), (UNREGISTERED, 1), (NEW_NONCES, 2)],
    ids=["locked", "by-name", "guard-removed"],
)
def test_a_beat_that_dies_just_after_its_publish(site, start_beat, sabotage, runs):
    declare(site, "job", sabotage=sabotage)
    start_beat(), start_beat()
    site.start("solo")
    site.witness.wait("beat", 2)
    site.witness.wait("sent", len(site.witness.events("sent")) + 2)

    tick = trap(site, "sent", "job", signal.SIGKILL)
    copy = site.witness.wait("sent", 2, id=tick.id)
    later = until(lambda: [e for e in site.witness.events("sent") if e.at > copy.at])[0]
    site.witness.wait("end", id=later.id)

    assert copy.pid != tick.pid
    assert len(site.witness.events("start", id=tick.id)) == runs


def test_beats_embedded_in_workers(site):
    declare(site, "job", "plain")
    site.start(concurrency=1, workers=2, args=["-B", "--scheduler", OURS])
    Rhythm(site, "plain", beats=2).check()

    ran = [event.id for event in site.witness.events("start")]
    assert len(ran) == len(set(ran))
    site.witness.wait("end", 6, task="job")
    assert not any("ERROR" in worker.logs() for worker in site.workers)


def test_beat_outlives_the_redis_that_is_both_its_broker_and_its_node(site, start_beat):
    declare(site, "plain")
    beat = start_beat()
    site.witness.wait("sent", 2)
    said = beat.logs().count("Beat sends nothing")
    site.redis.kill()
    until(lambda: beat.logs().count("Beat sends nothing") > said)
    sent = len(site.witness.events("sent"))
    site.redis.start()

    site.witness.wait("sent", sent + 2)
    assert beat.logs().count("Beat sends nothing") == said + 1
    beat.kill("SIGTERM")
    assert beat.exit_code() == 0
