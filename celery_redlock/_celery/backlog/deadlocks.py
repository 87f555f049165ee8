"""Finding workflows that wait for themselves.

A workflow holds its keys while its steps wait for others, as nothing else does. A step may wait for
a second workflow, or for an earlier call in a key's order, and either of those for the first's key.
It waits in a backlog, or in its own body.
"""

from collections.abc import Iterable, Iterator

from ..._quorum.inspection.lookup import Lookup
from ..._quorum.places import Look, Place, Sighting
from ..._quorum.rules import SHARED, Rule, name_of
from ..context import Context
from .base import Store
from .whereabouts import QUIET, resting

_MOST_STEPS = 500
#: One who has been first in line for this long is taken not to give up.
_SETTLED = 5.0


def reason(task: str, task_id: str, key: str) -> str:
    """Explain why a step's wait for a `Rule.key` was ended."""
    return (
        f"{task}[{task_id}] waited for {name_of(key)!r} behind a call or workflow that waited "
        f"for this one, in a deadlock. Give locked() {name_of(key)!r} too"
    )


def show_wait(context: Context, places: Iterable[Place], rule: Rule) -> None:
    """Say that the body of the step with these places waits for a key.

    The mark may outlast the wait by `QUIET`. But only the youngest workflow yields, and only after
    waiting for longer than that. So those in the step's way were there when the mark was made.
    """
    for place in places:
        key = context.key("waits", place.nonce)
        context.marks.write(key, f"{rule.limit} {rule.key}", QUIET)


class Search:
    """Follows one workflow's waiting step. Sequences go by their keys."""

    def __init__(self, context: Context, store: Store | None, workflow: str) -> None:
        self._context, self._store = context, store
        #: Whether each sequence cannot go on until the workflow has ended.
        self._stuck = {workflow: True}
        #: The tokens of the other workflows that cannot.
        self._tokens: list[int] = []

    def must_yield(self, key: str, limit: int, token: int) -> bool:
        """Say whether the wait for a key is a deadlock, and the workflow the youngest there."""
        return self._is_blocked(key, limit) and all(other < token for other in self._tokens)

    def _is_blocked(self, key: str, limit: int) -> bool:
        if not key:  # a worker has taken it from the backlog
            return False
        if key.startswith("order:"):
            return self._is_stuck(key)
        holders, first = Lookup.of(self._context.locker.quorum).workflows(key, _SETTLED)
        held = [terms for name, terms in holders.items() if self._is_stuck(f"workflow:{name}")]
        # Nobody passes the first in line, as no reader passes a writer.
        return any(_excludes(held, wanted) for wanted in (limit, first) if wanted)

    def _is_stuck(self, sequence: str) -> bool:
        if sequence not in self._stuck:
            self._stuck[sequence] = False  # a circle that leaves our workflow out is not ours
            count = 1 if sequence.startswith("order:") else _MOST_STEPS
            look = self._context.places.look(sequence, count, agreed=True)
            waits = (wait for place in look.messages for wait in self._waits(look, place))
            self._stuck[sequence] = any(self._is_blocked(*wait) for wait in waits)
            if self._stuck[sequence] and look.own:
                self._tokens.append(look.own.ticket)
        return self._stuck[sequence]

    def _waits(self, look: Look, place: Sighting) -> Iterator[tuple[str, int]]:
        """Give the key that a message waits for, if any, with its limit."""
        context = self._context
        if self._store and (entry := resting(context, self._store, look, place)):
            yield entry.key, entry.limit
            return
        for _, note in context.marks.read(context.key("waits", place.nonce)).marks[:1]:
            limit, _space, key = note.partition(" ")
            yield key, int(limit)


def _excludes(held: list[int], wanted: int) -> bool:
    """Say whether holders with these limits leave no room for a waiter with that one."""
    if any((limit == SHARED) != (wanted == SHARED) for limit in held):
        return True
    return wanted != SHARED and len(held) >= min([wanted, *held])
