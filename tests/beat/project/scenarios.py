"""Tests that need Django set up. `test_django.py` runs them in a process of their own."""

import json
import subprocess
import sys
from contextlib import ExitStack
from datetime import timedelta

import django
import pytest
from django.core.management import call_command

from ...support.waiting import until
from ..stage import every

HOUR = 3600


@pytest.fixture(scope="module")
def project(tmp_path_factory, steady):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("django")
        patch.setenv("DJANGO_SETTINGS_MODULE", f"{__package__}.settings")
        patch.setenv("TEST_DATABASE", str(folder / "db"))
        patch.setenv("TEST_BROKER", steady[0].url)
        patch.setenv("TEST_NAME", folder.name)
        django.setup()
        call_command("migrate", verbosity=0)
        from django_celery_beat import models

        from celery_redlock.django import DatabaseScheduler  # noqa: F401  # before time is frozen

        yield models


@pytest.fixture
def models(project):
    project.PeriodicTask.objects.all().delete()
    project.PeriodicTasks.objects.all().delete()
    return project


@pytest.fixture
def add(models):
    def add(name="e", seconds=None, **fields):
        if seconds:
            fields["interval"] = models.IntervalSchedule.objects.create(
                every=seconds, period="seconds"
            )
        return models.PeriodicTask.objects.create(name=name, **{"task": "job", **fields})

    return add


@pytest.fixture
def start(models, stage):
    from celery_redlock.django import DatabaseScheduler

    def start(count=2, entries=None):
        for _ in range(count):
            beat = stage.beat(entries or {}, kind=DatabaseScheduler)
            beat.max_interval = 1e-9  # it is measured on the real clock
            beat._finalize.cancel()

    return start


def test_rows_of_each_kind_are_sent_once_and_counted(stage, start, add, models):
    row = add(seconds=10, args="[7]")
    add("c", task="c", crontab=models.CrontabSchedule.objects.create(timezone="Asia/Kathmandu"))
    start(3)
    stage.run(100, step=5)

    assert stage.times() == list(range(10, 101, 10))
    assert stage.times("c") == [30, 90]
    assert (stage.sent()[0].periodic_task_name, stage.sent()[0].argsrepr) == ("e", "[7]")
    row.refresh_from_db()
    assert (row.total_run_count, row.last_run_at) == (10, stage.time)


def test_a_solar_row(stage, start, add, models):
    place = {"latitude": 48.2, "longitude": 16.4}
    add(solar=models.SolarSchedule.objects.create(event="sunset", **place))
    start()
    stage.run(48 * HOUR, step=HOUR)
    assert stage.times() == [7 * HOUR, 31 * HOUR]


def test_rows_added_changed_and_deleted_while_beats_run(stage, start, add):
    start()
    stage.run(5)
    row = add(seconds=10)
    stage.run(25, step=5)
    row.refresh_from_db()
    row.interval.every = 20
    row.interval.save()
    stage.run(40, step=5)
    row.delete()
    stage.run(40, step=5)
    assert stage.times() == [15, 25, 45, 65]


@pytest.mark.parametrize(("gone_for", "times"), [(3, [10, 25, 35]), (30, [10, 52, 62])])
def test_a_row_that_is_deleted_and_made_again_starts_afresh(stage, start, add, gone_for, times):
    row = add(seconds=10)
    start()
    stage.run(12, step=2)
    row.delete()
    stage.run(gone_for, step=3)
    add(seconds=10)
    stage.run(20, step=2)
    assert stage.times() == times


def test_so_does_one_with_a_start_time(stage, start, add):
    row = add(seconds=10)
    start()
    stage.run(12, step=2)
    row.delete()
    add(seconds=10, start_time=stage.time + timedelta(seconds=4))
    stage.run(14, step=2)
    assert stage.times() == [10, 16, 26]


def test_so_does_one_that_a_starting_beat_makes_again(stage, start, models):
    start(1, {"e": every(10)})
    stage.run(12, step=2)
    models.PeriodicTask.objects.get(name="e").delete()
    stage.run(30, step=10)
    start(1, {"e": every(10)})
    stage.run(20, step=2)
    assert stage.times() == [10, 52, 62]


