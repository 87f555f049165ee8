"""Getting a target for a block or a direct call: enter what is held, and wait for the rest."""

import math
from functools import partial

from .._base.clock import now
from .._base.operations import Operation
from .._base.threads import caller
from .._quorum.rules import Rule
from . import in_workflow
from .lease import Lease
from .locker import Locker
from .reentry import held_beside, joint, reenter
from .target import Target
from .waiting import TryOnce, acquire


def enter(
    locker: Locker,
    wanted: Target,
    wait: float | None,
    attempt: TryOnce,
    recheck: float = math.inf,
    *,
    on_loop: bool,
) -> Operation[tuple[Lease, bool]]:
    """Return a lease, and whether it was taken for this caller."""
    leases, who, began = locker.leases(), caller(), now()
    workflows = in_workflow.current.get()
    # Only the nodes can tell whether they are the workflow's. Others answer that it has no key.
    lost: list[Rule] = []
    while True:
        target, try_once = wanted, attempt
        if held := held_beside(leases, who, wanted):  # such a lease may have outlived its step
            target = in_workflow.entering(wanted, held)
        elif workflows:
            held = [rule for rule in workflows.rules(locker.settings) if rule not in lost]
            if (target := in_workflow.entering(wanted, held)) is not wanted:
                try_once = partial(in_workflow.checked, workflows, attempt)
        outer, target = reenter(leases, who, target)
        for lease in outer if on_loop else ():
            yield from lease._await_token()
        if outer and not target.rules:
            return joint(wanted, outer), False
        watch = workflows.watch(locker.settings) if workflows else None
        try:
            lease = yield from acquire(locker, target, wait, try_once, recheck, watch, began)
        except in_workflow.Outdated as outdated:
            lost += outdated.args
            continue
        lease._outer = outer
        return lease, True
