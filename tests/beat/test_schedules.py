"""Each tick is sent once and on time, whatever the schedule and however many beats look."""

from datetime import timedelta
from zoneinfo import ZoneInfo

import ephem
import pytest
from celery import beat
from celery.schedules import BaseSchedule, crontab, schedule, solar

from celery_redlock._quorum.ticks import BATCH, Ticks
from celery_redlock.beat import RedlockSchedulerMixin, Scheduler

from .stage import every

HOUR, DAY = 3600, 86_400
NEW_YORK = ZoneInfo("America/New_York")


@pytest.mark.parametrize("count", [1, 3, 5])
def test_beats_that_start_at_different_moments_share_an_intervals_phase(stage, steady, count):
    stage.nodes = steady[:count]
    for _ in range(3):
        stage.beat({"e": every(10)})
        stage.run(3, step=1)
    stage.run(51, step=1)
    assert stage.times() == [10, 20, 30, 40, 50, 60]
    assert len({message.by for message in stage.sent()}) == 3
    assert len({message.id for message in stage.sent()}) == 6


def test_beats_that_cannot_see_each_other_double_every_tick(stage):
    for name in "ab":
        stage.beat({"e": every(10)}, redlock_prefix=stage.name + name)
    stage.run(20, step=1)
    assert stage.times() == [10, 10, 20, 20]


def test_late_looks_do_not_shift_an_interval(stage):
    stage.beat({"e": every(10)})
    stage.run(63, step=3)
    assert stage.times() == [12, 21, 30, 42, 51, 60]


@pytest.mark.parametrize(
    "make", [crontab, lambda: schedule(60, relative=True)], ids=["crontab", "relative"]
)
def test_every_minute(stage, make):
    for _ in range(3):
        stage.beat({"e": every(make())})
        stage.run(20, step=10)
    stage.run(120, step=10)
    assert stage.times() == [30, 90, 150]


def test_solar(stage):
    for _ in range(2):
        stage.beat({"e": every(solar("solar_noon", 48.2, 16.4))})
    vienna = ephem.Observer()
    vienna.lat, vienna.lon, vienna.date = "48.2", "16.4", stage.start.replace(tzinfo=None)
    for day in range(20):
        vienna.date = noon = vienna.next_transit(ephem.Sun())
        vienna.date += ephem.hour
        stage.run((noon.datetime() - stage.time.replace(tzinfo=None)).total_seconds() - 2)
        assert len(stage.sent()) == day
        stage.run(5, step=1)
        assert len(stage.sent()) == day + 1


@pytest.mark.parametrize(
    ("make", "expected"),
    [(lambda: 30, [27, 57, 87, 117]), (crontab, [27, 87])],
    ids=["interval", "crontab"],
)
def test_clocks_a_few_seconds_apart(stage, make, expected):
    stage.beat({"e": every(make())})
    ahead = stage.beat({"e": every(make())}, skew=3)
    stage.beat({"e": every(make())}, skew=-4)
    stage.run(118, step=1)
    assert stage.times() == expected
    stage.kill(ahead)
    stage.run(40, step=1)
    assert stage.times() == [*expected, 150]


def test_a_clock_far_ahead_is_reported(stage, caplog):
    stage.kill(stage.beat({"e": every(10)}, skew=DAY))
    stage.beat({"e": every(10)})
    assert "The last run of e is in the future" in caplog.text


