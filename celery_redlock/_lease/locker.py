"""A process's use of one set of nodes: its links, its leases and its waiters."""

import math
import time
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import ClassVar

from .._base import forks
from .._base.chance import dice
from .._base.clock import now
from .._base.threads import log
from .._node.fanout import Fanout
from .._node.settings import LOCAL_GUARD, Settings
from .._quorum.locking import Bid, Grant, Locking, Refusal
from .._quorum.owner import Holder, new_owner
from .._quorum.votes import Quorum
from .hold import Holds, Lifetime
from .lease import Lease
from .room import Room
from .target import Target, named
from .watchdog.keeper import Keeper
from .watchdog.ledger import Card

_SPLIT_VOTE_TRIES = 4


class Locker:
    """Takes leases. `Locker.of` gives the one for some settings."""

    _all: ClassVar["weakref.WeakValueDictionary[Settings, Locker]"] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, settings: Settings) -> "Locker":
        """Return the process's locker for these settings."""
        return cls._all.get(settings) or cls._all.setdefault(settings, cls(settings))

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.quorum = Quorum(Fanout(settings))
        self.locking = Locking(self.quorum)
        #: From a user's key or keys, and perhaps a limit, to what an attempt takes.
        self.target: Callable[..., Target] = partial(named, self.quorum.key("lock", ""))
        #: A grant that reaches the ledger within this time leaves the watchdog time to put it back.
        self._stale = settings.refill_time / 2
        self._reset()

    def _reset(self) -> None:
        self.__dict__.pop("room", None)
        self.holds = Holds(self.locking)
        self.keeper = Keeper(self.quorum, self.holds, self)
        self._label = Holder.label()
        self._quiet_until = -math.inf
        #: The keys last waited for, until when they are thought busy, and how often in a row.
        self.busy: tuple[tuple[bytes, ...], float, int] = (), 0.0, 0

    @cached_property
    def room(self) -> Room:
        """Where this process's waiters wait."""
        return Room(self.quorum, listens=False)

    def attempt(
        self,
        target: Target,
        label: bytes = b"",
        place: bytes = b"",
        max_hold: float | None = None,
        timeout: float = math.inf,
        lifetime: Lifetime | None = None,
    ) -> Lease | Refusal:
        """Try to take the target, waiting for nobody. The lease does not outlast its `lifetime`."""
        forks.notice()
        keeper, locking = self.keeper, self.locking
        ledger, slots, tries = keeper.watched or keeper.ledger(), (0,) * len(target.keys), 1
        while True:
            keeper.used_at = began = now()
            bid = Bid(new_owner(label or self._label), target.keys, target.limits, slots, began)
            card, lease = ledger.enter(bid), None
            try:
                outcome = locking.acquire(bid, place, target.linger, timeout)
                if isinstance(outcome, Grant):
                    if outcome.slots != slots or target.linger:
                        draft, card = card, ledger.enter(_as_held(bid, outcome.slots, target))
                        draft.strike(forget=True)
                    card.bid.place = place
                    # Renewal starts last, so whatever is renewed has a thread that can end it.
                    lease = Lease(self.holds, target, card, lifetime)
                    if keeper.watched is None:
                        keeper.watch()
                    card.grant(outcome.valid_until, now() + max_hold if max_hold else math.inf)
                    if now() - began > self._stale:
                        if refusal := self._confirm(bid, card, target, outcome, timeout / 2):
                            lease._hold.discard()
                            return refusal
                    return lease
            except BaseException:  # a time limit or Ctrl-C: the nodes may have granted
                card.strike()
                locking.release(card.bid)
                if lease is not None:
                    lease._hold.discard()
                raise
            finally:
                if keeper.watched is None:
                    keeper.watch()
            card.strike()
            if outcome.retry_slots is None or tries == _SPLIT_VOTE_TRIES:
                return outcome
            time.sleep(dice.random() * tries * (now() - began))
            slots, tries = outcome.retry_slots, tries + 1

    def _confirm(
        self, bid: Bid, card: Card, target: Target, grant: Grant, timeout: float
    ) -> Refusal | None:
        """Ask again for a grant that was slow to reach the ledger, and give it up if refused.

        Until it was there nobody would put it back, and a restart guard may have come and gone.
        """
        again = self.locking.acquire(bid, card.bid.place, target.linger, timeout)
        if isinstance(again, Grant) and again.slots == grant.slots and now() < card.valid_until:
            return None
        card.strike()
        self.locking.release(bid)  # a renewal may have put it back meanwhile
        return again if isinstance(again, Refusal) else Refusal()

    def is_brief(self, refusal: Refusal) -> bool:
        """Whether only the short guard of a fresh local Redis is in the way."""
        return 0 < refusal.guarded_for <= LOCAL_GUARD < self.settings.ttl

    def report(self, outage: str, lasts: float) -> None:
        """Log why callers wait, once for each spell of the restart guard or each TTL."""
        if now() > self._quiet_until:
            self._quiet_until = now() + (lasts + 1 if lasts else self.settings.ttl)
            log.warning("Waiting for locks. %s", outage)


def _as_held(bid: Bid, slots: tuple[int, ...], target: Target) -> Bid:
    """Describe what is to be renewed and released: the slots won, and no key that lingers."""
    kept = slice(len(slots) - bool(target.linger))
    return Bid(bid.owner, bid.keys[kept], bid.limits[kept], slots[kept], bid.began)


def _after_fork() -> None:
    for locker in list(Locker._all.values()):
        locker._reset()


forks.on_fork(_after_fork)
