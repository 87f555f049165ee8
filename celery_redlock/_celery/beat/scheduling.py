"""The loop of a beat that has company: reserve what is due, send it, record it."""

import heapq
import json
import math
import time
import uuid
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from celery import beat

from ..._base.chance import dice
from ..._base.clock import now
from ..._base.errors import RedlockError
from ..._base.threads import log
from ..._quorum.ticks import BATCH, Reservation, Ticks
from ..config import locker_for
from ..context import Context
from ..header import Header
from .timetable import SECOND, Timetable, clone

if TYPE_CHECKING:
    from celery.beat import Scheduler as _Base
else:
    _Base = object

#: Part of the stored format: keys and task ids derive from it.
_NAMESPACE = uuid.UUID("6f1d2c0e-8b5a-4e37-9c41-d07a3be5f268")
_RECHECK = 0.05
_LONGEST_BACKOFF = 30.0
_AHEAD = 60 * SECOND


@dataclass
class Plan:
    """One entry, as this beat follows it."""

    entry: Any
    timetable: Timetable
    #: What all beats of the app call it.
    name: str
    #: Seconds between attempts, while its publish keeps failing.
    backoff: float = 0.0


class _Identifying(beat.Scheduler):  # type: ignore[misc]
    """Stands just above Celery's scheduler, and so sees each message that a tick is sent as."""

    #: The tick that is being sent, and how many of its messages each tenant has had.
    _sending: tuple[Any, Counter[str]] | None = None

    def apply_async(self, entry: Any, *args: Any, **kwargs: Any) -> Any:
        """Give each of a tick's messages an id of its own, the same in every beat."""
        headers = entry.options.get("headers")
        header = Header.read(headers, entry.options.get("task_id"))
        if self._sending and header:
            tick, sent = self._sending
            tenant = Context.of(self.app).scopes.tenant(headers) or ""
            if (entry.args, entry.kwargs) != (tick.args, tick.kwargs):
                tenant += repr((entry.args, entry.kwargs))
            if tenant or sent[tenant]:
                name = uuid.uuid5(_NAMESPACE, f"{header.nonce} {tenant} {sent[tenant]}")
                entry = _with_id(entry, str(name), name)
            sent[tenant] += 1
        return super().apply_async(entry, *args, **kwargs)


