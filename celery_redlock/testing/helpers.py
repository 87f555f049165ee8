"""Putting a locked task in the situations that its tests are about."""

import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from celery import Celery

from .._base.clock import now
from .._base.errors import ConfigurationError, LockTimeout
from .._base.values import Duration
from .._celery import config
from .._celery.call import usual_scope
from .._celery.context import Context
from .._celery.task import LockedTask
from .._lease.lease import Lease
from .._lease.locker import Locker
from .._lease.waiting import acquire
from .._node.settings import Settings
from .._quorum.owner import Holder
from ..inspect import Inspector

_PATIENCE = 30.0


@contextmanager
def isolated(
    app: Celery, nodes: str | Iterable[str], *, ttl: Duration | None = None
) -> Iterator[None]:
    """Keep the app's locks on `nodes`, under a new prefix and with no restart guard.

    It works on an app that has used other nodes already, and holds for this process only.
    """
    ttl = ttl or config.setting(app, "redlock_ttl") or 30
    settings = Settings.parse(nodes, ttl, f"test-{uuid.uuid4().hex}", restart_guard=False)
    before = config._lockers.get(app)
    _use(app, locker := Locker.of(settings))
    try:
        yield
    finally:
        _use(app, before)
        locker.close()


def hold(task: Any, /, *args: Any, **kwargs: Any) -> Lease:
    """Take the lock of `task(*args, **kwargs)` as a rival would, whatever its limits.

    Not even a call in this thread can enter it. Release the lease, or use it in a `with`.
    """
    if not isinstance(task, LockedTask):
        raise ConfigurationError(f"{task!r} is not a task with base=LockedTask")
    locker = task._context.locker
    rules = [rule for rule in task._options.rules(args, kwargs) if rule.name]
    target = locker.target([rule.name for rule in rules])
    if not any(rule.is_held for rule in rules):
        raise ConfigurationError(f"{task.name} has only rates, which nobody holds; pause its key")
    label = Holder.label(
        task.name, "held-by-test", scope=usual_scope(task, args, kwargs, queued=False)
    )
    attempt = partial(locker.attempt, label=label)
    return locker.quorum.run(acquire(locker, target, _PATIENCE, attempt))


def lose(task: Any, /, *args: Any, **kwargs: Any) -> None:
    """Wait until the lock of `task(*args, **kwargs)` is held, and make its holders lose it.

    A holder in this process has lost it on return, and may be the caller. One in another
    process loses it at its next renewal, within a sixth of the TTL.
    """
    inspector, end = Inspector(task.app), now() + _PATIENCE
    while not (call := inspector.call(task, *args, **kwargs)).holders:
        if now() > end:
            raise LockTimeout(
                f"Nobody took the lock of this call of {task.name} in {_PATIENCE:g} s"
            )
        time.sleep(0.01)
    for key in call.keys:
        inspector.release(key)
    ids = tuple(holder.lease_id.encode() for holder in call.holders)
    for entry in task._context.locker.leases().ledger.live():
        if entry.attempt.owner.startswith(ids):
            entry.valid_until = now()


def _use(app: Celery, locker: Locker | None) -> None:
    """Replace what the app and its tasks remember from their first use of a lock."""
    config._lockers.pop(app, None)
    if locker is not None:
        config._lockers[app] = locker
    Context._all.pop(app, None)
    for task in app.tasks.values():
        if isinstance(task, LockedTask) and "_context" in vars(task):
            del task._context
