"""Getting a target for a block or a direct call: enter what is held, and wait for the rest."""

import math
from functools import partial

from .._base.operations import Operation
from .._base.threads import caller
from . import in_workflow
from .lease import Lease
from .locker import Locker
from .reentry import joint, reenter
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
    workflows = in_workflow.current.get()
    if workflows and not workflows.use(locker.settings):
        workflows = None
    while True:
        target, try_once = wanted, attempt
        if (
            workflows
            and (target := in_workflow.entering(wanted, held := workflows.rules)) != wanted
        ):
            try_once = partial(in_workflow.checked, workflows, held, attempt)
        outer, target = reenter(locker.leases(), caller(), target)
        for lease in outer if on_loop else ():
            yield from lease._await_token()
        if outer and not target.rules:
            return joint(wanted, outer), False
        try:
            watch = workflows.watch if workflows else None
            lease = yield from acquire(locker, target, wait, try_once, recheck, watch)
        except in_workflow.Outdated:
            continue
        lease._outer = outer
        return lease, True
