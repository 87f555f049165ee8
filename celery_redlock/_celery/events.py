"""Telling the world: Celery-style signals, and log records with a `redlock` attribute."""

import logging
from types import SimpleNamespace
from typing import Any

from celery.utils.dispatch import Signal

from .._base.threads import log
from .._lease.lease import Lease
from .._quorum.owner import Holder

type Names = tuple[str, ...]


def _signal(name: str, *more: str) -> Signal:
    return Signal(name=name, providing_args={"task_id", "keys", *more})


#: The body is about to start. `waited`: seconds since it first had to wait.
lock_acquired = _signal("lock_acquired", "lease", "waited")
#: An attempt failed and the task waits. `holder`: who has the key, or None.
lock_waiting = _signal("lock_waiting", "holder", "waited")
#: The call was dropped, or collapsed into another. `reason`: the text of `DuplicateTask`.
lock_dropped = _signal("lock_dropped", "reason")
#: The run is over. `held`: seconds.
lock_released = _signal("lock_released", "lease", "held")
#: The lease ended before the body did. `held`: seconds.
lock_lost = _signal("lock_lost", "lease", "held")
#: The message of an ordered call or a workflow's step is gone, and holds its keys back no more.
lock_vanished = _signal("lock_vanished")


def send(signal: Signal, task: Any, task_id: str | None, keys: Names, **more: Any) -> None:
    """Send a signal, if anyone listens."""
    if signal.receivers:
        signal.send(sender=task, task_id=task_id, keys=keys, **more)


def waiting(
    task: Any, task_id: str | None, keys: Names, holder: Holder | None, waited: float
) -> None:
    """Report that a task must wait."""
    _log(logging.DEBUG, "waiting", task, task_id, keys, f"waits for {_listed(keys)}")
    send(lock_waiting, task, task_id, keys, holder=holder, waited=waited)


def dropped(task: Any, task_id: str | None, keys: Names, reason: str) -> str:
    """Report a dropped call, and return the text for its `DuplicateTask`."""
    _log(logging.INFO, "dropped", task, task_id, keys, f"was dropped: {reason}")
    text = f"{task.name}[{task_id}] was dropped: {reason}"
    send(lock_dropped, task, task_id, keys, reason=text)
    return text


def repeated(task: Any, task_id: str) -> None:
    """Report that a copy of a message is skipped."""
    log.info("Task %s[%s] has run already; skipping this copy", task.name, task_id)


def lost(task: Any, task_id: str | None, keys: Names, lease: Lease | None, held: float) -> None:
    """Report a lost lease. A worker's main process has none to show for a child that it lost."""
    _log(logging.WARNING, "lost", task, task_id, keys, f"lost its lock on {_listed(keys)}")
    send(lock_lost, task, task_id, keys, lease=lease, held=held)


def vanished(task: Any, name: str, task_id: str, keys: Names) -> None:
    """Report a place that is given up. The worker that finds it out may not know its `task`."""
    text = f"is gone from the broker, and holds {_listed(keys)} back no more"
    _log(logging.WARNING, "vanished", SimpleNamespace(name=name), task_id, keys, text)
    send(lock_vanished, task or name, task_id, keys)


def _log(level: int, action: str, task: Any, task_id: str | None, keys: Names, text: str) -> None:
    facts = {"action": action, "task": task.name, "task_id": task_id, "keys": keys}
    log.log(level, "Task %s[%s] %s", task.name, task_id, text, extra={"redlock": facts})


def _listed(keys: Names) -> str:
    return ", ".join(map(repr, keys))
