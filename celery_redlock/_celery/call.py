"""One call of a locked task, and the keys that it takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._base.chance import new_name
from .._base.errors import ConfigurationError
from .._lease.target import LONGEST_KEY, MOST_HOLDERS, Target
from .._quorum.claims import join_call
from .._quorum.locking import drift
from .calls.scope import Route
from .declared import DeclaredTask

#: A body starts a moment after its grant. A cooldown is measured between bodies.
_START_JITTER = 0.02


def call_name(
    task: DeclaredTask, args: Sequence[Any], kwargs: Mapping[str, Any], scope: str
) -> str:
    """Name a call so that equal calls of one task in one scope, and no others, have that name."""
    key = task._options.unique_key(args, kwargs).removeprefix(f"{task.name}:")
    if len(task.name) + len(key) >= LONGEST_KEY:
        raise ConfigurationError(f"lock_unique_key may give at most {LONGEST_KEY} characters")
    return join_call(task.name, scope, key)


def usual_scope(
    task: DeclaredTask, args: Sequence[Any], kwargs: Mapping[str, Any], *, queued: bool
) -> str:
    """Name the scope that the call would have if it were sent from here with no options.

    A priority matters only while it is `queued`.
    """
    scopes, route = task._context.scopes, Route.of_call(task, args, kwargs, {})
    if (tenant := scopes.tenant(None)) is None:
        return new_name()
    return scopes.name(tenant, route.address, route.priority if queued else 0)


def target_of(
    task: DeclaredTask,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    call: str = "",
    message: str = "",
    also: Sequence[str] = (),
) -> Target:
    """Return what a run must hold: its lock keys, and those that its options add.

    Args:
        task: The task.
        args: The arguments that it is about to run with.
        kwargs: Likewise.
        call: Its call's name, if equal calls are to collapse into this run.
        message: Its message's name, if a copy of the message may be about.
        also: Further lock keys.
    """
    options, context = task._options, task._context
    target = context.locker.target(options.key(args, kwargs), options.limit)
    if also:
        target = context.locker.target([*target.names, *also], options.limit)
    if call:
        target = target.also(context.key("run", call), MOST_HOLDERS)
    if message:
        target = target.also(context.key("message", message))
    if options.cooldown:
        linger = options.cooldown + drift(options.cooldown) + _START_JITTER
        target = target.also(context.key("cooldown", target.names[0]), linger=linger)
    return target
