"""Giving an ordered call its places."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._base.chance import new_name
from .._base.clock import now
from .._base.errors import ConfigurationError
from .._quorum.places import Place, Sent
from . import steps
from .calls.scope import Route
from .carried import Carried
from .declared import DeclaredTask


def lacking(
    task: DeclaredTask,
    task_id: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    has: Sequence[Place],
) -> list[Place]:
    """List the places that a call needs beside those it `has`. They have no ticket yet."""
    joined = {place.key.removeprefix("order:") for place in has if not place.workflow}
    # Calls from outside wait for the workflow, so its own steps must not wait for them.
    joined |= {rule.name for place in has if place.workflow for rule in place.workflow.rules}
    return [
        Place(f"order:{name}", 0, new_name(6), task_id, brief)
        for name, brief in task._options.sequences(args, kwargs, joined).items()
    ]


def take(
    task: DeclaredTask,
    task_id: str,
    route: Route,
    wanted: Sequence[Place],
    has: Sequence[Place],
    publish: Callable[[Carried], Any],
    *,
    queued: bool = True,
) -> Any:
    """Take the places, and `publish` the message with them. Raises if no majority gives them.

    Unless it is `queued`, a worker has it already.
    """
    context, began = task._context, now()
    places, quorum = context.places, context.locker.quorum
    sent = Sent(task.name, task_id, *route.address, route.priority, context.origin)
    try:
        # With two tickets, a call could wait on one key for a call that it holds back on another.
        if ticket := next((place.ticket for place in has if not place.workflow), 0):
            wanted = [place._replace(ticket=ticket) for place in wanted]
        else:
            wanted = places.take(wanted, sent, queued=queued)
        # This goes out before the publish and is awaited after it, and so costs no round trip.
        if confirmation := (ticket or quorum.size > 1) and places.confirm(wanted, sent):
            quorum.transport().post(confirmation)
        result = publish(Carried(sent, list(wanted)))
    except BaseException:
        steps.end(context, Carried(sent, list(wanted)))
        raise
    if now() - began > steps.SLOW_PUBLISH:  # a worker may have taken it for lost
        quorum.transport().post(confirmation := places.confirm(wanted, sent))
    if confirmation:
        confirmation.block()
    return result


def refuse_transport(task: DeclaredTask) -> None:
    """Raise unless the broker can show whether a message is still in it."""
    if (transport := task._context.transport) not in ("redis", "amqp", "memory"):
        raise ConfigurationError(
            f"Task {task.name}: lock_ordered needs Redis or RabbitMQ as the broker, not {transport}"
        )
