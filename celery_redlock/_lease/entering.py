"""Getting a target for a block or a direct call: enter what is held, and wait for the rest."""

import math
from functools import partial

from .._base.clock import now
from .._base.errors import LockLost
from .._base.operations import Operation
from .._base.threads import caller
from . import in_workflow
from .lease import Lease
from .locker import Locker
from .reentry import joint, reenter
from .target import Target
from .waiting import acquire


def enter(
    locker: Locker,
    wanted: Target,
    wait: float | None,
    attempt: in_workflow.TryOnce,
    recheck: float = math.inf,
    *,
    on_loop: bool,
) -> Operation[tuple[Lease, bool]]:
    """Return a lease, and whether it was taken for this caller."""
    began = now()
    outer, left = reenter(locker.leases(), caller(), wanted)
    for lease in outer if on_loop else ():
        yield from lease._await_token()
    if outer and not left.rules:
        return joint(wanted, outer), False
    workflows = in_workflow.current.get()
    if not (workflows and (held := workflows.rules(locker.settings))):
        lease = yield from acquire(locker, left, wait, attempt, recheck)
        lease._outer = outer
        return lease, True
    while True:
        target = in_workflow.entering(left, held)
        try_once = attempt if target is left else partial(in_workflow.checked, workflows, attempt)
        watch = workflows.watch()
        try:
            lease = yield from acquire(locker, target, wait, try_once, recheck, watch, began)
        except in_workflow.Outdated as outdated:
            held = [rule for rule in held if not (workflows.is_over or rule in outdated.args)]
            if outdated.args and in_workflow.entering(left, held) is not left:
                # Its owner would name the workflow, and so pass for the hold that was lost.
                raise LockLost(f"The workflow has lost its lock on some of {left}") from None
            continue
        lease._outer = outer
        if target is not left:
            in_workflow.share_token(lease, workflows.token)
        return lease, True
