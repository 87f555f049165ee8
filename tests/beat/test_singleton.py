"""`SingletonTask` as a periodic job, under Celery's scheduler and under ours."""

import pytest

from ..support.waiting import until

SCHEDULERS = pytest.mark.parametrize(
    "scheduler",
    ["celery.beat:PersistentScheduler", "celery_redlock.beat:Scheduler"],
    ids=["stock", "redlock"],
)
NO_SUPERSEDING = """
from celery_redlock._celery.run import policies
policies.singleton = lambda _: None
"""


def declare(site, sabotage="", conf=(), **kwargs):
    entries = {"e": {"task": "job", "schedule": 0.15, "kwargs": kwargs}}
    site.declare({"beat_schedule": entries, **dict(conf)}, sabotage, job={"base": "singleton"})


def queued(site):
    return site.redis.client.llen(site.app.conf.task_default_queue)


def ticks(beat):
    return beat.logs().count("Sending due task")


@SCHEDULERS
def test_a_run_that_outlasts_its_interval_is_not_overlapped(site, start_beat, scheduler):
    declare(site, gate="go")
    beats = [start_beat(scheduler) for _ in range(2)]
    worker = site.start(concurrency=2)
    site.witness.wait("start")
    before = sum(map(ticks, beats))
    until(lambda: sum(map(ticks, beats)) >= before + 6)
    assert (len(site.witness.events("start")), queued(site)) == (1, 0)

    site.witness.open("go")
    site.witness.wait("end", 3)
    assert site.witness.peak() == 1
    assert not any("ERROR" in process.logs() for process in (worker, *beats))


def weekend(site, start_beat, scheduler, sabotage=""):
    """Let ticks pile up, as they do once claims lapse, and then start a worker."""
    declare(site, sabotage, {"redlock_unique_ttl": 0.1})
    beat = start_beat(scheduler)
    until(lambda: queued(site) >= 12)
    beat.kill()
    beat.exit_code()
    backlog = queued(site)
    worker = site.start(concurrency=1)
    until(lambda: worker.logs().count("was dropped") + len(site.witness.events("end")) == backlog)
    return backlog, worker.logs()


@SCHEDULERS
def test_a_backlog_of_ticks_gives_one_run(site, start_beat, scheduler):
    backlog, logs = weekend(site, start_beat, scheduler)
    assert len(site.witness.events("start")) == 1
    drops = [line for line in logs.splitlines() if "was dropped: superseded" in line]
    assert len(drops) == backlog - 1
    assert all("INFO" in line for line in drops)
    assert "ERROR" not in logs


def test_without_superseding_the_whole_backlog_runs(site, start_beat):
    backlog, _ = weekend(site, start_beat, "celery_redlock.beat:Scheduler", NO_SUPERSEDING)
    assert len(site.witness.events("start")) == backlog
