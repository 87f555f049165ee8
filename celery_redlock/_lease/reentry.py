"""Which leases a caller may enter again."""

from collections.abc import Hashable
from functools import cache

from .._base.threads import log
from .lease import JointLease, Lease
from .leases import Leases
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
