"""One lock across a whole workflow."""

from typing import Any

from celery import canvas

from .._base.errors import ConfigurationError
from .._base.rules import Key, Limit, Rate, Shared, starts
from .._lease.target import rules_of
from .calls.scope import Route
from .context import Context
from .run.workflow_entry import first_steps
from .task import workflow_task

Context.has_workflows = True


def locked(workflow: Any, key: Key | list[Key], *more: Key) -> Any:
    """Return a signature that runs a signature, chain, group or chord under one lock.

    The lock lasts from the first step to the last, through retries and time in queues. The result
    is the workflow's own, and arguments go to its first step.
    """
    if not isinstance(workflow, canvas.Signature):
        raise ConfigurationError(
            "locked() takes a chain, group, chord or signature, such as task.s(...); "
            f"got {type(workflow).__name__}"
        )
    keys = [*(key if isinstance(key, list | tuple) else [key]), *more]
    rules_of(keys)
    first = workflow = workflow.clone()
    while inner := first_steps(first):
        first = inner[0]
    if workflow.subtask_type == "chain" and not workflow.tasks:
        raise ConfigurationError("locked() needs a chain with at least one task")
    if first.task == "celery.chunks":
        first = canvas.maybe_signature(first.kwargs["task"], app=first.app)
    # It waits where the first step would. That task need not be known here.
    task = first.app.tasks.get(first.task)
    given = {**first.options, **workflow.options}
    options = dict(Route.of_call(task or _ByName(first), first.args, first.kwargs, given).options)
    if queue := options.get("queue"):
        options["queue"] = queue.name
    if exchange := options.get("exchange"):
        options["exchange"] = getattr(exchange, "name", exchange)
    if serializer := given.get("serializer") or getattr(task, "serializer", None):
        options["serializer"] = serializer
    kwargs = {"redlock_keys": [*map(_written, keys)], "redlock_workflow": workflow}
    # The steps' arguments may be ones that their own messages hide.
    hidden = {"argsrepr": "(...)", "kwargsrepr": "{...}"}
    return workflow_task(first.app).signature((), kwargs, **options, **hidden)


class _ByName:
    """As much of a task as routing needs."""

    def __init__(self, signature: Any) -> None:
        self.app, self.name = signature.app, signature.task


def _written(key: Key) -> Any:
    if isinstance(key, Rate):
        return ["Rate", key.key, starts(key.rate)]
    if isinstance(key, Limit):
        return ["Limit", key.key, key.n]
    return ["Shared", key.key] if isinstance(key, Shared) else key
