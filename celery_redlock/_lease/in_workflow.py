"""What code that runs as a step of a locked workflow takes for a key that the workflow holds.

It holds the key beside the workflow, and with it a key of the workflow's own. So it takes turns
with the other steps, and never waits for its workflow.
"""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Protocol

from .._base.operations import Operation
from .._node.settings import Settings
from .._quorum.locking import Refusal
from .._quorum.rules import SHARED, Rule
from .lease import Lease
from .target import Target, refuse_upgrade

#: Makes one attempt, from a place in the line or from none.
type TryOnce = Callable[[Target, bytes], Operation[Lease | Refusal]]
#: Looks for a deadlock in one wait that has no time limit. It is told every second of the key that
#: is in the way. It must not block, and may raise.
type Watch = Callable[[Rule], None]


class Workflows(Protocol):
    """Those of one step."""

    @property
    def is_over(self) -> bool:
        """Whether the step has ended, or is another process's."""

    @property
    def token(self) -> int:
        """The one that all their steps have."""

    def rules(self, settings: Settings) -> list[Rule]:
        """List what they hold on those nodes for a running step, the outermost first."""

    def include(self, owner: bytes) -> bool:
        """Say whether an owner is one of theirs, while the step runs."""

    def watch(self) -> Watch:
        """Follow one wait."""


class Outdated(Exception):
    """The step has ended or its workflow lacks the rule in `args`. Its code must ask anew."""


current: ContextVar[Workflows | None] = ContextVar("workflows", default=None)


def inside(rule: Rule, held: Iterable[Rule]) -> Rule:
    """Give what a step takes in place of a rule, where its workflows have these."""
    key, limit = rule.key, rule.limit
    for each in held:
        if each.key == key:
            refuse_upgrade(rule, each.limit)
            key = f"step:{each.term}:{key}"
            if 1 < each.limit < SHARED:  # the workflow has only one of the slots
                limit = 1
    return rule._replace(key=key, limit=limit)


def entering(target: Target, held: Sequence[Rule]) -> Target:
    """Give what a step takes in place of a target."""
    rules = tuple(inside(rule, held) for rule in target.rules)
    beside = (rule for rule in held if rule.name in target.names)
    return target if rules == target.rules else Target(target.root, (*beside, *rules))


def checked(
    workflows: Workflows, attempt: TryOnce, target: Target, place: bytes
) -> Operation[Lease | Refusal]:
    """Attempt what `entering` has given, or raise `Outdated`."""
    outcome = yield from attempt(target, place)
    if not isinstance(outcome, Lease) and outcome.lost:
        raise Outdated(target.rules[outcome.key_index])
    if workflows.is_over:
        if isinstance(outcome, Lease):
            outcome._end(wait=False)
        raise Outdated
    return outcome


def share_token(lease: Lease, token: int) -> None:
    """Give a step its workflow's token, unless it holds a key of its own that needs a later one."""
    if not any(each.target.has_own_key for each in (lease, *lease._outer)):
        lease._token = token
