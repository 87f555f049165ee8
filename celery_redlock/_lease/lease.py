"""One holding of a lock."""

import os
import time
from contextvars import ContextVar
from types import TracebackType

from .._base import forks
from .._base.clock import now
from .._base.errors import ConfigurationError, LockLost
from .._quorum.locking import Locking
from .target import Target
from .watchdog.ledger import Card

#: The leases that a task's body, or its admission, has opened and not released. They end with it.
opened: "ContextVar[dict[Lease, None] | None]" = ContextVar("opened", default=None)

_OPEN, _ENDING, _ENDED = "open", "ending", "ended"
forks.on_fork(lambda: opened.set(None))


class Lease:
    """The right to a key, renewed in the background until it is released or lost.

    As a context manager it releases on exit, and raises `LockLost` if it was lost meanwhile.
    """

    __slots__ = ("_body", "_card", "_locking", "_lost", "_pid", "_state", "_token", "target")

    def __init__(self, locking: Locking, target: Target, card: Card) -> None:
        self._locking, self.target, self._card = locking, target, card
        self._pid, self._lost, self._token = forks.pid, False, 0
        self._state = _OPEN
        self._body = body = opened.get()
        if body is not None:
            body[self] = None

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
        card.strike()
        self._locking.release(card.bid, wait)
        self._state = _ENDED
        if self._body is not None:
            self._body.pop(self, None)
