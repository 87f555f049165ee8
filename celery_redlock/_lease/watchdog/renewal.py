"""Renewing leases. The same loop runs in a worker's watchdog process and in a thread."""

from collections.abc import Callable, Iterable
from itertools import islice

from ..._base.clock import now
from ..._quorum.locking import Locking
from ..._quorum.votes import Quorum
from .ledger import Card

_BATCH = 500  # one batch keeps Redis busy for a few milliseconds


class Renewal:
    """Renews every live card each sixth of the TTL, and all through a short restart guard."""

    def __init__(self, quorum: Quorum, cards: Callable[[], Iterable[Card]]) -> None:
        self._fanout = quorum.fanout
        self._settings = quorum.settings
        self._locking = Locking(quorum)
        self._cards = cards
        self._due = self._sweep_due = self._look_due = 0.0
        self._greetings = 0
        self._look_interval = self._settings.refill_time / 4

    def step(self) -> None:
        """Do what is due. Call this each poll interval."""
        began, interval = now(), self._settings.renew_interval
        greetings = self._fanout.wiring.greetings
        if began >= self._due or self._greetings != greetings or self._meets_guard(began):
            self._greetings, self._look_due = greetings, began + self._look_interval
            decided = self._renew(began)
            # Undecided leases are tried again until their deadline, at a pace that leaves CPU.
            self._due = began + (
                interval - self._settings.poll_interval if decided else now() - began
            )
        elif began >= self._sweep_due:
            self._sweep_due = began if self._locking.sweep() else began + interval

    def _meets_guard(self, moment: float) -> bool:
        """Look for a guard that could end between two renewals.

        The renewal after a greeting is not enough. A lease that the old server granted may reach
        its ledger, or the ledger its watchdog, only afterwards; and a flush breaks no link.
        """
        if moment < self._look_due:
            return False
        self._look_due = moment + self._look_interval
        return any(self._cards()) and self._locking.is_guarded(self._look_interval)

    def _renew(self, began: float) -> bool:
        cards = (card for card in self._cards() if card.valid_until > began < card.hold_until)
        decided = True
        while batch := list(islice(cards, _BATCH)):
            decided &= self._locking.renew(batch)
            for card in batch:
                # A renewal that crossed the holder's release may have put the lease back.
                # This release follows it on the same link.
                if not card.live:
                    self._locking.release(card.bid)
        return decided
