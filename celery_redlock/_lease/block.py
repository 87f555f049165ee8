"""A `with` or `async with` block that holds a lock, perhaps inside another that holds it."""

import sys
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

from .._base.operations import Operation
from .._base.threads import caller
from .entering import enter
from .lease import Lease
from .leases import Lifetime
from .locker import Locker
from .loss import OnLost, call_on_loss
from .nesting import SUSPENDS, entrances
from .target import Target

#: Who has entered, with which lease, and whether it was taken for that.
type _Visit = tuple[Hashable, Lease, bool]

_ENTER_CONTEXT = ExitStack.enter_context.__code__
#: The modules through which `ExitStack.enter_context` fetches `__exit__`.
_FETCHERS = ("contextlib", "inspect")


class _ExitOfItsOwn:
    """Gives each `with` statement or `ExitStack` its own `__exit__`, and tells `__enter__` of it.

    Both fetch `__exit__` first, and drop it when they end, even if an interrupt kept it from
    running. No traceback refers to it. So the lease is made to last no longer.
    """

    def __get__(self, block: Block | None, _kind: type) -> Callable[..., None]:
        if block is None:
            return partial(_leave, [])
        frame = sys._getframe(1)
        while frame.f_globals.get("__name__") in _FETCHERS and frame.f_back:
            if frame.f_code is _ENTER_CONTEXT:
                break
            frame = frame.f_back
        leave = partial(_leave, [], block)
        block._fetched[_statement(frame)] = weakref.ref(leave)
        return leave


def _statement(frame: FrameType) -> Hashable:
    """Name the `with` statement or the `enter_context` call that this frame is running."""
    return frame.f_code, id(frame), frame.f_code is _ENTER_CONTEXT or frame.f_lineno


class Block:
    """Takes whatever part of the target its caller does not hold yet. Callers may share one."""

    __slots__ = ("_fetched", "_locker", "_on_lost", "_target", "_visits", "_wait")

    def __init__(
        self, locker: Locker, target: Target, wait: float | None, on_lost: OnLost | None
    ) -> None:
        self._locker, self._target, self._wait, self._on_lost = locker, target, wait, on_lost
        self._fetched: dict[Hashable, weakref.ref[partial[None]]] = {}
        #: The visits that have no `__exit__` of their own.
        self._visits: list[_Visit] = []

    def __enter__(self) -> Lease:
        frame, who = sys._getframe().f_back, caller()
        lifetime, visits = self._own_exit(frame) if frame else (None, self._visits)
        lease, fresh = self._locker.quorum.run(self._enter(lifetime, on_loop=False))
        if not fresh:
            visits.append((who, lease, False))
            return lease
        code = frame and frame.f_code
        # Such a statement ends before its function does. So whatever its thread runs meanwhile is
        # inside it, and no cycle can keep it open.
        bounded = bool(
            lifetime and code and not (code.co_flags & SUSPENDS or code is _ENTER_CONTEXT)
        )
        if not bounded:
            lease._entrances = entrances(frame)
        return self._begin(who, lease, visits, bounded)

    if TYPE_CHECKING:

        def __exit__(self, *outcome: Any) -> None: ...

    else:
        __exit__ = _ExitOfItsOwn()

    async def __aenter__(self) -> Lease:
        who, transport = caller(), self._locker.quorum.transport()
        lease, fresh = await transport.run_async(self._enter(None, on_loop=True))
        if not fresh:
            self._visits.append((who, lease, False))
            return lease
        return self._begin(who, lease, self._visits, bounded=True)

    async def __aexit__(self, *outcome: Any) -> None:
        _leave([], self, *outcome)  # it awaits nothing, so no cancellation can cut it short

    def _own_exit(self, frame: FrameType) -> tuple[Lifetime | None, list[_Visit]]:
        """Return the lifetime of the `__exit__` that this frame has fetched, and its visits."""
        reference = self._fetched.pop(_statement(frame), None)
        leave = reference() if reference else None
        return (weakref.ref(leave), leave.args[0]) if leave else (None, self._visits)

    def _enter(self, lifetime: Lifetime | None, *, on_loop: bool) -> Operation[tuple[Lease, bool]]:
        attempt = partial(self._locker.attempt, lifetime=lifetime, on_loop=on_loop)
        return enter(self._locker, self._target, self._wait, attempt, on_loop=on_loop)

    def _begin(self, who: Hashable, lease: Lease, visits: list[_Visit], bounded: bool) -> Lease:
        lease._open.allow(who, bounded=bounded)
        if self._on_lost is not None:
            call_on_loss(lease, self._on_lost)
        visits.append((who, lease, True))
        return lease


def _leave(visits: list[_Visit], block: Block, kind: Any, *outcome: Any) -> None:
    visits = visits or block._visits
    visit = visits[0]
    if len(visits) > 1:
        me = caller()
        visit = [visit, *(other for other in visits.copy() if other[0] == me)][-1]
    visits.remove(visit)
    who, lease, fresh = visit
    if fresh:
        lease._open.forbid(who)
        lease.__exit__(kind, *outcome)
    elif kind is None and (lease.lost or not lease._open.is_allowed(who)):
        lease.check()  # lost, or the block that took it has ended first
