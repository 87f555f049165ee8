"""A `with` block that holds a lock, and may sit inside another that holds it already."""

from collections.abc import Callable, Hashable
from types import TracebackType

from .._base.errors import ConfigurationError
from .lease import Lease
from .locker import Locker, Target, caller


class Block:
    """Takes, with `acquire`, whatever part of the target its caller does not hold yet."""

    __slots__ = ("_acquire", "_locker", "_open", "_target")

    def __init__(self, locker: Locker, target: Target, acquire: Callable[[Target], Lease]) -> None:
        self._locker, self._target, self._acquire = locker, target, acquire
        # By caller, so that threads may share one block object.
        self._open: dict[Hashable, list[tuple[Lease, bool]]] = {}

    def __enter__(self) -> Lease:
        who, target = caller(), self._target
        outer = None
        if self._locker.entered:
            outer, target = reenter(self._locker, who, target)
        fresh = bool(target.names)
        lease = self._acquire(target) if fresh or outer is None else outer
        if fresh:
            remember(self._locker, who, lease)
        self._open.setdefault(who, []).append((lease, fresh))
        return lease

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # A generator may be closed by another thread than the one that entered.
        who = caller()
        if who not in self._open:
            who = next(iter(self._open))
        lease, fresh = self._open[who].pop()
        if not self._open[who]:
            del self._open[who]
        if fresh:
            forget(self._locker, who, lease)
            lease.__exit__(kind, error, traceback)
        elif kind is None and lease.lost:
            lease.check()


def reenter(locker: Locker, who: Hashable, target: Target) -> tuple[Lease | None, Target]:
    """Return a lease that the caller has on the target, and what is left to take."""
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
    for key in lease.target.keys[: len(lease.target.names)]:
        locker.entered[who, key] = lease


def forget(locker: Locker, who: Hashable, lease: Lease) -> None:
    """Undo `remember`."""
    for key in lease.target.keys:
        if locker.entered.get((who, key)) is lease:
            del locker.entered[who, key]
