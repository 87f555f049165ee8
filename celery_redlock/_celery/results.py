"""What a task's result backend can tell."""

from contextlib import suppress
from typing import Any

from celery import states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend


def are_shared(task: Any) -> bool:
    """Say whether any process can read the task's results."""
    return not isinstance(task.backend, DisabledBackend | RPCBackend)


def has_ended(task: Any, task_id: str | None) -> bool:
    """Say whether a call has its result. Its worker may have been unable to tell the lock nodes."""
    with suppress(Exception):  # each backend has errors of its own
        if task_id and are_shared(task):
            return task.backend.get_state(task_id) in states.READY_STATES
    return False
