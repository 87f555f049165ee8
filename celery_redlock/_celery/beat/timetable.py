"""When an entry's ticks fall due, in µs since 1970.

Celery's schedules say "due now" or "in so many seconds". Beats need the exact moment, so that
all of them give a tick the same name whenever they look.
"""

import time
from datetime import UTC, datetime, timedelta, timezone
from typing import Any

from celery import Celery, schedules
from celery.utils.time import maybe_make_aware

SECOND = 1_000_000
_MINUTE = 60 * SECOND
_MICROSECOND = timedelta(microseconds=1)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def micros(moment: datetime) -> int:
    """Convert exactly. A naive time is in UTC, as Celery takes it."""
    return int((maybe_make_aware(moment) - _EPOCH) // _MICROSECOND)


def clone(original: Any, **changes: Any) -> Any:
    """Copy an entry or a schedule. `copy.copy` would lose what their `__reduce__` leaves out."""
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **changes)
    return copy


class Timetable:
    """The due times of one entry."""

    def __init__(self, entry: Any) -> None:
        self._schedule = schedule = entry.schedule
        #: Stands for the last run if the beats know of none.
        self.origin = min(micros(entry.last_run_at), self.now())
        #: The last run counts as no earlier than this.
        self.floor = 0
        #: A run before this was an earlier entry's, of the same name. No tick is due before it.
        self.born = 0
        #: False for a schedule with its own `is_due`, which may say yes at any time.
        self.exact = type(schedule).is_due.__module__.startswith(("celery.", "django_celery_beat."))
        #: The interval, if it is one.
        self.step = 0
        clock = maybe_make_aware(schedule.now())
        self._zone = (schedule.to_local(clock) if self.exact else clock).tzinfo
        if self.exact and isinstance(schedule, schedules.schedule):
            self.step = max(schedule.run_every // _MICROSECOND, 1000)

    def last(self, recorded: int) -> int:
        """Return what counts as the last run, given the one that the nodes have recorded."""
        return max(recorded if recorded >= self.born else self.origin, self.floor)

    def now(self) -> int:
        """Read the schedule's clock: the system's, unless the user has given it another."""
        schedule = self._schedule
        usual = type(schedule).now is schedules.BaseSchedule.now and not schedule.nowfun
        if usual and getattr(schedule.app.now, "__func__", None) is Celery.now:
            return round(time.time() * SECOND)  # spares a costly trip through the time zone
        return micros(schedule.now())

    def local(self, moment: int) -> datetime:
        """Express a moment in the schedule's time zone."""
        return (_EPOCH + moment * _MICROSECOND).astimezone(self._zone)

    def following(self, last: int) -> int:
        """Return the first due time after `last`."""
        if self.step and not self._schedule.relative:
            return last + self.step
        due = self._estimate(last)
        if isinstance(self._schedule, schedules.solar) and due < last + SECOND:
            return self._estimate(last + _MINUTE)  # the same event, found a hair later
        if due <= last:  # in the hour that clocks repeat, Celery answers for its first pass
            due += last - micros(self.local(last).replace(fold=0))
        return due if due > last else last + (self.step or _MINUTE)

    def latest(self, due: int, now: int) -> int:
        """Return the last due time from `due` to `now`, without walking through a long outage."""
        if self.step:
            due += max((now - due) // self.step - 1, 0) * self.step
        elif isinstance(self._schedule, schedules.crontab):
            span = _MINUTE
            while now - span > due and self.following(now - span) > now:
                span *= 2
            due = max(due, now - span)
        while (later := self.following(due)) <= now:
            due = later
        return due

    def _estimate(self, last: int) -> int:
        start = self.local(last)
        # With a fixed offset, datetimes are subtracted in real time and not on the dial.
        stopped = start.replace(tzinfo=timezone(start.utcoffset() or timedelta()))
        schedule = clone(self._schedule, nowfun=lambda: stopped, utc_enabled=True)
        return last + int(schedule.remaining_estimate(start) // _MICROSECOND)
