"""Taking waiters from the backlogs when their keys are free and the pool has room."""

import math
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

from celery.utils.functional import maybe_list
from celery.worker import state

from ..._base.clock import now, wall
from ..._quorum import backlog_line
from ..backlog.base import Backlog, Busy, Taken
from ..backlog.entry import Entry, Line
from ..context import Context
from .background import Background
from .held import Held, Settlement
from .loop import Loop, is_stopping
from .rate_limited import RateLimited
from .turns import Turn, Turns

_SWEEP, _POLL = 1.0, 0.02
#: A backlog that is growing lines up once for all that join it in this time.
_BURST = 0.01
#: A key whose waiter comes back this often in a row is asked for less eagerly.
_MOST_REFUSALS, _REFUSED_PAUSE, _MOST_COUNTED = 3, 0.1, 1000
#: A rate limit or a full pool may keep taken messages from starting. This many for each slot.
_MOST_UNSTARTED = 4


def is_transient(queue: Any, transport: str) -> bool:
    """Say whether it is a broadcast queue whose messages go with their worker."""
    fanout = queue.exchange is not None and queue.exchange.type == "fanout"
    return fanout and (queue.auto_delete or transport != "amqp")


class Taking:
    """Runs in the background thread, but for `slot_freed` and `place`."""

    def __init__(self, context: Context, loop: Loop, background: Background) -> None:
        self._context, self._loop, self._background = context, loop, background
        self._consumer = loop.consumer
        self._transport = loop.consumer.conninfo.transport.driver_type
        self._turns = Turns(context, background)
        self._turns.is_trying = lambda turn: turn in self._trying
        self._sweep_interval = min(_SWEEP, context.locker.settings.ttl / 8)
        self._sweep_at: dict[str, float] = {}
        #: All that this worker has taken and not settled, each with its queue.
        self._taken: dict[Taken, str] = {}
        #: Those of them whose attempt is not over; by key, those that came by their turn.
        self._unstarted: set[Taken] = set()
        self._trying: dict[Turn, Taken] = {}
        #: Those that Celery does not count as reserved yet.
        self._delivering: set[Taken] = set()
        self._limited = RateLimited(loop.consumer)
        self._refusals: Counter[Turn] = Counter()
        self._delivered, self._others_before = 0, math.inf
        self._paused_until = 0.0

    def place(self, queue: str) -> bytes:
        """Name the place of a new message, which must not go before the queue's backlog."""
        channel = self._turns.channels.get(queue)
        return backlog_line.newcomer(channel) if channel else b""

    def slot_freed(self) -> None:
        """Hear that a task has ended."""
        if self._turns:
            self._background.wake()

    def stored(self, queue: str, entry: Entry, *, in_burst: bool) -> None:
        """Hear of a new waiter."""
        self._turns.visit((queue, entry.key), _BURST if in_burst else 0.0)
        self._expect(queue, entry.due)

    def pause(self, seconds: float) -> None:
        """Take nothing for a while, as the pool cannot reach the nodes."""
        self._paused_until = now() + seconds

    def settle(self, taken: Taken, how: Settlement) -> None:
        """End the attempt of a taken message, or the worker's hold on it."""
        queue = self._taken.get(taken) if how == "keep" else self._taken.pop(taken, None)
        if queue is None or (how == "keep" and taken not in self._unstarted):
            return
        turn = queue, taken.key
        first = taken in self._unstarted or how == "requeue"
        self._unstarted.discard(taken)
        if left := self._limited.remove(taken):
            self._turns.visit(left)
        if self._trying.get(turn) is taken:
            del self._trying[turn]
        line = self._tell(self._background.backlog(queue), taken, how)
        refusals = self._refusals.pop(turn, 0) + 1
        if how == "requeue" and taken.entry.key != taken.key:
            self._turns.visit((queue, taken.entry.key))
        elif how == "requeue":
            self._refusals[turn] = refusals
        if turn in self._refusals and refusals > _MOST_REFUSALS:
            self._turns.visit(turn, _REFUSED_PAUSE)
        elif first and taken.key:
            self._turns.join(turn, line)

    def give_back_unstarted(self) -> None:
        """Do with these what the broker does with a connection's unacknowledged messages."""
        for taken in list(self._unstarted):
            self.settle(taken, "requeue")

    def revoked(self, task_ids: list[str] | None) -> None:
        """Have these, or with None those with a revoked stamp, taken now for Celery to end."""
        for queue in self._turns.channels:
            backlog = self._background.backlog(queue)
            stamped = (entry.task_id for entry in backlog.entries() if _has_revoked_stamp(entry))
            backlog.hasten(list(stamped) if task_ids is None else task_ids)
            self._sweep_at[queue] = 0.0

    def step(self) -> float:
        """Do what is due, and say in how many seconds there is more."""
        for queue in {*self._turns.channels, *self._taken.values()}:
            if now() >= self._sweep_at.get(queue, 0.0):
                self._sweep(queue)
        self._turns.follow(self._queues())
        self._serve()
        pause = self._turns.step()
        self._serve()
        sweeps = (self._sweep_at.get(queue, 0.0) - now() for queue in self._turns.channels)
        # A plain task's end is not announced.
        return min(pause, _POLL if self._turns else math.inf, *sweeps)

    def _queues(self) -> list[str]:
        consumer = self._consumer.task_consumer
        if consumer is None or self._loop.session is None or is_stopping():
            return []
        return [each.name for each in consumer.queues if not is_transient(each, self._transport)]

    def _tell(self, backlog: Backlog, taken: Taken, how: Settlement) -> Line | None:
        if how == "requeue":
            self._expect(backlog.queue, taken.entry.due)
            return backlog.give_back(taken)
        return {"keep": backlog.keep, "acknowledge": backlog.remove, "reject": backlog.reject}[how](
            taken
        )

    def _expect(self, queue: str, due: float) -> None:
        if due:
            self._sweep_at[queue] = min(self._sweep_at.get(queue, 0.0), now() + due - wall())

    def _sweep(self, queue: str) -> None:
        self._sweep_at[queue] = now() + self._sweep_interval
        if len(self._refusals) > _MOST_COUNTED:  # other workers have ended most of them
            self._refusals.clear()
        backlog = self._background.backlog(queue)
        ours = [taken for taken, each in self._taken.items() if each == queue]
        left, claimed, lines = backlog.sweep(ours)
        for entry in claimed:
            keep_claim(self._context, entry)
        for line in lines:
            self._turns.join((queue, line.key), line)
        if queue in self._turns.channels:
            with suppress(Busy):
                while not left and self._may_take() and (taken := backlog.take(None)):
                    self._deliver(backlog, taken, self.place(queue))
            self._sweep_at[queue] = now() + min(self._sweep_interval, max(left, _POLL))

    def _serve(self) -> None:
        while self._turns and self._has_room() and (turn := self._turns.pop()):
            backlog = self._background.backlog(turn[0])
            try:
                taken = backlog.take(turn[1])
            except Busy:  # whoever has it lines up again afterwards, unless it dies
                self._turns.visit(turn, _SWEEP)
                continue
            if taken is None:
                self._turns.join(turn, None)
            elif not self._limited.admit(taken, turn, self._allowance()):
                backlog.give_back(taken)
                self._turns.pass_on(turn[0], [turn[1]])
            else:
                self._trying[turn] = taken
                self._others_before += 1
                key = self._context.locker.quorum.root + turn[1].encode(errors="surrogatepass")
                self._deliver(
                    backlog, taken, backlog_line.place(self._turns.channels[turn[0]], key)
                )
        if not self._turns:
            self._others_before = math.inf

    def _may_take(self) -> bool:
        return self._bound_for_pool() < self._allowance() and not is_stopping()

    def _allowance(self) -> int:
        return _MOST_UNSTARTED * self._slots()

    def _bound_for_pool(self) -> int:
        return len(self._unstarted) - len(self._limited)

    def _has_room(self) -> bool:
        if now() < self._paused_until or not self._may_take():
            return False
        # It is low by those of ours that the pool has not accepted yet.
        others = state.all_total_count[0] - self._delivered
        if len(state.reserved_requests) + len(self._delivering) < self._slots():
            self._others_before = math.inf
            return True
        # A full queue never leaves a slot free. So for each other task that has had one while a
        # key was ready, a waiter queues for the pool as a prefetched message does.
        self._others_before = min(self._others_before, others + len(self._unstarted))
        return others > self._others_before and self._bound_for_pool() < self._slots()

    def _slots(self) -> int:
        pool, most = (
            self._consumer.pool,
            getattr(self._consumer.controller, "max_concurrency", None),
        )
        return int(most or (pool.limit if pool.is_green else pool.num_processes) or 1)

    def _deliver(self, backlog: Backlog, taken: Taken, place: bytes) -> None:
        def settle(how: Settlement) -> None:
            self._background.submit(partial(self.settle, taken, how))

        self._taken[taken] = backlog.queue
        self._unstarted.add(taken)
        self._delivering.add(taken)
        self._delivered += 1
        held = Held(backlog.queue, taken.stored, settle, taken, place)
        self._loop.deliver(
            held.message(self._loop.accept), partial(self._delivering.discard, taken)
        )


def keep_claim(context: Context, entry: Entry) -> None:
    """Prolong a waiter's claim past the next sweep, and past what a producer takes for lost."""
    if entry.claim and (claim := entry.claimed):
        lasts = min(context.unique_ttl * 1.5 + _SWEEP, float(entry.claim[3]) - wall())
        context.claims.keep(claim, lasts, entry.claim[2])


def _has_revoked_stamp(entry: Entry) -> bool:
    return any(
        value in state.revoked_stamps.get(name, ())
        for name, values in (entry.stamps or {}).items()
        for value in maybe_list(values) or ()
    )
