"""Noticing, in the holder's own process, that a lease has been lost."""

import time
import weakref
from collections.abc import Callable

from .._base import forks
from .._base.clock import now
from .._base.threads import native, outlive, spawn, spawn_native
from .lease import Lease

OnLost = Callable[[Lease], object]


class Sentry:
    """A thread that calls an action, once, when its lease is lost."""

    def __init__(self, *, unpatched: bool) -> None:
        self._unpatched = unpatched
        self._reset()
        forks.on_fork(self._reset)

    def _reset(self) -> None:
        self._watched: dict[Callable[[], object], weakref.ref[Lease]] = {}
        self._started = False

    def watch(self, lease: Lease, action: Callable[[], object]) -> None:
        """Start watching. A lease that is released or thrown away is forgotten by itself."""
        self._watched[action] = weakref.ref(lease)
        if not self._started:
            self._started = True
            (spawn_native if self._unpatched else spawn)(self._run)

    def forget(self, action: Callable[[], object]) -> None:
        """Stop watching. The action may be running already."""
        self._watched.pop(action, None)

    def _run(self) -> None:
        sleep = native("time", "sleep") if self._unpatched else time.sleep
        watched = self._watched
        while watched is self._watched:  # a greenlet outlives a fork
            sleep(max(_look(watched) - now(), 0.005))


def _look(watched: dict[Callable[[], object], weakref.ref[Lease]]) -> float:
    """Act on the losses, and say when to look again. No lease is kept until then."""
    # Looking costs time for each lease. With many, only a deadline cuts the pause short.
    due = now() + min(0.05 + len(watched) * 2e-4, 2.0)
    for action, reference in watched.copy().items():
        lease = reference()
        if lease and lease.held:
            due = min(due, lease._deadline)
        elif watched.pop(action, None) and lease and lease.lost:
            outlive(action)
    return due


#: For actions that may touch greenlets, patched locks or users' code.
ordinary = Sentry(unpatched=False)
#: For actions that must come on time though a greenlet never yields.
unpatched = Sentry(unpatched=True)


def call_on_loss(lease: Lease, callback: OnLost) -> None:
    """Call a user's function if the lease is lost, in a thread where it can delay nothing."""
    lease._on_lost, reference = callback, weakref.ref(lease)

    def call() -> None:
        if (lost := reference()) and (on_lost := lost._on_lost):
            spawn(outlive, lambda: on_lost(lost))

    ordinary.watch(lease, call)
