"""One call of a locked task, and the keys that it takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._base.chance import new_name
from .._base.errors import ConfigurationError
from .._base.rules import MOST_HOLDERS
from .._lease import in_workflow
from .._lease.lease import Lease
from .._lease.target import LONGEST_KEY, Target, strictest
from .._quorum.claims import join_call
from .._quorum.places import Place
from .._quorum.rules import ORDER, STEP, Rule
from .calls.scope import Route
from .declared import DeclaredTask


def call_name(
    task: DeclaredTask, args: Sequence[Any], kwargs: Mapping[str, Any], scope: str
) -> str:
    """Name a call so that equal calls of one task in one scope, and no others, have that name."""
    key = task._options.unique_key(args, kwargs)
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
    also: Sequence[Any] = (),
    places: Sequence[Place] = (),
) -> Target:
    """Return what a run must take: its keys, and those that its options and its places add.

    Args:
        task: The task.
        args: The arguments that it is about to run with.
        kwargs: Likewise.
        call: Its call's name, if equal calls are to collapse into this run.
        message: Its message's name, if a copy of the message may be about.
        also: Further rules.
        places: Those that its message keeps.
    """
    rules = task._options.rules(args, kwargs)
    if also:
        rules = strictest([*rules, *map(Rule.loads, also)])
    if call:
        rules.append(Rule(f"run:{call}", MOST_HOLDERS))
    if message:
        rules.append(Rule(f"message:{message}"))
    return Target(task._context.locker.quorum.root, within(rules, places))


def within(rules: list[Rule], places: Sequence[Place]) -> list[Rule]:
    """Add the rules of these places."""
    if not places:
        return rules
    added = [Rule(place.key, 0, "", ORDER, place.ticket) for place in places if not place.workflow]
    held = held_by_workflows(places)
    return [*(in_workflow.inside(rule, held) for rule in rules), *added, *held]


def held_by_workflows(places: Sequence[Place]) -> list[Rule]:
    """List what the workflows of these places hold, as their steps take it."""
    return [
        rule._replace(kind=STEP, term=place.workflow.owner[:24])
        for place in places
        if place.workflow
        for rule in place.workflow.rules
    ]


def workflow_token(places: Sequence[Place]) -> int:
    """Give the token that the steps of these places' workflows share, or 0."""
    return max((place.workflow.token for place in places if place.workflow), default=0)


def share_token(lease: Lease, places: Sequence[Place]) -> None:
    """Give a step's lease the token of its workflows, where that serves."""
    if places and (token := workflow_token(places)):
        in_workflow.share_token(lease, token)
