"""Renewing leases. The same operation runs in a worker's watchdog process and in a thread."""

import math
from collections.abc import Callable, Iterable
from itertools import islice

from ..._base.clock import now
from ..._base.operations import Operation
from ..._quorum.locking import Locking
from ..._quorum.votes import Quorum
from .ledger import Entry

_BATCH = 500  # one batch keeps Redis busy for a few milliseconds


class Renewal:
    """Renews every live entry each sixth of the TTL, and all through a short restart guard."""

    def __init__(self, quorum: Quorum, entries: Callable[[], Iterable[Entry]]) -> None:
        self._settings, self._locking, self._entries = quorum.settings, Locking(quorum), entries
        self._due = self._sweep_due = self._look_due = 0.0
        self._links_opened = 0
        self._look_interval = self._settings.refill_time / 4
        self._is_patient = False

    def step(self, links_opened: int) -> Operation[None]:
        """Do what is due. Run this each poll interval, with the transport's count of links."""
        began, interval = now(), self._settings.renew_interval
        reconnected, self._links_opened = self._links_opened != links_opened, links_opened
        if began >= self._due or reconnected or (yield from self._meets_guard(began)):
            self._due, self._look_due = began, began + self._look_interval
            decided = yield from self._renew(began)
            # Undecided leases are tried again until their deadline, at a pace that leaves CPU.
            self._due = began + (
                interval - self._settings.poll_interval if decided else now() - began
            )
        elif began >= self._sweep_due:
            found = yield from self._locking.sweep(self._look_interval)
            self._sweep_due = began if found else began + interval

    def _meets_guard(self, moment: float) -> Operation[bool]:
        """Look for a guard that could end between two renewals.

        The renewal after a greeting is not enough. A lease that the old server granted may reach
        its ledger, or the ledger its watchdog, only afterwards; and a flush breaks no link.
        """
        if moment < self._look_due:
            return False
        self._look_due = moment + self._look_interval
        return any(self._entries()) and (yield from self._locking.is_guarded(self._look_interval))

    def _renew(self, began: float) -> Operation[bool]:
        entries = (each for each in self._entries() if each.attempt.keys and each.deadline > began)
        # A wait for a hung node could outlast another node's guard. So only the renewal after one
        # that ran out of time waits in full, and by then the hung node has less than that left.
        decided, timeout = True, math.inf if self._is_patient else self._look_interval
        while batch := list(islice(entries, _BATCH)):
            decided &= yield from self._locking.renew(batch, timeout)
            for entry in batch:
                # A renewal that crossed the holder's release may have put the lease back.
                # This release follows it on the same link.
                if not (entry.live or entry.attempt.is_start):
                    yield self._locking.release(entry.attempt)
        self._is_patient = not decided and now() - began >= timeout
        return decided
