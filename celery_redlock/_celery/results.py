"""What a task's result backend can tell, and giving a replacement a result to tell of."""

from contextlib import suppress
from typing import Any

from celery import canvas, states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend


def are_shared(task: Any) -> bool:
    """Say whether any process can read the task's results."""
    return not isinstance(task.backend, DisabledBackend | RPCBackend)


def are_private(task: Any) -> bool:
    """Say whether the task's results reach their own caller, and nobody else."""
    return isinstance(task.backend, RPCBackend) and not task.ignore_result


def has_ended(task: Any, task_id: str | None) -> bool:
    """Say whether a call has its result. Its worker may have been unable to tell the lock nodes."""
    with suppress(Exception):  # each backend has errors of its own
        if task_id and are_shared(task):
            return task.backend.get_state(task_id) in states.READY_STATES
    return False


def with_one_result(workflow: Any) -> Any:
    """End each last group with a task that gathers its results. `replace` does so only for some."""
    workflow = canvas.maybe_signature(workflow, app=getattr(workflow, "_app", None))
    if workflow.subtask_type == "group":
        gather = workflow.app.tasks["celery.accumulate"].s(index=0)
        return canvas.chord(workflow, gather, app=workflow.app)
    if workflow.subtask_type == "chord":
        workflow.body = with_one_result(workflow.body)
    elif workflow.subtask_type == "chain" and workflow.tasks:
        workflow.tasks = [*workflow.tasks[:-1], with_one_result(workflow.tasks[-1])]
    return workflow
