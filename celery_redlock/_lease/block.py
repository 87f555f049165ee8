"""A `with` block that holds a lock, and may sit inside another that holds it already."""

import math
import sys
import weakref
from collections.abc import Callable, Hashable
from functools import cache, partial
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from .._base import forks
from .._base.errors import ConfigurationError
from .._base.threads import caller, log
from .hold import Lifetime
from .lease import Lease
from .locker import Locker
from .nesting import SUSPENDS, Entry, entries, is_inside
from .sentry import OnLost, call_on_loss
from .target import Target
from .waiting import acquire

#: Who has entered, with which lease, and whether it was taken for that.
_Visit = tuple[Hashable, Lease, bool]


class _ExitOfItsOwn:
    """Gives each `with` statement its own `__exit__`, and tells `__enter__` of it.

    Python fetches `__exit__` first, and drops it when the statement ends, even if an interrupt
    kept it from running. No traceback refers to it. So the lease is made to last no longer.
    """

    def __get__(self, block: "Block | None", _kind: type) -> Callable[..., None]:
        if block is None:
            return lambda block, *outcome: block._leave([], *outcome)
        visits: list[_Visit] = []
        leave = partial(block._leave, visits)
        if frame := sys._getframe().f_back:
            block._fetched[_line_of(frame)] = weakref.ref(leave)
        return leave


def _line_of(frame: FrameType) -> Hashable:
    return id(frame), id(frame.f_code), frame.f_lineno


class Block:
    """Takes whatever part of the target its caller does not hold yet. Threads may share one."""

    __slots__ = ("_by_hand", "_fetched", "_locker", "_on_lost", "_target", "_wait")

    def __init__(
        self, locker: Locker, target: Target, wait: float | None, on_lost: OnLost | None
    ) -> None:
        self._locker, self._target, self._wait, self._on_lost = locker, target, wait, on_lost
        self._fetched: dict[Hashable, weakref.ref[partial[None]]] = {}
        #: The visits that no `with` statement keeps: an `ExitStack`'s, or a thread pool's.
        self._by_hand: list[_Visit] = []

    def __enter__(self) -> Lease:
        locker, target, who = self._locker, self._target, caller()
        frame = sys._getframe().f_back
        lifetime, visits = self._statement(frame)
        if locker.holds.entered:
            outer, target = reenter(locker, who, target)
            if outer is not None and not target.names:
                visits.append((who, outer, False))
                return outer
        lease = acquire(locker, target, self._wait, lifetime=lifetime)
        if lifetime and frame and not frame.f_code.co_flags & SUSPENDS:
            # The statement ends before its function does, and no cycle can keep it open.
            lease._entries, lease._hold.collect_at = [Entry(frame, frame.f_lasti)], math.inf
        else:
            lease._entries = entries(frame)
        _offer(locker, who, lease)
        if self._on_lost is not None:
            call_on_loss(lease, self._on_lost)
        visits.append((who, lease, True))
        return lease

    if TYPE_CHECKING:

        def __exit__(self, *outcome: Any) -> None: ...

    else:
        __exit__ = _ExitOfItsOwn()

    def _statement(self, frame: FrameType | None) -> tuple[Lifetime | None, list[_Visit]]:
        """Return the lifetime of the `with` statement that is entering, if any, and its visits."""
        lifetime = self._fetched.pop(_line_of(frame), None) if frame else None
        if lifetime and (leave := lifetime()):
            return lifetime, leave.args[0]
        return None, self._by_hand

    def _leave(
        self,
        visits: list[_Visit],
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        visits = visits or self._by_hand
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
            lease.lost or (who, lease.target.keys[0]) not in self._locker.holds.entered
        ):
            lease.check()  # lost, or the block that took it has ended first


def reenter(locker: Locker, who: Hashable, target: Target) -> tuple[Lease | None, Target]:
    """Return a lease on the target whose block the caller is inside, and what is left to take."""
    forks.notice()
    if not any((who, key) in locker.holds.entered for key in target.keys):
        return None, target
    outer, left = None, []
    for index, key in enumerate(target.keys):
        lease = _enclosing(locker, who, key)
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
    """Let any block that `who` opens enter this lease, which a task's run holds and will end."""
    lease._hold.collect_at = math.inf
    _offer(locker, who, lease)


def forget(locker: Locker, who: Hashable, lease: Lease) -> None:
    """Let no further block enter this lease."""
    entered = locker.holds.entered
    for key in lease.target.keys:
        if entered.get((who, key)) is lease._hold:
            entered.pop((who, key), None)


def _offer(locker: Locker, who: Hashable, lease: Lease) -> None:
    target = lease.target
    for key in target.keys[: len(target.names)]:
        locker.holds.entered[who, key] = lease._hold


def _enclosing(locker: Locker, who: Hashable, key: bytes) -> Lease | None:
    hold = locker.holds.entered.get((who, key))
    if hold is None or hold.abandoned or not (lease := hold.lease()):
        return None
    if (outer := lease._entries) is None or is_inside(outer):
        return lease
    _explain_waiting()
    return None


@cache
def _explain_waiting() -> None:
    log.warning(
        "lock() does not re-enter a key that this thread took in a function that has returned, "
        "or in a generator that is suspended; it waits like any other caller. That is right in "
        "a thread pool. If this thread is the one to release the key, it waits for itself."
    )
