"""Keeping a lease until the Django transactions around its block have ended.

Released any earlier, it would let the next holder read what is about to be overwritten. Django is
never imported here: a program that has not loaded it has no transaction.

`on_commit` would not do. It hears of no rollback, a savepoint's rollback forgets its callbacks,
and an earlier callback that raises skips the rest. So the connection's own `commit`, `rollback`
and `close` are wrapped, on those connections that have had a lease to keep.
"""

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from .._base.threads import caller

if TYPE_CHECKING:
    from .lease import Lease

_WATCH = "_celery_redlock_watch"


def keep(lease: "Lease", release: Callable[[], object] | None = None, strict: bool = True) -> bool:
    """Take over a lease whose block ends inside a transaction, and say whether that is so.

    Until the last such transaction ends, and `release` is called, the caller can enter the lease
    again. If it is lost meanwhile and `strict`, they are rolled back in place of their commit.
    """
    if not ((connections := _in_transaction()) and lease.held and lease._open.is_ours):
        return False
    if not lease.target.enterable:  # rates hold nothing
        return False
    who, state = caller(), lease._open

    def end() -> None:
        lease._open.forbid(who)
        (release or partial(lease._end, wait=False))()

    # It now outlives its block and any task's body around that. If an interrupt keeps `end` from
    # being called, it is swept as abandoned.
    state.lifetime = partial(_any_is_open, [weakref.ref(each) for each in connections])
    if state._body is not None:
        state._body.pop(state, None)
    kept = _Kept(lease, end, strict, len(connections))
    for connection in connections:
        (vars(connection).get(_WATCH) or _Watch(connection)).kept.append(kept)
    lease._entrances, state.kept = None, True
    lease._open.allow(who)
    lease._finish()  # no call may be dropped in favour of work that can still be rolled back
    return True


def patience(ttl: float) -> float | None:
    """Say how long a caller who has set no limit may wait.

    Two transactions that take the same keys in opposite orders wait for each other, where no
    database can see it. So one that keeps a lease gives up after a while.
    """
    watches = (vars(connection).get(_WATCH) for connection in _in_transaction())
    return ttl if any(watch and watch.kept for watch in watches) else None


@dataclass
class _Kept:
    lease: "Lease"
    end: Callable[[], None]
    strict: bool
    #: How many of its transactions are still open.
    transactions: int


class _Watch:
    """The leases that wait for one connection's transaction."""

    def __init__(self, connection: Any) -> None:
        self.kept: list[_Kept] = []
        self._connection = connection
        self._commit, self._rollback = connection.commit, connection.rollback
        self._close = connection.close
        vars(connection).update(
            {_WATCH: self}, commit=self.commit, rollback=self.rollback, close=self.close
        )

    def commit(self) -> None:
        for kept in self.kept:
            if kept.strict and kept.lease.lost:
                self._connection.rollback()
                kept.lease.check()
        self._commit()  # if it fails, Django rolls back or closes
        self._end()

    def rollback(self) -> None:
        self._rollback()
        self._end()

    def close(self) -> None:
        try:
            self._close()
        finally:
            if not _is_open(self._connection):  # an SQLite database in memory is never closed
                self._end()

    def _end(self) -> None:
        while self.kept:
            kept = self.kept.pop()
            kept.transactions -= 1
            if not kept.transactions:
                kept.end()


def _in_transaction() -> list[Any]:
    """List the caller's connections that are inside `atomic()`, and may commit."""
    connections = getattr(sys.modules.get("django.db"), "connections", None)
    if connections is None or not sys.modules["django.conf"].settings.configured:
        return []
    return [
        connection
        for connection in connections.all(initialized_only=True)
        # A `TestCase` never commits, and its transaction lasts for all the tests of its class.
        if connection.in_atomic_block
        and _is_open(connection)
        and not any(block._from_testcase for block in connection.atomic_blocks[:1])
    ]


def _is_open(connection: Any) -> bool:
    closed = connection.connection is None or connection.closed_in_transaction
    return not (closed or connection.autocommit)


def _any_is_open(connections: list[weakref.ref[Any]]) -> bool:
    return any((connection := each()) is not None and _is_open(connection) for each in connections)
