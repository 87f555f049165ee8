"""One call of a locked task, and the keys that it takes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._base.errors import ConfigurationError
from .._lease.target import LONGEST_KEY, MOST_HOLDERS, Target
from .._quorum.locking import drift

if TYPE_CHECKING:
    from .task import LockedTask

#: A body starts a moment after its grant. A cooldown is measured between bodies.
_START_JITTER = 0.02


def call_name(task: "LockedTask", args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Name a call so that equal calls of one task, and no others, have the same name."""
    name = f"{task.name} {task._options.unique_key(args, kwargs).removeprefix(f'{task.name}:')}"
    if len(name) > LONGEST_KEY:
        raise ConfigurationError(f"lock_unique_key may give at most {LONGEST_KEY} characters")
    return name


def target_of(
    task: "LockedTask",
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    call: str = "",
    message: str = "",
) -> Target:
    """Return what a run must hold: its lock keys, and those that its options add.

    Args:
        task: The task.
        args: The arguments that it is about to run with.
        kwargs: Likewise.
        call: Its call's name, if equal calls are to collapse into this run.
        message: Its message's name, if a copy of the message may be about.
    """
    options, context = task._options, task._context
    target = context.locker.target(options.key(args, kwargs), options.limit)
    if call:
        target = target.also(context.key("run", call), MOST_HOLDERS)
    if message:
        target = target.also(context.key("message", message))
    if options.cooldown:
        linger = options.cooldown + drift(options.cooldown) + _START_JITTER
        target = target.also(context.key("cooldown", target.names[0]), linger=linger)
    return target
