"""Ending the leases that nobody can release any more.

An interrupt can land between any two steps, so no `finally` is sure to run. Instead the library
refers to a lease only weakly, and a thread looks for those whose holder has gone. Nothing runs in
a finalizer, where it could meet its own thread's mutex or swallow an interrupt.
"""

import gc
import math
import os
import weakref
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from .._base import forks
from .._base.clock import now
from .._base.threads import log, spawn
from .._quorum.locking import Locking

if TYPE_CHECKING:
    from .lease import Lease

#: Gives a true value for as long as the statement that took a lease has not ended.
Lifetime = Callable[[], object]

#: The `Hold`s that a task's body, or its admission, has opened and not released. They end with it.
opened: ContextVar[dict[Any, None] | None] = ContextVar("opened", default=None)
forks.on_fork(lambda: opened.set(None))

_FIRST_COLLECTION = 2.0
_COLLECTING_SHARE = 0.01


class Hold:
    """What the library keeps of a lease. It does not keep the `Lease` alive."""

    __slots__ = ("_body", "_card", "_holds", "collect_at", "lease", "lifetime", "target")

    def __init__(self, holds: "Holds", lease: "Lease", lifetime: Lifetime | None) -> None:
        self._holds, self._card, self.target = holds, lease._card, lease.target
        self.lease, self.lifetime = weakref.ref(lease), lifetime
        #: When to find out whether only a reference cycle keeps the lease.
        self.collect_at = lease._card.bid.began + _FIRST_COLLECTION
        self._body = opened.get()

    def register(self) -> None:
        """Start looking after the lease. It must be complete: from here on anyone may end it."""
        self._holds.all[self] = None
        if self._body is not None:
            self._body[self] = None

    @property
    def abandoned(self) -> bool:
        """Whether the `Lease` has gone, or the statement that took it has ended."""
        return self.lease() is None or (self.lifetime is not None and not self.lifetime())

    def release(self, wait: bool = True) -> None:
        """End the lease, whether or not its `Lease` is still there."""
        if lease := self.lease():
            lease._end(wait)
        elif self._holds.pid == os.getpid():
            self.give_up(wait)
        self.discard()

    def give_up(self, wait: bool) -> None:
        """Stop renewal, and tell the nodes. An interrupt can make this run twice."""
        self._card.strike()
        self._holds.locking.release(self._card.bid, wait)

    def discard(self) -> None:
        """Stop looking after a lease that has ended."""
        self._holds.all.pop(self, None)
        if self._body is not None:
            self._body.pop(self, None)


class Holds:
    """One process's leases on one set of nodes."""

    def __init__(self, locking: Locking) -> None:
        self.locking, self.pid = locking, os.getpid()
        self.all: dict[Hold, None] = {}
        #: Those that `lock()` may enter again, by `caller()` and Redis key.
        self.entered: dict[tuple[Hashable, bytes], Hold] = {}
        self._may_collect_at = 0.0

    def sweep(self) -> None:
        """Release the abandoned leases, and look for those that only a cycle keeps."""
        for name, hold in self.entered.copy().items():
            if hold.abandoned and self.entered.get(name) is hold:
                self.entered.pop(name, None)
        moment, due = now(), []
        for hold in self.all.copy():
            # The second test: it may have been released, and then dropped, since the copy.
            if hold.abandoned and hold in self.all:
                hold.release(wait=False)
                log.warning(
                    "Released the lock on %s: its lease was thrown away, or an interrupt kept "
                    "its holder from releasing it",
                    hold.target,
                )
            elif moment >= hold.collect_at:
                due.append(hold)
        if due and moment >= self._may_collect_at:
            for hold in due:
                age = moment - hold._card.bid.began
                hold.collect_at = moment + min(age, self.locking.settings.ttl)
            self._may_collect_at = math.inf
            spawn(self._collect)  # users' finalizers run in it, and must not delay a renewal

    def _collect(self) -> None:
        """Collect cycles, such as an exception and its frames. An idle process never would."""
        began = now()
        gc.collect()
        self._may_collect_at = began + (now() - began) / _COLLECTING_SHARE
