"""What a look-up reports, and how the nodes' differing views become one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..owner import Holder
from ..rules import SHARED

#: The kinds of row in `records.lua` that are waiters.
WAITING = (b"w", b"t")
#: No duration that a user may give is as long.
_FOR_EVER = 1e9

type State = Literal["running", "finishing", "stopping", "between steps", "minority"]


@dataclass(frozen=True)
class HolderState:
    """One lease on a key. Durations are seconds."""

    #: Names this one holding of the lock.
    lease_id: str
    #: "finishing": its body has ended. "stopping": it has been told to stop. "minority": too few
    #: nodes show it for it to hold the key, as after a failed attempt or a missed release.
    #: "between steps": it is a workflow, and none of its steps is running.
    state: State
    #: Both are None outside a task, and a direct call has no id.
    task: str | None
    task_id: str | None
    #: The worker's name, or outside a worker the host's.
    worker: str
    pid: int
    held_for: float
    #: Until the key opens, if the lease is neither renewed nor released.
    lease_left: float
    #: None for a reader.
    limit: int | None
    #: How many nodes show it.
    nodes: int


@dataclass(frozen=True)
class RateState:
    """How much of one rate is used."""

    count: int
    #: In seconds.
    period: float
    #: Starts within the last period.
    used: int
    #: Seconds until the next start is allowed.
    opens_in: float


@dataclass(frozen=True)
class PauseState:
    """An order to start nothing on a key."""

    #: The user and host, or the task, that gave it.
    by: str
    #: In seconds. `left` is None if it lasts until it is resumed.
    paused_for: float
    left: float | None


@dataclass(frozen=True)
class PlaceState:
    """A message that keeps a place: an ordered call, or a step of a locked workflow."""

    task: str
    task_id: str
    queue: str
    #: Where it is, such as "in its queue" or "waiting to retry".
    state: str
    #: In seconds, since it was sent.
    age: float


@dataclass(frozen=True)
class KeyState:
    """One lock key. Durations are seconds."""

    key: str
    #: The longest holder first, and those on a minority last.
    holders: tuple[HolderState, ...]
    #: How many wait. Of those that wait in `lock()`, each process shows its two oldest.
    in_line: int
    longest_wait: float
    #: Until `lock_cooldown` allows the next start.
    cooldown_left: float
    rates: tuple[RateState, ...] = ()
    pause: PauseState | None = None
    #: The ordered call that goes first. Only the look-up of a single key gives it.
    first: PlaceState | None = None

    @property
    def held(self) -> bool:
        """Whether anyone holds the key."""
        return bool(standing(self.holders))

    @property
    def in_use(self) -> bool:
        """Whether there is anything to tell of it."""
        return bool(self.holders or self.in_line or self.cooldown_left or self.rates or self.pause)


@dataclass(frozen=True)
class ClaimState:
    """A call of a `lock_unique` task that keeps equal calls from being sent."""

    task: str
    #: What makes calls equal: the filled-in `lock_unique_key`, or a digest of arguments.
    unique_key: str
    task_id: str
    #: "replaced": it has replaced itself with another task.
    state: Literal["publishing", "queued", "replaced"]
    #: In seconds.
    expires_in: float
    #: How many nodes show it.
    nodes: int
    #: Names the message that has the claim.
    nonce: str
    #: Names its app, queue, priority and tenant. Empty for the usual ones.
    scope: str = ""


class Sighting(NamedTuple):
    """One row of a record on one node. Durations are seconds."""

    kind: bytes
    owner: bytes
    age: float
    left: float
    limit: int
    #: For a rate's log.
    used: int = 0
    opens_in: float = 0.0

    @property
    def waits(self) -> bool:
        """Whether it is a place in the line, and not a lease."""
        return self.kind in WAITING

    @property
    def is_backlog(self) -> bool:
        """Whether it is the place that all of a backlog's waiters share."""
        return self.owner.endswith(b" 0")


