"""One holding of a lock."""

import os
import time
from collections.abc import Callable
from types import TracebackType

from .._base import forks
from .._base.clock import now
from .._base.errors import ConfigurationError, LockLost
from .hold import Hold, Holds, Lifetime
from .nesting import Entry
from .target import Target
from .watchdog.ledger import Card

_OPEN, _ENDING, _ENDED = "open", "ending", "ended"


class Lease:
    """The right to a key, renewed in the background until it is released or lost.

    Keep it for as long as you need the key: one that nothing refers to is released.
    As a context manager it releases on exit, and raises `LockLost` if it was lost meanwhile.
    """

    __slots__ = (
        "__weakref__",
        "_card",
        "_entries",
        "_hold",
        "_locking",
        "_lost",
        "_on_lost",
        "_pid",
        "_state",
        "_token",
        "target",
    )

    def __init__(self, holds: Holds, target: Target, card: Card, lifetime: Lifetime | None) -> None:
        self._locking, self.target, self._card = holds.locking, target, card
        self._pid, self._lost, self._token = forks.pid, False, 0
        self._state = _OPEN
        # These two may refer back to the lease, so nothing else of ours may keep them.
        self._entries: list[Entry] | None = None
        self._on_lost: Callable[[Lease], object] | None = None
        self._hold = Hold(holds, self, lifetime)
        self._hold.register()

    def __repr__(self) -> str:
        return f"<Lease {self.target}: {'held' if self.held else 'not held'}>"

    def __enter__(self) -> "Lease":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end(False)
        if self._lost and kind is None:
            self.check()

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys that the lease is for."""
        return self.target.names

    @property
    def held(self) -> bool:
        """Whether the lease is still ours. Asks no node, and once false it stays false."""
        return not self.lost and self._state is _OPEN and self._card.live

    @property
    def lost(self) -> bool:
        """Whether the lease ended before it was released."""
        if not self._lost and self._state is _OPEN:
            # The clock is read first: a renewal between the two reads is then no loss.
            card, moment = self._card, now()
            if moment >= card.valid_until or moment >= card.hold_until:
                self._lost |= self._state is _OPEN and card.live
        return self._lost

    @property
    def token(self) -> int:
        """A number above that of every earlier holder of these keys, for a resource to check.

        The first read asks the nodes, and raises `LockLost` if the lease ends before they agree.
        """
        if self.target.limits[0] > 1:
            raise ConfigurationError("A lock with a limit above 1 has no fencing token")
        while not self._token:
            self.check()
            token = self._locking.fence(self._card.bid)
            if token is None:
                time.sleep(self._locking.settings.poll_interval)
            else:
                self.check()
                self._token = self._token or token
        return self._token

    def check(self) -> None:
        """Raise `LockLost` unless the lease is held."""
        if self.held:
            return
        if not self._lost:
            raise LockLost(f"The lock on {self.target} has been released")
        if now() >= self._card.hold_until:
            raise LockLost(f"The lock on {self.target} was held for longer than lock_max_hold")
        raise LockLost(
            f"The lock on {self.target} was lost: not renewed, or released by an operator"
        )

    def release(self) -> None:
        """Give the lock up, and wait until a majority knows.

        It never raises. A second call, or a call in a forked child, does nothing.
        """
        self._end(wait=True)

    # The rest is for the library's own layers.

    @property
    def _deadline(self) -> float:
        return min(self._card.valid_until, self._card.hold_until)

    @property
    def _ours(self) -> bool:
        return self._pid == forks.pid and self._state is _OPEN

    def _arm(self, *, armed: bool, killable: bool = False) -> None:
        if self._ours:
            self._card.arm(armed, killable)

    def _finish(self) -> None:
        if self._ours:
            self._card.finished = True
            self._locking.finish(self._card.bid)

    def _end(self, wait: bool) -> None:
        # Not `forks.pid`: a release may be a child's first act, before anything notices the fork.
        if self._pid != os.getpid() or self._state is _ENDED:
            return
        card, moment = self._card, now()
        if moment >= card.valid_until or moment >= card.hold_until:
            _ = self.lost
        # Ended comes last, so that if an interrupt lands in here, the next call does it again.
        self._state = _ENDING
        self._hold.give_up(wait)
        self._state, self._entries = _ENDED, None
        self._hold.discard()
