"""What an operator asks of an app's backlogs."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..._base.clock import wall
from ..context import Context
from . import stores
from .base import Taken
from .entry import Line

Matcher = Callable[[str], object]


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


def lines_of(context: Context, name: str) -> list[Line]:
    """Describe the waiters for one key, in all queues."""
    with stores.backlogs(context) as backlogs:
        found = (each.line(f"{kind}:{name}") for each in backlogs for kind in ("lock", "cooldown"))
        return [line for line in found if line]


def waiter(context: Context, task_id: str) -> WaiterState | None:
    """Find a call."""
    with stores.backlogs(context) as backlogs:
        for backlog in backlogs:
            if found := backlog.find(task_id):
                entry, ahead = found
                key = _name(entry.key) if _name(entry.key) in entry.names else entry.names[0]
                waited = max(wall() - entry.since, 0)
                return WaiterState(entry.task, task_id, backlog.queue, key, waited, ahead)
    return None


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

        return sum(stores.drain(each, bool, partial(publish, each.queue)) for each in backlogs)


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
    kind, _, name = key.partition(":")
    return name if kind in ("lock", "cooldown") else key