@pytest.mark.parametrize(
    ("start", "when", "expected"),
    [
        ("2030-03-09", {"hour": 9}, ["09 09:00 EST", "10 09:00 EDT", "11 09:00 EDT"]),
        ("2030-03-09", {"hour": 2}, ["09 02:00 EST", "10 03:00 EDT", "11 02:00 EDT"]),
        ("2030-11-02", {"hour": 9}, ["02 09:00 EDT", "03 09:00 EST", "04 09:00 EST"]),
        ("2030-11-02", {"hour": 1}, ["02 01:00 EDT", "03 01:00 EDT", "04 01:00 EST"]),
    ],
    ids=["spring", "missing-hour", "autumn", "repeated-hour"],
)
def test_a_daily_crontab_runs_once_a_day_across_daylight_saving(stage, start, when, expected):
    stage.begin(f"{start}T00:00:00+00:00")
    for _ in range(2):
        stage.beat({"e": every(crontab(minute=0, **when))}, timezone="America/New_York")
    stage.run(3 * DAY, step=HOUR / 2)
    assert dials(stage) == expected


@pytest.mark.parametrize("start", ["2030-03-10", "2030-11-03"])
def test_an_interval_is_real_time_across_daylight_saving(stage, start):
    stage.begin(f"{start}T03:00:00+00:00")
    for _ in range(2):
        stage.beat({"e": every(HOUR)}, timezone="America/New_York")
    stage.run(6 * HOUR, step=HOUR / 4)
    assert stage.times() == [n * HOUR for n in range(1, 7)]


def test_a_beat_that_starts_in_the_repeated_hour_sends_no_burst(stage):
    stage.begin("2030-11-03T06:20:00+00:00")
    for _ in range(2):
        stage.beat({"e": every(crontab(minute="*/15"))}, timezone="America/New_York")
    stage.run(HOUR, step=60)
    assert dials(stage) == ["03 01:30 EST", "03 01:45 EST", "03 02:00 EST", "03 02:15 EST"]


def test_a_crontab_in_a_zone_with_an_odd_offset(stage):
    for _ in range(2):
        stage.beat({"e": every(crontab(minute=46, hour=17))}, timezone="Asia/Kathmandu")
    stage.run(150, step=10)
    assert stage.times() == [90]


@pytest.mark.parametrize(
    "make",
    [lambda: 60, crontab, lambda: schedule(60, relative=True)],
    ids=["interval", "crontab", "relative"],
)
def test_after_days_without_a_beat_an_entry_is_sent_once(stage, make):
    stage.begin("2030-06-03T12:00:00+00:00")
    stage.kill(stage.beat({"e": every(make())}))
    stage.run(3 * DAY + 20)
    for _ in range(2):
        stage.beat({"e": every(make())})
    stage.run(60, step=10)
    assert stage.times() == [3 * DAY + 20, 3 * DAY + 60]


def test_the_cron_starting_deadline_is_respected(stage):
    entries = {"e": every(crontab(minute=0))}
    stage.kill(stage.beat(entries))
    stage.run(631)
    stage.beat(entries, beat_cron_starting_deadline=60)
    stage.run(HOUR, step=600)
    assert stage.times() == [HOUR + 31]


class OnTheDot(BaseSchedule):
    """Has no `remaining_estimate`."""

    def is_due(self, last_run_at):
        now = self.now()
        return now.second % 20 == 0 and now - last_run_at > timedelta(seconds=1), 1


def test_a_custom_schedule(stage):
    for _ in range(3):
        stage.beat({"e": every(OnTheDot())})
    stage.run(55, step=1)
    assert stage.times() == [10, 30, 50]


class Broken(BaseSchedule):
    def is_due(self, last_run_at):
        raise ValueError


def test_a_broken_schedule_spares_the_others(stage, caplog):
    stage.beat({"bad": every(Broken()), "none": every(None), "e": every(10)})
    stage.run(20, step=5)
    assert stage.times() == [10, 20]
    assert "cannot tell when bad is due" in caplog.text
    assert "cannot read the schedule of none" in caplog.text


def test_a_new_beat_neither_repeats_the_last_tick_nor_postpones_the_next(stage):
    for _ in range(10):
        beat = stage.beat({"e": every(10)})
        stage.run(3, step=1)
        stage.kill(beat)
    assert stage.times() == [10, 20, 30]


