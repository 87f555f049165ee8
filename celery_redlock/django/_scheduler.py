"""Any number of django-celery-beat's beats: `-S celery_redlock.django:DatabaseScheduler`."""

import sys
from collections import defaultdict
from contextlib import nullcontext
from datetime import UTC, datetime
from typing import Any

from django.conf import settings
from django.db import DatabaseError, InterfaceError, router, transaction
from django.db.models import F
from django.utils.timezone import now
from django_celery_beat import schedulers
from django_celery_beat.models import PeriodicTask, PeriodicTasks

from .._base.threads import log
from .._celery.beat.scheduling import Plan, RedlockSchedulerMixin
from .._celery.beat.timetable import Timetable, micros

_NEVER = micros(datetime(9000, 1, 1, tzinfo=UTC))


class _Once(Timetable):
    """The single tick of a one-off row."""

    def __init__(self, entry: Any, due: int) -> None:
        super().__init__(entry)
        self.due, self.origin, self.exact = due, 1, True

    def following(self, last: int) -> int:
        return self.due if last < self.due else _NEVER

    def latest(self, due: int, _now: int) -> int:
        return due


class _Unpostponed:
    """Keeps `date_changed` of a row that has never run, when a starting beat saves it again."""

    @classmethod
    def from_entry(cls: Any, name: str, app: Any = None, **fields: Any) -> Any:
        database = router.db_for_write(PeriodicTask)
        waiting = PeriodicTask.objects.using(database).filter(name=name, total_run_count=0)
        with transaction.atomic(database):
            before = waiting.select_for_update().values_list("date_changed", flat=True).first()
            entry = super().from_entry(name, app=app, **fields)  # type: ignore[misc]
            if before and waiting.update(date_changed=before):
                return cls(waiting.get(), app=app)
            return entry


class DatabaseScheduler(RedlockSchedulerMixin, schedulers.DatabaseScheduler):  # type: ignore[misc]
    """Sends each tick of each `PeriodicTask` once, however many beats run.

    The beat that sends a tick updates the row's `last_run_at` and `total_run_count`.
    """

    _remembered_for = 86_400  # the rows remember for longer

    Entry: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.Entry = type("Entry", (_Unpostponed, self.Entry), {})  # a subclass may have its own
        super().__init__(*args, **kwargs)

    def schedule_changed(self) -> bool:
        """Also count the first time of change that is seen: it may be later than the first read."""
        first = self._last_timestamp is None
        return bool(super().schedule_changed() or (first and self._last_timestamp))

    def _plan(self, entry: Any) -> Plan:
        plan, row = super()._plan(entry), entry.model
        timetable = plan.timetable
        # Before the first run, and once a row is enabled again, this is when it was saved. So it
        # also outweighs what the nodes remember of a deleted row that had the same name.
        timetable.floor = micros(entry.last_run_at)
        if row.start_time:
            if not row.total_run_count and row.start_time >= row.date_changed:
                timetable.born = micros(row.date_changed)
            timetable.floor = max(timetable.floor, micros(row.start_time) - (timetable.step or 1))
        if row.clocked or row.one_off:
            due = timetable.following(max(micros(entry.last_run_at), timetable.floor))
            plan.timetable = _Once(entry, micros(row.clocked.clocked_time) if row.clocked else due)
            plan.name += f"@{micros(row.date_changed)}"  # enabled again, it is a new entry
        return plan

    def _account(self, sent: list[tuple[Plan, int]], others: list[tuple[Plan, int]]) -> None:
        for schema in {_schema(plan) for plan, _ in (*sent, *others)}:
            with _tenants().schema_context(schema) if schema else nullcontext():
                self._update_rows(
                    *([r for r in runs if _schema(r[0]) == schema] for runs in (sent, others))
                )

    def _update_rows(self, sent: list[tuple[Plan, int]], others: list[tuple[Plan, int]]) -> None:
        # Only UPDATEs: saving a row that was read earlier would undo other beats' and users' work.
        rows, by_run = self.Model.objects.filter(enabled=True), defaultdict(list)
        for plan, run in sent:
            if not isinstance(plan.timetable, _Once):
                by_run[run].append(plan)
        try:
            for run, plans in by_run.items():
                moment = plans[0].timetable.local(run).astimezone(UTC)
                rows.filter(pk__in=[plan.entry.model.pk for plan in plans]).update(
                    last_run_at=moment if settings.USE_TZ else moment.replace(tzinfo=None),
                    total_run_count=F("total_run_count") + 1,
                )
            # Any beat disables a spent row, since the one that sent it may have died.
            spent = [
                rows.filter(pk=row.pk, date_changed=row.date_changed).update(
                    enabled=False, last_run_at=None, total_run_count=0, date_changed=now()
                )
                for plan, run in (*sent, *others)
                if isinstance(plan.timetable, _Once) and run >= plan.timetable.due
                for row in [plan.entry.model]
            ]
            if any(spent):
                PeriodicTasks.update_changed()
        except DatabaseError, InterfaceError:
            log.exception("Beat could not note its latest runs in the database")


def _schema(plan: Plan) -> str | None:
    """Name the schema of a row that tenant-schemas-celery's scheduler has read from a tenant's."""
    if "tenant_schemas_celery.db_scheduler" not in sys.modules:
        return None
    return (plan.entry.options.get("headers") or {}).get("_schema_name")


def _tenants() -> Any:
    return sys.modules["tenant_schemas_celery.compat"]
