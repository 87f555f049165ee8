"""The lock, for use with or without Celery."""

import inspect
import os
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ._base.errors import ConfigurationError
from ._base.rules import Key
from ._base.values import Duration, seconds
from ._celery.config import locker_for
from ._lease.block import Block
from ._lease.lease import Lease
from ._lease.locker import Locker
from ._lease.loss import OnLost, call_on_loss
from ._lease.waiting import try_acquire
from ._node.settings import Settings
from ._quorum import pauses
from ._quorum.inspection.lookup import Lookup, Pattern
from ._quorum.owner import Holder

if TYPE_CHECKING:
    from celery import Celery

type Keys = Key | Iterable[Key]


class Redlock:
    """Locks on a majority of independent Redis nodes.

    Nothing is connected until first use. Instances with equal settings share their connections,
    and one instance serves any number of threads, greenlets, event loops and forked processes.

    Args:
        nodes: URLs, as a list or one comma-separated string.
        ttl: How long a lease outlives a holder whose host has died. The same for all users of
            a prefix.
        prefix: What every Redis key starts with.
        restart_guard: Whether, or for how long, a node that may have forgotten leases grants
            nothing new.
        node_timeout: How long a node may take to answer: 2 s, or a third of a shorter `ttl`.
        node_options: redis-py connection options for every node, such as `ssl_ca_certs`.
    """

    def __init__(
        self,
        nodes: str | Iterable[str],
        *,
        ttl: Duration = 30,
        prefix: str = "redlock",
        restart_guard: bool | Duration = True,
        node_timeout: Duration | None = None,
        node_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._locker = Locker.of(
            Settings.parse(nodes, ttl, prefix, restart_guard, node_timeout, node_options)
        )

    @classmethod
    def for_app(cls, app: "Celery") -> Redlock:
        """Return the locks that the app's tasks use."""
        locks = cls.__new__(cls)
        locks._locker = locker_for(app)
        return locks

    def __repr__(self) -> str:
        return f"<Redlock on {', '.join(map(str, self._locker.settings.nodes))}>"

    def lock(
        self,
        key: Keys,
        *more: Key,
        wait: Duration | None = None,
        limit: int = 1,
        on_lost: OnLost | None = None,
    ) -> Block:
        """Hold a key, or several all at once, for a `with` or `async with` block.

        Code inside the block may lock the key again, in the same thread, greenlet or asyncio task.

        Args:
            key: A key, a `Limit`, `Rate` or `Shared`, or a list of them.
            more: Further keys.
            wait: How long to wait in line; None waits for ever.
            limit: How many may hold a plain key at once.
            on_lost: Called with the lease, in a thread of its own, if the lease is lost.

        Raises:
            LockTimeout: Someone held the key throughout `wait`.
            LockUnavailable: No majority of nodes voted when `wait` ran out.
            LockLost: On leaving the block, if the lease was lost inside it.
        """
        if on_lost is not None:
            _refuse_coroutine(on_lost)
        patience = None if wait is None else seconds("wait", wait)
        target = self._locker.target((key, *more) if more else key, limit)
        return Block(self._locker, target, patience, on_lost)

    def try_lock(
        self, key: Keys, *more: Key, limit: int = 1, on_lost: OnLost | None = None
    ) -> Lease | None:
        """Return a lease, or None if anyone holds the key, the caller included.

        Keep the lease for as long as you need the key: one that nothing refers to is released.

        Raises:
            LockUnavailable: No majority of nodes voted.
        """
        _refuse_coroutine(on_lost)
        locker, target = self._locker, self._locker.target((key, *more) if more else key, limit)
        lease = locker.quorum.run(try_acquire(locker, target))
        if lease is not None and on_lost is not None:
            call_on_loss(lease, on_lost)
        return lease

    def pause(self, key: str, duration: Duration | None = None) -> None:
        """Grant the key to nobody, on any terms, for `duration` or until it is resumed.

        Its holders go on. Of two pauses the longer stands.

        Raises:
            LockUnavailable: No majority of nodes answered.
        """
        lasts = None if duration is None else seconds("A pause", duration)
        quorum, task = self._locker.quorum, getattr(sys.modules.get("celery"), "current_task", None)
        label = (
            Holder.label(task.name, task.request.id)
            if task
            else Holder.label(os.environ.get("USER"))
        )
        quorum.run(pauses.pause(quorum, self._locker.target(key).names[0], label, lasts))

    def resume(self, key: str) -> bool:
        """End a key's pause. Say whether there was one.

        Raises:
            LockUnavailable: No majority of nodes answered.
        """
        quorum, name = self._locker.quorum, self._locker.target(key).names[0]
        keys = Lookup.of(quorum).find_keys(Pattern(name, exact=True)).get(name, ())
        rates = [
            quorum.root + each.encode(errors="surrogatepass")
            for each in keys
            if each != f"lock:{name}"
        ]
        return quorum.run(pauses.resume(quorum, name, rates))

    def close(self) -> None:
        """Finish sending releases, close this process's connections and end its threads.

        It ends no lease and no wait: while an instance with equal settings has any, the
        connections stay. Using the instance again opens new ones.
        """
        self._locker.close()
        Lookup.of(self._locker.quorum).close()


def _refuse_coroutine(on_lost: OnLost | None) -> None:
    if inspect.iscoroutinefunction(on_lost):
        raise ConfigurationError("on_lost is called in a thread, so it cannot be an async function")