def test_the_first_change_that_a_beat_ever_sees_is_not_missed(stage, start, add):
    start()
    add(seconds=10)
    stage.run(20, step=5)
    assert stage.times() == [10, 20]


def test_a_disabled_row_rests_and_does_not_catch_up(stage, start, add):
    row = add(seconds=10)
    start()
    for enabled, seconds in ((False, 15), (True, 40)):
        stage.run(seconds, step=5)
        row.refresh_from_db()
        row.enabled = enabled
        row.save()
    stage.run(25, step=5)
    assert stage.times() == [10, 65, 75]


@pytest.mark.parametrize("kind", ["clocked", "interval"])
def test_a_one_off_row_runs_once_each_time_it_is_enabled(stage, start, add, models, kind):
    clocked = models.ClockedSchedule.objects.create(clocked_time=stage.time + timedelta(seconds=10))
    row = add(one_off=True, **({"clocked": clocked} if kind == "clocked" else {"seconds": 10}))
    start(3)
    stage.run(30, step=5)
    row.refresh_from_db()
    assert (stage.times(), row.enabled) == ([10], False)

    # As the admin's action does it.
    models.PeriodicTask.objects.update(enabled=True)
    models.PeriodicTasks.update_changed()
    stage.run(30, step=5)
    row.refresh_from_db()
    assert (stage.times(), row.enabled) == ([10, 35], False)
    assert len({message.id for message in stage.sent()}) == 2


def test_a_one_off_row_whose_sender_never_reaches_the_database(stage, start, add, models):
    past = models.ClockedSchedule.objects.create(clocked_time=stage.time - timedelta(days=1))
    start(1)
    stage.beats[0]._account = lambda *_: None
    stage.run(1)
    row = add(one_off=True, clocked=past)
    stage.run(2, step=1)
    row.refresh_from_db()
    assert (stage.times(), row.enabled) == ([2], True)

    start(1)
    stage.run(2, step=1)
    row.refresh_from_db()
    assert (stage.times(), row.enabled) == ([2], False)


def test_start_time_and_expiry(stage, start, add):
    after = [stage.time + timedelta(seconds=n) for n in (25, 50)]
    row = add(seconds=10, start_time=after[0], expires=after[1])
    start()
    stage.run(80, step=5)
    row.refresh_from_db()
    assert (stage.times(), row.enabled) == ([25, 35, 45], False)


def test_starting_beats_postpone_no_entry_of_beat_schedule(stage, start):
    for _ in range(10):
        start(1, {"e": every(10)})
        stage.run(3, step=1)
        stage.kill(*stage.beats)
    assert stage.times() == [10, 20, 30]


def test_the_rows_cover_for_nodes_that_forget_while_no_beat_runs(stage, start, add):
    add(seconds=10)
    start()
    stage.run(25, step=5)
    stage.kill(*stage.beats)
    for node in stage.nodes:
        node.client.delete(*node.client.keys(f"{stage.name}:*:beat:*"))
    start()
    stage.run(15, step=5)
    assert stage.times() == [10, 20, 30, 40]


def test_real_beats_configured_by_django_settings(add, steady, tmp_path):
    from django.conf import settings
    from django.utils.timezone import now

    def sent():
        messages = steady[0].client.lrange(settings.CELERY_TASK_DEFAULT_QUEUE, 0, -1)
        return [json.loads(text)["headers"]["id"] for text in messages]

    command = [sys.executable, "-m", "celery", "-A", __package__, "beat", "-l", "info"]
    logs, beats = [tmp_path / name for name in "ab"], []
    with ExitStack() as stack:
        for log in logs:
            beats.append(subprocess.Popen(command, stderr=stack.enter_context(log.open("w"))))
            stack.callback(beats[-1].wait)
            stack.callback(beats[-1].kill)
        until(lambda: all("Starting" in log.read_text() for log in logs), 60)
        began, row = now(), add(seconds=1)
        until(lambda: row.refresh_from_db() or row.total_run_count >= 2)
        assert len(sent()) == len(set(sent()))
        sender = max(logs, key=lambda log: log.read_text().count("Sending due"))
        beats[logs.index(sender)].kill()
        until(lambda: len(set(sent())) >= 5)
        assert now() - began >= timedelta(seconds=5)
