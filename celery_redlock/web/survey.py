"""One look at everything. Pages and metrics are made from it, and not from Redis."""

from collections.abc import Callable
from dataclasses import dataclass

from .._base.clock import now
from .._base.errors import RedlockError
from .._base.threads import log
from .._quorum.inspection.lookup import Pattern
from ..inspect import Finding, HolderState, Inspector, KeyState, NodeHealth, QueueState

#: Seconds for which the doctor's findings stand while no node changes. It imports all tasks.
_FINDINGS_LAST = 60.0
#: How many seconds late a survey may be before the page says so.
_LATE = 10.0


@dataclass(frozen=True)
class Answer[T]:
    """What a look-up gave, or why it gave nothing."""

    value: T | None = None
    error: str | None = None


def attempt[T](look: Callable[[], T]) -> Answer[T]:
    """Run a look-up. Only the library's own errors are known to hold no password."""
    try:
        return Answer(look())
    except RedlockError as error:
        return Answer(error=str(error))
    except Exception as error:  # noqa: BLE001  # the doctor imports the user's modules
        log.exception("A look-up for the page failed")
        return Answer(error=f"The look-up raised {type(error).__name__}. See this server's log.")


@dataclass(frozen=True)
class Totals:
    """Sums over all keys."""

    held: int
    paused: int
    longest_wait: float


@dataclass(frozen=True)
class Survey:
    """Each part fails by itself. Moments are those of `now()`."""

    began: float
    took: float
    #: Seconds from its end to the start of the next.
    rest: float
    #: The busiest first.
    keys: Answer[dict[str, KeyState]]
    totals: Totals | None
    queues: Answer[tuple[QueueState, ...]]
    nodes: tuple[NodeHealth, ...]
    findings: Answer[tuple[Finding, ...]]
    examined: float

    @classmethod
    def take(cls, inspector: Inspector, interval: float, last: Survey | None) -> Survey:
        """Look at the broker and the nodes."""
        began = now()
        queues = attempt(inspector.queues)
        keys = attempt(lambda: {key.key: key for key in sorted(inspector.keys(), key=_idleness)})
        nodes = attempt(inspector.nodes).value or ()
        if last and began - last.examined < _FINDINGS_LAST and _is_steady(last.nodes, nodes):
            findings, examined = last.findings, last.examined
        else:
            findings, examined = attempt(lambda: inspector.doctor().findings), began
        totals = None if keys.value is None else _totals(keys.value)
        took = now() - began
        rest = max(interval, took)  # with many keys, leave Redis alone for half the time
        return cls(began, took, rest, keys, totals, queues, nodes, findings, examined)

    @property
    def age(self) -> float:
        """Seconds since its oldest fact was read."""
        return now() - self.began

    @property
    def is_stale(self) -> bool:
        """Whether the next is long overdue."""
        return self.age > 3 * self.took + self.rest + _LATE

    @property
    def backlog(self) -> int | None:
        """How many calls rest in the broker, if it answered."""
        queues = self.queues.value
        return None if queues is None else sum(queue.backlog for queue in queues)

    @property
    def guarded_for(self) -> float:
        """Seconds until restart guards leave a majority of nodes that may grant a lock."""
        guards = sorted(node.guarded_for for node in self.nodes if node.voting)
        majority = len(self.nodes) // 2 + 1
        return guards[majority - 1] if len(guards) >= majority else 0.0

    def matching(self, query: str) -> list[KeyState]:
        """Find the keys that match a pattern or, without a `*`, contain the text."""
        keys = self.keys.value or {}
        matches = Pattern(query if "*" in query else f"*{query}*").matches
        found = [key for name, key in keys.items() if matches(name) and name != query]
        return [keys[query], *found] if query in keys else found

    def held_by(self, task_id: str) -> list[tuple[KeyState, HolderState]]:
        """Find the keys that a task holds."""
        keys = (self.keys.value or {}).values()
        return [(key, h) for key in keys for h in key.holders if h.task_id == task_id]


def _idleness(key: KeyState) -> tuple[float, ...]:
    held_for = key.holders[0].held_for if key.holders else 0.0
    return -key.in_line, -key.longest_wait, key.pause is None, -held_for


def _totals(keys: dict[str, KeyState]) -> Totals:
    return Totals(
        held=sum(key.held for key in keys.values()),
        paused=sum(key.pause is not None for key in keys.values()),
        longest_wait=max((key.longest_wait for key in keys.values()), default=0.0),
    )


def _is_steady(before: tuple[NodeHealth, ...], after: tuple[NodeHealth, ...]) -> bool:
    old, new = (
        [(n.reachable, n.voting, n.guarded_for, n.refused, n.eviction_policy) for n in nodes]
        for nodes in (before, after)
    )
    return old == new