def test_a_new_beat_that_ignored_the_nodes_would_postpone_it(stage, monkeypatch):
    monkeypatch.setattr(Ticks, "record", lambda *_: None)
    for _ in range(10):
        beat = stage.beat({"e": every(10)})
        stage.run(3, step=1)
        stage.kill(beat)
    assert stage.times() == []


def test_a_rolling_deploy_adds_changes_and_removes_entries(stage):
    def entries(**tasks):
        return {name: {**entry, "task": name} for name, entry in tasks.items()}

    old = entries(
        same=every(10), args=every(10), slower=every(10), faster=every(20), gone=every(10)
    )
    new = entries(
        same=every(10),
        args=every(10, args=[1], options={"priority": 0}),
        slower=every(20),
        faster=every(10),
        added=every(10),
    )
    first, second = stage.beat(old), stage.beat(old)
    stage.run(25, step=1)
    stage.kill(first)
    stage.beat(new)
    stage.run(20, step=1)
    stage.kill(second)
    stage.beat(new)
    stage.run(35, step=1)

    assert stage.times("same") == stage.times("args") == [10, 20, 30, 40, 50, 60, 70, 80]
    assert stage.times("slower") == [10, 20, 30, 40, 60, 80]
    assert stage.times("faster") == [20, 30, 40, 50, 60, 70, 80]
    assert stage.times("gone") == [10, 20, 30, 40]
    assert stage.times("added") == [35, 45, 55, 65, 75]


def test_an_entry_added_while_beat_runs(stage):
    running = stage.beat({"other": every(1, task="other")})
    running.add(name="e", **every(10))
    stage.run(20, step=1)
    assert stage.times() == [10, 20]


def test_an_entry_changed_in_place_while_beat_runs(stage):
    running = stage.beat({"e": every(10)})
    stage.run(10)
    running.merge_inplace({"e": every(20)})
    stage.run(40, step=5)
    assert stage.times() == [10, 30, 50]


def test_a_schedule_that_is_read_anew_each_time_starves_no_entry(stage):
    class Rereading(Scheduler):
        def setup_schedule(self):
            self.merge_inplace(self.app.conf.beat_schedule)
            type(self).schedule = property(lambda self: dict(self.data))

    beat = stage.beat({f"e{n}": every(10) for n in range(BATCH + 1)}, kind=Rereading)
    beat._ticks.reserves_for = 60  # however slow the machine
    stage.run(10)
    assert len(stage.sent()) == BATCH + 1


def test_an_entrys_options_are_kept_and_left_unchanged(stage):
    options = {"headers": {"custom": 1}, "task_id": "mine", "shadow": "alias"}
    stage.beat({"e": every(10, args=[beat.BeatLazyFunc(lambda: 7)], options=options)})
    stage.run(20, step=10)
    first, second = stage.sent()
    assert (first.id, first.custom, first.shadow, first.argsrepr) == ("mine", 1, "alias", "[7]")
    assert first.redlock != second.redlock
    assert options["headers"] == {"custom": 1}


def test_celerys_own_clean_up_entry_is_kept(stage):
    stage.beat({}, result_expires=60)
    stage.run(DAY)
    assert len(stage.sent("celery.backend_cleanup")) == 1


def test_the_mixin_on_the_stock_scheduler_overrules_a_stale_file(stage, tmp_path):
    def with_file(name):
        class Filed(RedlockSchedulerMixin, beat.PersistentScheduler):
            def __init__(self, app):
                super().__init__(app, schedule_filename=str(tmp_path / name))

        return stage.beat({"e": every(10)}, kind=Filed)

    stage.kill(with_file("a"))
    other = with_file("b")
    stage.run(25, step=1)
    assert other.schedule["e"].total_run_count == 2
    with_file("a")
    stage.run(15, step=1)
    assert stage.times() == [10, 20, 30, 40]


def dials(stage):
    return [f"{m.time.astimezone(NEW_YORK):%d %H:%M %Z}" for m in stage.sent()]
