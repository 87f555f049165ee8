"""Celery-style signals. The sender is the task; all give `task_id` and the tuple `keys`."""

from collections.abc import Sequence
from typing import Any

from celery.utils.dispatch import Signal

#: The body is about to start. `waited`: seconds since it first had to wait.
lock_acquired = Signal(name="lock_acquired", providing_args={"task_id", "keys", "waited"})
#: An attempt failed and the task waits. `holder`: who has the key, or None.
lock_waiting = Signal(name="lock_waiting", providing_args={"task_id", "keys", "holder", "waited"})
#: The call was dropped, or collapsed into another. `reason`: the text of `DuplicateTask`.
lock_dropped = Signal(name="lock_dropped", providing_args={"task_id", "keys", "reason"})
#: The run is over. `held`: seconds.
lock_released = Signal(name="lock_released", providing_args={"task_id", "keys", "held"})
#: The lease ended before the body did. `held`: seconds.
lock_lost = Signal(name="lock_lost", providing_args={"task_id", "keys", "held"})


def send(signal: Signal, task: Any, task_id: str | None, keys: Sequence[str], **more: Any) -> None:
    """Send a signal, if anyone listens."""
    if signal.receivers:
        signal.send(sender=task, task_id=task_id, keys=keys, **more)


def facts(action: str, task: Any, task_id: str | None, keys: Sequence[str]) -> dict[str, Any]:
    """Make a log record's `extra`."""
    return {"redlock": {"action": action, "task": task.name, "task_id": task_id, "keys": keys}}
