"""Noticing, in the holder's own process, that a lease has been lost."""

import weakref
from collections.abc import Callable
from functools import partial

from .._base.background import Background
from .._base.clock import now
from .._base.forks import PerProcess
from .._base.threads import outlive, spawn
from .lease import Lease

type OnLost = Callable[[Lease], object]

_LINGER = 30.0


class LossMonitor(Background):
    """A thread that calls an action, once, when its lease is lost."""

    def __init__(self, *, unpatched: bool) -> None:
        super().__init__("loss monitor", _LINGER, unpatched=unpatched)
        self._watched: dict[Callable[[], object], weakref.ref[Lease]] = {}

    def watch(self, lease: Lease, action: Callable[[], object]) -> None:
        """Start watching. A lease that is released or thrown away is forgotten by itself."""
        self._watched[action] = weakref.ref(lease)
        self.start()

    def forget(self, action: Callable[[], object]) -> None:
        """Stop watching. The action may be running already."""
        self._watched.pop(action, None)

    def _is_needed(self) -> bool:
        leases = (reference() for reference in self._watched.copy().values())
        return any(lease and (lease.held or lease.lost) for lease in leases)

    def _step(self) -> None:
        self._sleep(max(self._look() - now(), 0.005))

    def _look(self) -> float:
        """Act on the losses, and say when to look again. No lease is kept until then."""
        # Looking costs time for each lease. With many, only a deadline cuts the pause short.
        due = now() + min(0.05 + len(self._watched) * 2e-4, 2.0)
        for action, reference in self._watched.copy().items():
            lease = reference()
            if lease and lease.held:
                due = min(due, lease._entry.deadline)
            elif self._watched.pop(action, None) and lease and lease.lost:
                outlive(action)
        return due


#: For actions that may touch greenlets, patched locks or users' code.
ordinary = PerProcess(partial(LossMonitor, unpatched=False))
#: For actions that must come on time though a greenlet never yields.
unpatched = PerProcess(partial(LossMonitor, unpatched=True))


def stop_monitors(timeout: float) -> None:
    """End the threads that have nothing to watch."""
    for monitor in filter(None, (ordinary.peek(), unpatched.peek())):
        monitor.stop(timeout)


def call_on_loss(lease: Lease, callback: OnLost) -> None:
    """Call a user's function if the lease is lost, in a thread where it can delay nothing."""
    lease._on_lost, reference = callback, weakref.ref(lease)

    def call() -> None:
        if (lost := reference()) and (on_lost := lost._on_lost):
            spawn(outlive, partial(on_lost, lost), name="on_lost")

    ordinary().watch(lease, call)