class Tally(NamedTuple):
    """Who answered a look-up."""

    size: int
    majority: int
    silent: int

    def may_be_majority(self, nodes: int) -> bool:
        """Whether something that this many nodes show could be on a majority."""
        return nodes + self.silent >= self.majority


def key_state(key: str, records: Mapping[str, Sequence[Sighting]], tally: Tally) -> KeyState:
    """Merge all that the nodes show of a key, given its records by their `Rule.key`."""
    lock, cooldown = records[f"lock:{key}"], records.get(f"cooldown:{key}", ())
    waiters = [s for record in records.values() for s in record if s.waits and not s.is_backlog]
    cooling = [seen.left for seen in cooldown if not seen.waits]
    pauses = [seen for seen in lock if seen.kind == b"z"]
    logs = {
        int(name.rpartition("@")[2]) / 1000: max(found, key=lambda seen: seen.used)
        for name, record in records.items()
        if name.startswith("rate:") and (found := [seen for seen in record if seen.kind == b"l"])
    }
    return KeyState(
        key,
        holders(lock, tally),
        in_line=len({seen.owner for seen in waiters}),
        longest_wait=max((seen.age for seen in waiters), default=0.0),
        cooldown_left=max(cooling) if tally.may_be_majority(len(cooling)) and cooling else 0.0,
        rates=tuple(
            RateState(s.limit, period, s.used, s.opens_in) for period, s in sorted(logs.items())
        ),
        pause=_pause(max(pauses, key=lambda seen: seen.left)) if pauses else None,
    )


def _pause(seen: Sighting) -> PauseState:
    who = Holder.of(seen.owner)
    by = str(who) if who.task_id else "@".join(filter(None, (who.task, who.host)))
    return PauseState(by, seen.age, None if seen.left > _FOR_EVER else seen.left)


def holders(record: Iterable[Sighting], tally: Tally) -> tuple[HolderState, ...]:
    """Merge the nodes' rows for each lease."""
    by_owner = defaultdict(list)
    for seen in record:
        if not seen.waits and seen.kind != b"z":
            by_owner[seen.owner].append(seen)
    # A workflow is shown by its running steps, whose owners begin as its own does.
    running = {owner[:12] for owner, seen in by_owner.items() if seen[0].kind != b"k"}
    for owner in [o for o, seen in by_owner.items() if seen[0].kind == b"k" and o[:12] in running]:
        del by_owner[owner]
    merged = (_holder(owner, sightings, tally) for owner, sightings in by_owner.items())
    return tuple(sorted(merged, key=lambda h: (h.state == "minority", -h.held_for)))


def standing(leases: Iterable[HolderState]) -> tuple[HolderState, ...]:
    """Keep the leases that hold their key: those that may be on a majority."""
    return tuple(lease for lease in leases if lease.state != "minority")


def _holder(owner: bytes, sightings: list[Sighting], tally: Tally) -> HolderState:
    who, kinds = Holder.of(owner), [seen.kind for seen in sightings]
    state: State = "running"
    if not tally.may_be_majority(len(sightings)):
        state = "minority"
    elif tally.size - kinds.count(b"x") < tally.majority:  # the rest cannot renew it
        state = "stopping"
    elif b"f" in kinds:
        state = "finishing"
    elif b"k" in kinds:
        state = "between steps"
    # The key opens once a majority of nodes is up and free of the lease.
    spare = tally.size - tally.silent - tally.majority
    lasting = sorted((seen.left for seen in sightings), reverse=True)[: spare + 1]
    return HolderState(
        owner.partition(b" ")[0][:24].decode(),
        state,
        who.task,
        who.task_id,
        who.host,
        who.pid,
        held_for=max(seen.age for seen in sightings),  # a node that was refilled dates it too late
        lease_left=0.0 if b"k" in kinds else lasting[-1],
        limit=None if sightings[0].limit == SHARED else sightings[0].limit,
        nodes=len(sightings),
    )