class RedlockSchedulerMixin(_Base):  # type: ignore[misc]
    """Lets any number of beats share a schedule. List it before the scheduler class.

    It replaces `tick`. The scheduler's `schedule`, `is_due`, `reserve`, `apply_entry` and
    `apply_async` are used as Celery uses them.
    """

    #: For how many seconds the nodes remember an entry that no beat follows.
    _remembered_for = 7 * 86_400

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if issubclass(cls, beat.Scheduler) and not issubclass(cls, _Identifying):
            cls.__bases__ = (*(b for b in cls.__bases__ if b is not beat.Scheduler), _Identifying)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._plans: dict[bytes, Plan] = {}
        #: When to look at each plan next, by `time.time`; 0 until its first look.
        self._agenda: list[tuple[float, bytes]] = []
        self._source: dict[str, Any] = {}
        self._planned: dict[str, tuple[Any, ...]] = {}
        self._loaded_at = -math.inf
        #: Since when this beat has had a quorum, by `time.time`.
        self._voting_since: float | None = None
        self._complained = self._publish_failed = False
        super().__init__(*args, **kwargs)
        self._has_cron_deadline = self.app.conf.beat_cron_starting_deadline is not None

    def tick(self, *_args: Any, **_kwargs: Any) -> float:
        """Send a batch of what is due, and return how many seconds to sleep."""
        ticks = self._ticks
        # A load may start the agenda over, so each entry first gets its look after the last one.
        due = self._idle_for() <= 0 and self._agenda[0][0] > 0
        if due or now() - self._loaded_at >= self.max_interval:
            self._load()
        keys: list[bytes] = []
        while self._voting_since is not None and len(keys) < BATCH and self._idle_for() <= 0:
            keys.append(heapq.heappop(self._agenda)[1])
        if keys:
            _ = self.producer  # connecting may take longer than a reservation lasts
        try:
            reservation = ticks.reserve(keys)
        except RedlockError as outage:
            for key in keys:
                heapq.heappush(self._agenda, (time.time(), key))
            self._note_outage(outage)
            return ticks.pulse
        self._note_quorum()
        self._serve(keys, reservation)
        return float(max(min(self._idle_for(), ticks.pulse, self.max_interval), 0))

    def apply_async(self, *args: Any, **kwargs: Any) -> Any:
        """Publish, and notice a failure, which `apply_entry` only logs."""
        try:
            return super().apply_async(*args, **kwargs)
        except Exception:
            self._publish_failed = True
            raise

    @cached_property
    def _ticks(self) -> Ticks:
        quorum = locker_for(self.app).quorum
        quorum.verify()
        return Ticks(quorum, self._remembered_for)

    @cached_property
    def _app_identity(self) -> list[str]:
        """What tells apps apart. Not the broker's host, which beats of one app spell variously."""
        conf = self.app.conf
        database = str(self.connection.virtual_host or "").strip("/")
        return [
            self.app.main or "",
            "" if database == "0" else database,
            str((conf.broker_transport_options or {}).get("global_keyprefix") or ""),
            conf.task_default_queue,
        ]

    def _idle_for(self) -> float:
        return self._agenda[0][0] - time.time() if self._agenda else math.inf

    def _load(self) -> None:
        """Start over if the schedule has changed. What is known of last runs is kept."""
        schedule, self._loaded_at = self.schedule, now()
        terms = {name: _terms(entry) for name, entry in schedule.items()}
        if schedule is self._source and terms == self._planned:
            return
        self._source, self._planned, self._plans = schedule, terms, {}
        quorum = locker_for(self.app).quorum
        for name, entry in schedule.items():
            try:
                plan = self._plan(entry)
            except Exception:  # noqa: BLE001  # one bad entry must not stop the rest
                log.exception("Beat cannot read the schedule of %s", name)
            else:
                self._plans[quorum.key("beat", plan.name)] = plan
        self._ticks.follow(self._plans)
        self._agenda = sorted((0.0, key) for key in self._plans)

    def _plan(self, entry: Any) -> Plan:
        scope = uuid.uuid5(_NAMESPACE, json.dumps([*self._app_identity, entry.task]))
        return Plan(entry, Timetable(entry), f"{scope.hex[:12]}:{entry.name}")

    def _serve(self, keys: list[bytes], reservation: Reservation) -> None:
        unsent = dict.fromkeys(keys)
        runs: list[tuple[Plan, int]] = []
        try:
            for key in keys:
                plan = self._plans[key]
                wait, run = self._visit(key, plan, reservation)
                heapq.heappush(self._agenda, (time.time() + wait, key))
                if run:
                    # At once, so that a death in mid-batch leaves one tick in doubt at most.
                    self._ticks.last[key] = run
                    self._ticks.record([key], reservation.owner)
                    del unsent[key]
                    runs.append((plan, run))
        finally:
            self._ticks.record(list(unsent), reservation.owner)
        self._account(runs, [(self._plans[key], self._ticks.last[key]) for key in unsent])

    def _visit(self, key: bytes, plan: Plan, reservation: Reservation) -> tuple[float, int]:
        """Send the entry if it is due. Return seconds until the next look, and the run or 0."""
        known, timetable, entry = self._ticks.last, plan.timetable, plan.entry
        recheck = _RECHECK * (1 + 2 * dice.random())  # at random, or a split vote would repeat
        if not known[key]:
            if not reservation.allows(key):
                return recheck, 0
            known[key] = timetable.origin
        try:
            last, moment = timetable.last(known[key]), timetable.now()
            if known[key] > moment + _AHEAD:
                log.warning("The last run of %s is in the future: check the clocks", entry.name)
            entry.last_run_at = timetable.local(last)
            due = timetable.following(last) if timetable.exact else last
            if due > moment:
                return (due - moment) / SECOND, 0
            if not reservation.allows(key):
                return recheck, 0
            is_due, wait = self.is_due(entry) if self._may_differ(plan) else (True, 0)
            wait = wait if isinstance(wait, int | float) else self.max_interval
            if not is_due:
                return max(wait, _RECHECK), 0
            run = moment
            if timetable.exact:
                run = due = self._merged(plan, due, moment)
                wait = (timetable.following(run) - moment) / SECOND
        except Exception:  # noqa: BLE001
            log.exception("Beat cannot tell when %s is due", entry.name)
            return self.max_interval, 0
        message = _identified(plan, due)
        if not reservation.allows(key):  # this beat stalled, and another may have sent the tick
            return 0, 0
        return (wait, run) if self._publish(plan, message) else (plan.backoff, 0)

    def _may_differ(self, plan: Plan) -> bool:
        """Whether `is_due` can know anything that the timetable does not."""
        return (
            not plan.timetable.exact
            or self._has_cron_deadline
            or type(self).is_due is not beat.Scheduler.is_due
            or type(plan.entry).is_due is not beat.ScheduleEntry.is_due
        )

    def _merged(self, plan: Plan, due: int, moment: int) -> int:
        """Merge the ticks of an outage into their last, but not those that a dead beat held up."""
        watched, patience = time.time() - (self._voting_since or 0), 3 * self._ticks.reserves_for
        if plan.backoff or min(watched, (moment - due) / SECOND) > patience:
            return plan.timetable.latest(due, moment)
        watched_from = moment - round(max(watched, 0) * SECOND)
        return plan.timetable.latest(due, watched_from) if due < watched_from else due

    def _publish(self, plan: Plan, message: Any) -> bool:
        self._publish_failed, self._sending = False, (plan.entry, Counter[str]())
        self.apply_entry(message, producer=self.producer)
        plan.backoff = min(plan.backoff * 2 or 1, _LONGEST_BACKOFF) if self._publish_failed else 0
        return not self._publish_failed

    def _account(self, sent: list[tuple[Plan, int]], _others: list[tuple[Plan, int]]) -> None:
        """Do the scheduler's own bookkeeping for a batch. Each plan comes with its last run."""
        for plan, run in sent:
            plan.entry = self.reserve(plan.entry)
            plan.entry.last_run_at = plan.timetable.local(run)
            self._planned[plan.entry.name] = _terms(plan.entry)

    def _note_outage(self, outage: RedlockError) -> None:
        if not self._complained:
            log.warning("Beat sends nothing until the lock nodes can vote. %s", outage)
        self._voting_since, self._complained = None, True

    def _note_quorum(self) -> None:
        if self._voting_since is None:
            if self._complained:
                log.info("Beat has a quorum, and sends each overdue entry once")
            self._voting_since, self._complained = time.time(), False


def _terms(entry: Any) -> tuple[Any, ...]:
    """Note what a plan is made from. Celery's `merge_inplace` changes an entry where it is."""
    return entry, entry.task, entry.schedule


def _identified(plan: Plan, due: int) -> Any:
    """Copy the entry, with the id and nonce that any beat would give this tick."""
    tick = uuid.uuid5(_NAMESPACE, f"{plan.name} {due}")
    return _with_id(plan.entry, plan.entry.options.get("task_id") or str(tick), tick)


def _with_id(entry: Any, task_id: str, name: uuid.UUID) -> Any:
    header = Header(task_id, name.hex[:24], member=False, tick=True)
    headers = header.added_to(entry.options.get("headers"))
    return clone(entry, options={**entry.options, "task_id": task_id, "headers": headers})
