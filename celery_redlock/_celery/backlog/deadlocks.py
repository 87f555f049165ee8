"""Finding workflows that wait for themselves.

A workflow holds its keys while its steps wait for others, as nothing else does. A step may wait for
a second workflow, or for an earlier call in a key's order, and either of those for the first's key.
"""

from ..._quorum.inspection.lookup import Lookup
from ..._quorum.places import OWN
from ..._quorum.rules import SHARED
from ..context import Context
from .base import Store
from .entry import Entry
from .whereabouts import resting

_MOST_STEPS = 500
#: One who has been first in line for this long is taken not to give up.
_SETTLED = 5.0


class Search:
    """Follows one workflow's waiting step. Sequences go by their keys."""

    def __init__(self, context: Context, store: Store, workflow: str) -> None:
        self._context, self._store = context, store
        #: Whether each sequence cannot go on until the workflow has ended.
        self._stuck = {workflow: True}
        #: The tokens of the other workflows that cannot.
        self._tokens: list[int] = []

    def must_yield(self, step: Entry, token: int) -> bool:
        """Say whether the step is in a deadlock, and its workflow the youngest there."""
        return self._waits(step) and all(other < token for other in self._tokens)

    def _waits(self, entry: Entry) -> bool:
        if not entry.key:  # a worker has taken it
            return False
        if entry.key.startswith("order:"):
            return self._is_stuck(entry.key)
        holders, first = Lookup.of(self._context.locker.quorum).workflows(entry.key, _SETTLED)
        held = [limit for name, limit in holders.items() if self._is_stuck(f"workflow:{name}")]
        # Nobody passes the first in line, as no reader passes a writer.
        return any(_excludes(held, wanted) for wanted in (entry.limit, first) if wanted)

    def _is_stuck(self, sequence: str) -> bool:
        if sequence not in self._stuck:
            self._stuck[sequence] = False  # a circle that leaves our workflow out is not ours
            count = 1 if sequence.startswith("order:") else _MOST_STEPS
            places = self._context.places.look(sequence, count, agreed=True).places
            entries = (
                resting(self._context, self._store, place) for place in places if place.nonce != OWN
            )
            self._stuck[sequence] = any(map(self._waits, filter(None, entries)))
            if self._stuck[sequence]:
                self._tokens += [place.ticket for place in places if place.nonce == OWN]
        return self._stuck[sequence]


def _excludes(held: list[int], wanted: int) -> bool:
    """Say whether holders with these limits leave no room for a waiter with that one."""
    if any((limit == SHARED) != (wanted == SHARED) for limit in held):
        return True
    return wanted != SHARED and len(held) >= min([wanted, *held])
