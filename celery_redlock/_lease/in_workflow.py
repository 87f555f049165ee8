"""What code that runs as a step of a locked workflow takes for a key that the workflow holds.

It holds the key beside the workflow, and with it a key of the workflow's own. So it takes turns
with the other steps, and never waits for its workflow.
"""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Protocol

from .._quorum.rules import HOLD, SHARED, STEP, Rule
from .lease import Lease
from .target import Target, refuse_upgrade


class Workflows(Protocol):
    """Those of one step."""

    @property
    def rules(self) -> Sequence[Rule]:
        """What they hold, as `STEP` rules, the outermost first. Empty once the step is over."""

    @property
    def token(self) -> int:
        """The one that all their steps have."""

    def watch(self) -> Callable[[Rule], None]:
        """Make what looks for a deadlock in one wait that has no time limit.

        That is told every second of the key which is in the way. It must not block, and may raise.
        """


current: ContextVar[Workflows | None] = ContextVar("workflows", default=None)


def inside(rule: Rule, held: Iterable[Rule]) -> Rule:
    """Give what a step takes in place of a rule, where its workflows have these."""
    key, limit = rule.key, rule.limit
    for each in held:
        if each.kind == STEP and each.key == key:
            refuse_upgrade(rule, each.limit)
            key = f"step:{each.term}:{key}"
            if 1 < each.limit < SHARED:  # the workflow has only one of the slots
                limit = 1
    return rule._replace(key=key, limit=limit)


def entering(target: Target) -> Target:
    """Give what the caller takes in place of a target."""
    if not (workflows := current.get()):
        return target
    held = workflows.rules
    rules = tuple(inside(rule, held) for rule in target.rules)
    return target if rules == target.rules else Target(target.root, (*held, *rules))


def share_token(lease: Lease, token: int) -> None:
    """Give a step its workflow's token, unless it holds a key of its own that needs a later one."""
    rules = lease.target.rules
    if not any(r.kind == HOLD and r.limit == 1 and r.key.startswith("lock:") for r in rules):
        lease._token = token
