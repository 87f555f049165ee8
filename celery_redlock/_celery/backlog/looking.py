"""What an operator asks of an app's backlogs."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from ..._base.clock import wall
from ..._quorum.inspection.states import PlaceState
from ..._quorum.places import Sighting
from ..._quorum.rules import name_of
from ..context import Context
from . import stores
from .base import Taken
from .entry import Line
from .whereabouts import locate, queues_of

type Matcher = Callable[[str], object]


@dataclass(frozen=True)
class WaiterState:
    """A call that rests in a backlog."""

    task: str
    task_id: str
    queue: str
    #: The key that it waits for.
    key: str
    #: In seconds.
    waited: float
    #: How many of its queue's calls for that key go first.
    ahead: int


@dataclass(frozen=True)
class QueueState:
    """One queue's backlog."""

    queue: str
    #: How many calls rest in it.
    backlog: int
    #: In seconds, among the calls that are first for their keys.
    longest_wait: float


def lines(context: Context, matches: Matcher) -> dict[str, list[Line]]:
    """Describe the waiters for the matching keys, in all queues."""
    found = defaultdict(list)
    with stores.backlogs(context) as backlogs:
        for backlog in backlogs:
            for line in stores.lines(backlog).values():
                if matches(name := _name(line.key)):
                    found[name].append(line)
    return found


def lines_of(context: Context, keys: Collection[str]) -> list[Line]:
    """Describe the waiters for these `Rule.key`s, in all queues."""
    with stores.backlogs(context) as backlogs:
        found = (each.line(key) for each in backlogs for key in keys)
        return [line for line in found if line]


def waiter(context: Context, task_id: str) -> WaiterState | None:
    """Find a call."""
    with stores.backlogs(context) as backlogs:
        for backlog in backlogs:
            if (found := backlog.find(task_id)) and found[1] >= 0:
                entry, ahead = found
                key = _name(entry.key) if _name(entry.key) in entry.names else entry.names[0]
                waited = max(wall() - entry.since, 0)
                return WaiterState(entry.task, task_id, backlog.queue, key, waited, ahead)
    return None


def first_place(context: Context, name: str) -> PlaceState | None:
    """Describe the ordered call that goes first on a key."""
    look = context.places.look(f"order:{name}", 1, agreed=True)
    if not look.places:
        return None
    with stores.opened(context) as store:
        return described(
            context, look.places[0], locate(context, store, look, look.places[0]).state
        )


def described(context: Context, place: Sighting, state: str) -> PlaceState:
    """Describe a place."""
    sent, queues = place.sent, ", ".join(queues_of(context, place.sent.address))
    return PlaceState(sent.task, sent.task_id, queues, state, max(place.due_for, 0.0))


def purge(context: Context, matches: Matcher) -> int:
    """End the waiters for the matching keys, and count them."""
    end = partial(stores.revoke, context)
    with stores.backlogs(context) as backlogs:
        return sum(stores.drain(each, lambda key: matches(_name(key)), end) for each in backlogs)


def requeue(context: Context) -> int:
    """Publish all waiters to their queues again, and count them."""
    options = {**context.app.conf.broker_transport_options, "confirm_publish": True}
    with (
        stores.backlogs(context) as backlogs,
        context.app.connection_for_write(transport_options=options) as connection,
    ):
        producer = connection.Producer(auto_declare=False)

        def publish(queue: str, taken: Taken) -> None:
            taken.stored.publish(producer, queue, mandatory=True)

        return sum(stores.drain(each, bool, publish) for each in backlogs)


def queues(context: Context) -> list[QueueState]:
    """Sum up each queue's backlog, empty ones too."""
    found = []
    with stores.backlogs(context) as backlogs:
        for backlog in backlogs:
            each = stores.lines(backlog).values()
            since = min((line.since / 1e6 for line in each), default=None)
            waited = 0.0 if since is None else max(wall() - since, 0.0)
            found.append(QueueState(backlog.queue, sum(line.length for line in each), waited))
    return found


def _name(key: str) -> str:
    """Turn a backlog's name for a key into the user's. The library's own keep their kind."""
    return name_of(key) or key
