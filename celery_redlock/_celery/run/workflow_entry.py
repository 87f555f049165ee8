"""The body of the task that takes a workflow's lock, hands it to the workflow and starts that."""

from collections.abc import Mapping, Sequence
from typing import Any

from celery import canvas, signature
from celery.exceptions import Ignore
from celery.result import allow_join_result

from ..._base.chance import new_name
from ..._base.errors import LockLost
from ..._base.rules import Key, Limit, Rate, Shared
from ..._lease.lease import Lease
from ..._quorum.owner import workflow_owner
from ..._quorum.places import Place, Workflow
from ..._quorum.rules import HOLD
from .. import results, steps
from .body import current_lease

NAME = steps.ENTRY
_KINDS = {kind.__name__: kind for kind in (Limit, Rate, Shared)}


def enter(self: Any, /, *args: Any, redlock_keys: Any, redlock_workflow: Any, **kwargs: Any) -> Any:  # noqa: ARG001
    """Start a workflow under its lock."""
    workflow = _given(signature(redlock_workflow, app=self.app), args, kwargs)
    if workflow.task == "celery.chunks":
        workflow = canvas.chunks.from_dict(workflow, app=self.app).group()
    if self.request.is_eager or self.request.called_directly:
        with allow_join_result():
            return workflow.apply().get()
    step = _hand_over(self, current_lease())
    if results.are_shared(self):
        return self.replace(results.with_one_result(workflow))
    if not _ends_in_group(workflow):
        return self.replace(workflow)
    with step.replacement():  # `replace` would make a chord of it, which these backends cannot run
        workflow.delay()
    raise Ignore


def keys_of(redlock_keys: Any) -> list[Key]:
    """Read the keys as `locked` has written them."""
    return [key if isinstance(key, str) else _KINDS[key[0]](*key[1:]) for key in redlock_keys]


def first_steps(workflow: Any) -> list[Any]:
    """List a workflow's parts that get its arguments. An empty list means that it is one task."""
    if workflow.subtask_type not in ("chain", "group", "chord"):
        return []
    part = "header" if workflow.subtask_type == "chord" else "tasks"
    inner = workflow.kwargs[part]
    inner = inner["kwargs"]["tasks"] if isinstance(inner, Mapping) else inner
    workflow.kwargs[part] = tasks = [
        canvas.maybe_signature(task, app=workflow._app) for task in inner
    ]
    return tasks[:1] if workflow.subtask_type == "chain" else tasks


def _given(workflow: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Put the arguments into the first tasks. `replace` would drop or double a chain's own."""
    if workflow.immutable:
        args, kwargs = (), {}
    if workflow.subtask_type in ("chain", "group", "chord"):
        for first in first_steps(workflow):
            _given(first, (*args, *workflow.args), kwargs)
        workflow.args = ()
    else:
        workflow.args, workflow.kwargs = (*args, *workflow.args), {**workflow.kwargs, **kwargs}
    return workflow


def _ends_in_group(workflow: Any) -> bool:
    last = workflow.tasks[-1] if workflow.subtask_type == "chain" else workflow
    return bool(last.get("subtask_type") == "group")


def _hand_over(task: Any, lease: Lease) -> steps.Step:
    context, request, attempt = task._context, task.request, lease._entry.attempt
    step = steps.current.get()
    assert step  # noqa: S101
    if not (rules := [rule for rule in lease.target.rules if rule.kind == HOLD and rule.name]):
        return step
    # The token is a moment by the nodes' clocks too, and dates the workflow's places.
    if not (
        token := lease._token or context.locker.quorum.run(context.locker.locking.fence(attempt))
    ):
        raise LockLost("Too few lock nodes could give the workflow a token")
    owner = workflow_owner(attempt.owner).decode()
    place = Place(
        f"workflow:{owner[:24]}",
        token,
        new_name(6),
        request.id,
        workflow=Workflow(owner, token, rules),
    )
    # It has a place itself, or a first step that ends before the second is sent would end it all.
    step.carried.places.append(place)
    context.places.note("known", [(place, step.carried.sent)])
    context.places.keep(attempt, place)
    lease.check()
    return step
