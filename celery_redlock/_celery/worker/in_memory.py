"""The few waiters that stay in the worker, each in the line for itself.

These are broadcasts, calls that keep one key's turn while they wait for another, and messages that
the broker will not take.
"""

import math
from dataclasses import replace
from functools import partial

from ..._base.clock import wall
from ..._lease.waiters import PASSED_OVER, Waiter
from ..backlog.entry import Entry
from ..context import Context
from ..run.outcomes import Wait
from .background import Background
from .held import Held
from .loop import Loop

_OUTAGE_PAUSE = 0.25


class InMemory:
    """Runs in the background thread."""

    def __init__(self, context: Context, loop: Loop, background: Background) -> None:
        self._loop, self._background = loop, background
        self._waiters = context.locker.waiters()
        #: Each with when it is delivered whatever the turn, in seconds since 1970.
        self._waiting: dict[Waiter, tuple[Held, Entry, float]] = {}
        #: Those that Celery has, and whose attempt is not over. It forgets them at a reconnect.
        self._delivered: dict[Waiter, tuple[Held, Entry, float]] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, held: Held, entry: Entry, wait: Wait) -> None:
        """Keep a message until its turn comes, or it is due."""
        waiter = Waiter(wait.target, entry.since)
        waiter.wake = partial(self._background.submit, partial(self._deliver, waiter))
        waiter.held_back = lambda index: self._background.submit(partial(self._rest, waiter, index))
        waiter.wakes = PASSED_OVER if held.taken or held.leave_line else 0
        waiter.keeps_for = held.keeps_for
        due = wall() + _OUTAGE_PAUSE if wait.outage else entry.due or math.inf
        self._waiting[waiter] = held, entry, due
        if not wait.outage:
            self._waiters.enter(waiter, wait.key_index)

    def revoked(self, task_ids: list[str] | None) -> None:
        """Deliver these, or with None all that have stamps, so that Celery ends the revoked."""
        for waiter, (_, entry, _) in list(self._waiting.items()):
            if entry.stamps if task_ids is None else entry.task_id in task_ids:
                self._deliver(waiter)

    def give_back(self) -> None:
        """Let go of those that the broker has too, as their connection ends."""
        self._waiting |= self._delivered
        self._delivered.clear()
        for waiter, (held, _, _) in list(self._waiting.items()):
            if held.settle is not acknowledged:
                del self._waiting[waiter]
                self._waiters.leave(waiter)
                held.settle("requeue")

    def step(self) -> float:
        """Deliver what is due, and say in how many seconds there is more."""
        moment = wall()
        for waiter in [waiter for waiter, (*_, due) in self._waiting.items() if due <= moment]:
            self._deliver(waiter)
        return min((due for *_, due in self._waiting.values()), default=math.inf) - moment

    def _deliver(self, waiter: Waiter) -> None:
        if waiter not in self._waiting:
            return
        held, entry, _ = self._waiting.pop(waiter)
        if self._loop.session is None and held.settle is acknowledged:  # nobody else has it
            self._waiting[waiter] = held, entry, wall() + _OUTAGE_PAUSE
            return
        self._waiters.step_out(waiter)
        self._delivered[waiter] = held, entry, wall()
        leave = partial(self._background.submit, partial(self._leave, waiter))
        place = self._waiters.place(waiter)
        held = replace(held, place=place, leave_line=leave, keeps_for=waiter.keeps_for)
        self._loop.deliver(held.message(self._loop.accept))

    def _rest(self, waiter: Waiter, key_index: int) -> None:
        """Give a call back to its backlog, as it has no more turns to keep."""
        if waiter in self._waiting and (taken := (held := self._waiting[waiter][0]).taken):
            rule = waiter.target.rules[key_index]
            taken.entry = taken.entry._replace(key=rule.key, limit=rule.limit)
            del self._waiting[waiter]
            self._waiters.leave(waiter)
            held.settle("requeue")

    def _leave(self, waiter: Waiter) -> None:
        self._delivered.pop(waiter, None)
        self._waiters.leave(waiter)


def acknowledged(_how: object) -> None:
    """Settle a message whose original has been acknowledged already."""
