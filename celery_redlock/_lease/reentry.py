"""Which leases a caller may enter again."""

from collections.abc import Hashable
from functools import cache

from .._base.errors import ConfigurationError
from .._base.threads import caller, log
from .._quorum.rules import Rule
from . import in_workflow
from .lease import JointLease, Lease
from .leases import Leases
from .locker import Locker
from .nesting import is_inside
from .target import Target, refuse_upgrade


def reenter(leases: Leases, who: Hashable, target: Target) -> tuple[list[Lease], Target]:
    """Return the leases on the target whose blocks the caller is inside, and what is left to take.

    The latest lease comes first.
    """
    if not (leases.entered and any((who, key) in leases.entered for key in target.keys)):
        return [], target
    outer, left = set(), []
    for key, rule in zip(target.keys, target.rules, strict=True):
        lease = _enclosing(leases, who, key)
        if lease is not None and lease.lost:
            lease.check()
        if lease is None or not lease.held:
            left.append(rule)
        else:
            refuse_upgrade(rule, lease.target.enterable[key])
            outer.add(lease)
    for lease in outer:
        if lease._open.kept and lease._token:
            # Its transaction may have stamped the same rows with a later lease's token since.
            mine = (state.lease() for (by, _), state in leases.entered.copy().items() if by == who)
            lease._token = max(each._token for each in (lease, *mine) if each)
    return sorted(outer, key=lambda each: -each._entry.attempt.began), Target(target.root, left)


def joint(target: Target, outer: list[Lease]) -> Lease:
    """Return one lease for a target that these cover."""
    return JointLease(target, outer) if outer[1:] else outer[0]


def refuse_own(locker: Locker, rule: Rule, owner: bytes) -> None:
    """Raise if the owner in the way is the caller itself, through other settings for these nodes.

    No comparison of URLs can show that two names lead to one server. This refusal does.
    """
    if rule.limit != 1:
        return
    key, workflows = locker.quorum.key("lock", rule.name), in_workflow.current.get()
    others = (each.leases.peek() for each in Locker.all() if each is not locker)
    around = (_enclosing(leases, caller(), key) for leases in others if leases)
    if any(lease and lease._entry.attempt.owner == owner for lease in around) or (
        workflows and not workflows.rules(locker.settings) and workflows.include(owner)
    ):
        raise ConfigurationError(
            f"The lock on {rule.name!r} is held here through other settings for the same nodes, so "
            "this would wait for itself. Use one Redlock, or in a task Redlock.for_app(app)"
        )


def _enclosing(leases: Leases, who: Hashable, key: bytes) -> Lease | None:
    state = leases.entered.get((who, key))
    lease: Lease | None = None if state is None or state.abandoned else state.lease()
    if lease is None or (entrances := lease._entrances) is None or is_inside(entrances):
        return lease
    explain_waiting()
    return None


@cache
def explain_waiting() -> None:
    """Say, once, why a thread waits for a key that it has taken itself."""
    log.warning(
        "lock() does not re-enter a key that this thread took in a function that has returned, "
        "in a suspended generator or outside this asyncio task; it waits like any other caller. "
        "That is right in a thread pool. If this thread is to release the key, it waits for itself."
    )
