"""The leases of one process, as its watchdog reads them."""

import math
from collections.abc import Iterator
from typing import Protocol

from ..._quorum.locking import Bid


class Card(Protocol):
    """One bid in a ledger. Moments are by `clock.now`."""

    bid: Bid
    #: When the holder must stop. The watchdog moves it.
    valid_until: float
    #: When `lock_max_hold` ends the lease.
    hold_until: float
    #: Whether its body has ended. A node that has forgotten the lease is told that too.
    finished: bool

    @property
    def live(self) -> bool:
        """Whether the lease is granted and not yet released."""

    def grant(self, valid_until: float, hold_until: float) -> None:
        """Hand the lease to the watchdog."""

    def arm(self, armed: bool, killable: bool) -> None:
        """Say whether a body wants a signal when the lease ends, and may then be killed."""

    def strike(self, forget: bool = False) -> None:
        """Stop renewal. An interrupt can make this run twice.

        Unless told to `forget` it, a watchdog process releases the bid if this process dies.
        """


class Ledger(Protocol):
    """A process's cards."""

    def enter(self, bid: Bid) -> Card:
        """Write a bid down before it is sent."""

    def live(self) -> Iterator[Card]:
        """Go through the leases that are granted and not released."""

    def unattended_for(self) -> float:
        """Say how long ago a watchdog process last looked."""


class PrivateLedger:
    """A ledger for a watchdog in this process. It dies with us, so it keeps only grants."""

    def __init__(self) -> None:
        self._live: dict[Card, None] = {}

    def enter(self, bid: Bid) -> Card:
        """Make a card, which is listed once it is granted."""
        return _PrivateCard(self._live, bid)

    def live(self) -> Iterator[Card]:
        """Go through the leases that are granted and not released."""
        return iter(self._live.copy())

    def unattended_for(self) -> float:
        """Say that no watchdog process ever looks."""
        return math.inf


class _PrivateCard:
    __slots__ = ("_ledger", "bid", "finished", "hold_until", "live", "valid_until")

    def __init__(self, ledger: dict[Card, None], bid: Bid) -> None:
        self._ledger, self.bid = ledger, bid
        self.live = self.finished = False

    def grant(self, valid_until: float, hold_until: float) -> None:
        self.valid_until, self.hold_until, self.live = valid_until, hold_until, True
        self._ledger[self] = None

    def arm(self, armed: bool, killable: bool) -> None:
        """Do nothing: in this process, the alarm's sentry watches the lease."""

    def strike(self, forget: bool = False) -> None:  # noqa: ARG002
        self.live = False
        self._ledger.pop(self, None)
