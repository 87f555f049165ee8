"""Which leases a caller may enter again."""

from collections.abc import Hashable
from functools import cache

from .._base.errors import ConfigurationError
from .._base.threads import log
from .._quorum.rules import SHARED, Rule
from .lease import Lease
from .leases import Leases
from .nesting import is_inside
from .target import Target


def reenter(leases: Leases, who: Hashable, target: Target) -> tuple[Lease | None, Target]:
    """Return a lease on the target whose block the caller is inside, and what is left to take."""
    if not (leases.entered and any((who, key) in leases.entered for key in target.keys)):
        return None, target
    outer, left = None, []
    for key, rule in zip(target.keys, target.rules, strict=True):
        lease = _enclosing(leases, who, key)
        if lease is not None and lease.lost:
            lease.check()
        if lease is None or not lease.held:
            left.append(rule)
        else:
            refuse_upgrade(rule, lease.target.enterable[key])
            outer = outer or lease
    if outer is not None and outer._open.kept and outer._token:
        # Its transaction may have stamped the same rows with a later lease's token since.
        mine = (state.lease() for (each, _), state in leases.entered.copy().items() if each == who)
        outer._token = max(lease._token for lease in (outer, *mine) if lease)
    return outer, Target(target.root, left)


def refuse_upgrade(wanted: Rule, held_limit: int) -> None:
    """Raise if a key that the caller holds is wanted on stricter terms."""
    if held_limit > wanted.limit or 1 < held_limit < wanted.limit == SHARED:
        how = "as a reader" if held_limit == SHARED else "beside others"
        raise ConfigurationError(
            f"The lock on {wanted.name!r} is held here {how}, so this would wait for itself"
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
