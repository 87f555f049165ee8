"""A `with` block that holds a lock, and may sit inside another that holds it already."""

from collections.abc import Hashable
from types import TracebackType

from .._base import forks
from .._base.errors import ConfigurationError
from .._base.threads import caller
from .lease import Lease
from .locker import Locker
from .sentry import OnLost, call_on_loss
from .target import Target
from .waiting import acquire


class Block:
    """Takes whatever part of the target its caller does not hold yet."""

    __slots__ = ("_locker", "_on_lost", "_open", "_target", "_wait")

    def __init__(
        self, locker: Locker, target: Target, wait: float | None, on_lost: OnLost | None
    ) -> None:
        self._locker, self._target, self._wait, self._on_lost = locker, target, wait, on_lost
        #: Who has entered, with which lease, and whether it was taken for that. Threads may
        #: share one block object.
        self._open: list[tuple[Hashable, Lease, bool]] = []

    def __enter__(self) -> Lease:
        locker, target, who = self._locker, self._target, caller()
        if locker.entered:
            outer, target = reenter(locker, who, target)
            if outer is not None and not target.names:
                self._open.append((who, outer, False))
                return outer
        lease = acquire(locker, target, self._wait)
        remember(locker, who, lease)
        self._open.append((who, lease, True))
        if self._on_lost is not None:
            call_on_loss(lease, self._on_lost)
        return lease

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        visits = self._open
        visit = visits[0]
        if len(visits) > 1:
            me = caller()
            visit = [visit, *(other for other in visits.copy() if other[0] == me)][-1]
        visits.remove(visit)
        who, lease, fresh = visit
        if fresh:
            forget(self._locker, who, lease)
            lease.__exit__(kind, error, traceback)
        elif kind is None and (
            lease.lost or (who, lease.target.keys[0]) not in self._locker.entered
        ):
            lease.check()  # lost, or the block that took it has ended first


def reenter(locker: Locker, who: Hashable, target: Target) -> tuple[Lease | None, Target]:
    """Return a lease that the caller has on the target, and what is left to take."""
    forks.notice()
    if not any((who, key) in locker.entered for key in target.keys):
        return None, target
    outer, left = None, []
    for index, key in enumerate(target.keys):
        lease = locker.entered.get((who, key))
        if lease is not None and lease.lost:
            lease.check()
        if lease is None or not lease.held:
            left.append(index)
        elif lease.target.limits[lease.target.keys.index(key)] > target.limits[index]:
            raise ConfigurationError(
                f"The lock on {target} is held here with a larger limit, "
                "so this block would wait for itself"
            )
        else:
            outer = outer or lease
    return outer, Target(
        tuple(target.names[index] for index in left if index < len(target.names)),
        tuple(target.keys[index] for index in left),
        tuple(target.limits[index] for index in left),
        target.linger,
    )


def remember(locker: Locker, who: Hashable, lease: Lease) -> None:
    """Let blocks that `who` opens enter this lease."""
    target = lease.target
    for key in target.keys[: len(target.names)]:
        locker.entered[who, key] = lease


def forget(locker: Locker, who: Hashable, lease: Lease) -> None:
    """Undo `remember`."""
    for key in lease.target.keys:
        if locker.entered.get((who, key)) is lease:
            del locker.entered[who, key]
