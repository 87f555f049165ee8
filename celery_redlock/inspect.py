"""Who holds what, from Python. `celery -A proj redlock` is built on this."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from celery import Celery

from ._base.clock import wall
from ._base.errors import ConfigurationError, LockUnavailable
from ._base.threads import log
from ._celery.backlog import looking
from ._celery.backlog.entry import Line
from ._celery.backlog.looking import QueueState, WaiterState
from ._celery.call import call_name, usual_scope
from ._celery.config import locker_for
from ._celery.context import Context
from ._celery.doctor import Report, examine
from ._celery.task import LockedTask
from ._lease.locker import Locker
from ._lease.target import Target
from ._quorum.claims import Claim, Claims, join_call
from ._quorum.inspection.health import Fault, Finding, Health, NodeHealth
from ._quorum.inspection.lookup import BATCH, Lookup, Pattern
from ._quorum.inspection.states import (
    ClaimState,
    HolderState,
    KeyState,
    PauseState,
    PlaceState,
    RateState,
    standing,
)
from ._quorum.rules import RATE, SHARED, Rule, name_of
from ._redlock import Redlock

__all__ = [
    "CallState",
    "ClaimState",
    "Fault",
    "Finding",
    "HolderState",
    "Inspector",
    "KeyState",
    "NodeHealth",
    "PauseState",
    "PlaceState",
    "QueueState",
    "RateState",
    "Report",
    "WaiterState",
]


@dataclass(frozen=True)
class CallState:
    """What a call of a locked task would meet if it were sent now."""

    #: Whether it would have to wait, or be dropped: one of its keys is full, paused or at its rate.
    locked: bool
    #: Whether an equal call is waiting to start. None without `lock_unique`, which alone tells.
    queued: bool | None
    #: Those who hold any of its keys.
    holders: tuple[HolderState, ...]
    #: The id of the equal call, queued or running, that it would collapse into.
    pending_id: str | None
    #: As the lock nodes show them, without the calls in their backlogs.
    keys: tuple[KeyState, ...]
    claim: ClaimState | None


class Inspector:
    """Looks at the locks of a Celery app or a `Redlock`.

    An answer may be out of date when it arrives, so it is no substitute for taking a lock.
    Look-ups raise `LockUnavailable` unless a majority of nodes answers. In a pattern, `*` stands
    for any text and every other character for itself. Inspectors share their connections.
    """

    def __init__(self, source: Celery | Redlock) -> None:
        self._source = source

    def key(self, key: str) -> KeyState:
        """Describe one key, held or not."""
        self._locker.target(key)  # refuses what no lock could have as its key
        found = self._lookup.find_keys(Pattern(key, exact=True)).get(key, set())
        state = next(self._lookup.keys({key: found}))
        keys = {*found, f"lock:{key}", f"order:{key}", f"cooldown:{key}"}
        state = _with_backlog(state, self._in_broker(looking.lines_of, keys) or [])
        if f"order:{key}" not in found:
            return state
        first = self._in_broker(looking.first_place, key)
        if first and any(holder.task_id == first.task_id for holder in state.holders):
            first = replace(first, state="running")
        return replace(state, first=first)

    def keys(self, pattern: str = "*") -> Iterator[KeyState]:
        """Describe the keys that are in use, in order of name."""
        lookup, wanted = self._lookup, Pattern(pattern)
        found = lookup.find_keys(wanted)
        lines = self._in_broker(looking.lines, wanted.matches) or {}
        states = lookup.keys({name: set() for name in lines} | found)
        states = (_with_backlog(state, lines.get(state.key, [])) for state in states)
        return (state for state in states if state.in_use)

    def backlog(self, pattern: str = "*") -> int:
        """Count the calls that rest in the app's broker until a matching key is free."""
        lines = looking.lines(self._app_context, Pattern(pattern).matches)
        return sum(line.length for each in lines.values() for line in each)

    def waiter(self, task_id: str) -> WaiterState | None:
        """Say what a call waits for, if it rests in a backlog."""
        return looking.waiter(self._app_context, task_id)

    def purge(self, pattern: str) -> int:
        """End the calls that `backlog` counts, as revoked. Return how many there were."""
        return looking.purge(self._app_context, Pattern(pattern).matches)

    def requeue(self) -> int:
        """Move every waiting call back to its queue. Return how many there were."""
        return looking.requeue(self._app_context)

    def skip(self, key: str, task_id: str | None = None) -> PlaceState | None:
        """Let a key's ordered calls go past the first, unless that is another than `task_id`.

        Return the call that was skipped. If it still comes it runs, and holds nobody back.
        """
        context = self._app_context
        for place in context.places.look(f"order:{key}", 1, agreed=True).places[:1]:
            if task_id in (None, place.sent.task_id):
                context.places.skip(f"order:{key}", place.ticket)
                return looking.described(context, place, "skipped")
        return None

    def claims(self, pattern: str = "*", *, exact: bool = False) -> Iterator[ClaimState]:
        """Describe the claims whose task, unique key or `task:unique key` matches.

        With `exact`, even `*` stands for itself. This walks all keys in the nodes' database.
        """
        lookup = self._lookup
        return lookup.claims(lookup.find_claims(Pattern(pattern, exact=exact)))

    def call(self, task: Any, /, *args: Any, **kwargs: Any) -> CallState:
        """Say whether `task(*args, **kwargs)` is locked or queued, and by whom."""
        if not isinstance(task, LockedTask):
            raise ConfigurationError(f"{task!r} is not a task with base=LockedTask")
        lookup, options = self._lookup, task._options
        rules = options.rules(args, kwargs)
        states = {
            name: self._on_nodes(name, *(rule.key for rule in rules if rule.name == name))
            for name in Target(b"", rules).names
        }
        keys = tuple(states.values())
        claim, pending = None, []
        if options.unique:
            # The claim is read first: a run takes its lease before it ends its claim.
            name = call_name(task, args, kwargs, usual_scope(task, args, kwargs, queued=True))
            claim = next(lookup.claims([name]), None)
            pending = [run.task_id for run in lookup.runs(name) if run.state == "running"]
        holders = {h.lease_id: h for key in keys for h in standing(key.holders)}
        return CallState(
            locked=any(_refuses(states[name_of(rule.key) or ""], rule) for rule in rules),
            queued=claim is not None if options.unique else None,
            holders=tuple(holders.values()),
            pending_id=claim.task_id if claim else next(iter(pending), None),
            keys=keys,
            claim=claim,
        )

    def release(self, key: str | KeyState) -> KeyState:
        """Tell a key's holders that they have lost it. Return the key with those that remain.

        A holder learns of it within a sixth of the TTL. The key opens only when the holder
        releases it or its lease runs out. Given a `KeyState`, only the holders in it are told,
        and not one that has taken the key since.
        """
        seen = self._on_nodes(key) if isinstance(key, str) else key
        ids = [holder.lease_id for holder in seen.holders]
        if not ids:
            return seen
        self._lookup.revoke(seen.key, ids)
        state = self._on_nodes(seen.key)
        remaining = tuple(holder for holder in state.holders if holder.lease_id in ids)
        if any(holder.state in ("running", "finishing") for holder in remaining):
            raise LockUnavailable(
                f"Too few nodes were told, so a holder of {seen.key!r} may keep it; try again"
            )
        return replace(state, holders=remaining)

    def clear_claims(self, claims: Iterable[ClaimState]) -> None:
        """End claims, so that equal calls are sent again. A newer claim on a call is left alone."""
        protocol, listed = Claims(self._locker.quorum), list(claims)
        for count, claim in enumerate(listed, 1):
            ours = Claim(
                join_call(claim.task, claim.scope, claim.unique_key), claim.nonce, claim.task_id
            )
            protocol.end(ours, wait=count % BATCH == 0 or count == len(listed))

    def nodes(self) -> tuple[NodeHealth, ...]:
        """Examine each node. This needs no quorum."""
        return Health(self._locker.quorum).nodes

    def doctor(self) -> Report:
        """Examine the nodes and the app's tasks, which it imports. This needs no quorum."""
        app = None if isinstance(self._source, Redlock) else self._source
        return examine(self._locker.quorum, app)

    def queues(self) -> tuple[QueueState, ...]:
        """Describe the backlog of each queue that the app declares or that has one, by name."""
        context = self._app_context
        return () if context.app.conf.task_always_eager else tuple(looking.queues(context))

    def _on_nodes(self, key: str, *more: str) -> KeyState:
        self._locker.target(key)
        return next(self._lookup.keys({key: [f"cooldown:{key}", *more]}))

    def _in_broker[T](self, look: Callable[[Context, Any], T], what: object) -> T | None:
        """Look at the backlogs. A broker that is down must not hide who holds a key."""
        if isinstance(self._source, Redlock) or self._source.conf.task_always_eager:
            return None
        try:
            return look(self._app_context, what)
        except LockUnavailable as error:
            log.warning("Calls that wait are left out. %s", error)
            return None

    @property
    def _app_context(self) -> Context:
        if isinstance(self._source, Redlock):
            raise ConfigurationError("Backlogs are in an app's broker: use Inspector(app)")
        return Context.of(self._source)

    @property
    def _locker(self) -> Locker:
        source = self._source
        return source._locker if isinstance(source, Redlock) else locker_for(source)

    @property
    def _lookup(self) -> Lookup:
        return Lookup.of(self._locker.quorum)


def _with_backlog(key: KeyState, lines: list[Line]) -> KeyState:
    waits = (wall() - line.since / 1e6 for line in lines)
    in_line = key.in_line + sum(line.length for line in lines)
    return replace(key, in_line=in_line, longest_wait=max([key.longest_wait, *waits]))


def _refuses(key: KeyState, rule: Rule) -> bool:
    if key.pause or rule.kind == RATE:
        waits = [rate.opens_in for rate in key.rates] if rule.name else [key.cooldown_left]
        return bool(key.pause) or any(waits)
    limits = [holder.limit for holder in standing(key.holders)]
    if rule.limit == SHARED:
        return any(limits)
    return len(limits) >= min([rule.limit, *(limit or 1 for limit in limits)])
