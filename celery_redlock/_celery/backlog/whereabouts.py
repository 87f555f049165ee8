"""Whether the message that keeps a place is still coming."""

import math
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from ..._quorum.inspection.lookup import Lookup
from ..._quorum.places import Look, Sighting
from ..context import Context
from .base import Store
from .entry import Entry

#: The longest that a worker which has gone silent is remembered. RabbitMQ has noticed by then.
SILENCE = 300.0
#: Workers report the messages that they hold every second.
QUIET = 2.0
#: Longer than the time between two looks, in which a message may have gone back to its queue.
_WELL_AFTER = 15.0
#: After this many in a row that rest in a backlog, no more messages are looked for.
_ENOUGH = 20
#: Begins the name by which a worker reports its broker among its queues. No queue's name does.
TAG = "\n"


class Whereabouts(NamedTuple):
    """Where a message is."""

    state: str
    #: If it was not found: for how many seconds some worker may have had it without saying so.
    missing: float | None = None
    #: If it was fetched, and no worker has reported it for a TTL: the broker's name for it.
    stranded: str | None = None
    fetched: bool = False
    entry: Entry | None = None
    #: If it was not found: how many seconds ago such a worker may last have given it back.
    returned: float = math.inf

    def verdict(self, age: float) -> float | str:
        """Give it as `Places.judge` takes it, `age` seconds after the reports were read."""
        return "fetched" * self.fetched if self.missing is None else self.missing + age


def known_queues(context: Context, address: tuple[str, str]) -> list[str]:
    """Name the app's queues that a message with this exchange and routing key may have gone to."""
    exchange, routing_key = address
    if not exchange:
        return [routing_key]
    # A "#" may stand for no word at all, and so swallow its dot. Too many queues do no harm.
    return [
        name
        for name, queue in context.app.amqp.queues.items()
        if any(
            each.exchange
            and each.exchange.name == exchange
            and (
                each.exchange.type not in ("direct", "topic")
                or fnmatchcase(routing_key, re.sub(r"\.?#\.?|\[", "*", each.routing_key))
            )
            for each in (queue, *queue.bindings)
        )
    ]


def queues_of(context: Context, address: tuple[str, str], look: Look | None = None) -> list[str]:
    """Name those, or else all, with any that a worker reads. The broker may have other bindings."""
    if known := known_queues(context, address):
        return known
    read = (queue for worker in look.workers for queue in worker.queues) if look else ()
    return sorted({*context.app.amqp.queues, *(name for name in read if not name.startswith(TAG))})


def resting(context: Context, store: Store, look: Look, place: Sighting) -> Entry | None:
    """Return the entry of a message that is in a backlog. It has no key while a worker tries it."""
    queues = queues_of(context, place.sent.address, look)
    return next(filter(None, (store.backlog(queue).keeper(place.nonce) for queue in queues)), None)


def locate(context: Context, store: Store | None, look: Look, place: Sighting) -> Whereabouts:
    """Look for a message. When in doubt it is still coming."""
    sent = place.sent
    queues, quiet = queues_of(context, sent.address, look), place.quiet_for
    if place.due_for < 0:
        return Whereabouts("waiting to retry")
    if store is None:
        gone = quiet > context.longest_in_queue
        return Whereabouts("in its queue", 0.0 if gone else None)
    if entry := resting(context, store, look, place):
        return Whereabouts("in the backlog", entry=entry)
    if place.unseen_for < min(QUIET, place.due_for):
        return Whereabouts("in a worker")
    # Its queue has moved past it if one that was sent well after it has come by the same route.
    if look.routes.get(sent.route, quiet) > quiet - _WELL_AFTER and not all(
        map(store.is_empty, queues)
    ):
        return Whereabouts("in its queue")
    ttl = context.locker.settings.ttl
    if (tag := store.unacknowledged(place.nonce)) is not None:
        state = "in a worker" if place.unseen_for < QUIET else "in a dead worker"
        return Whereabouts(state, stranded=tag if place.unseen_for > ttl else None, fetched=True)
    workers = [each for each in look.workers if set(each.queues) & set(queues)]
    if store.shows_unacknowledged:  # then a worker that has gone silent hides nothing
        workers = [each for each in workers if SILENCE - each.remembered_for <= ttl]
    behind = max((each.behind for each in workers), default=0.0)
    ages = (-each.remembered_for for each in look.departed if set(each.queues) & set(queues))
    return Whereabouts("missing", behind, returned=min(ages, default=math.inf) - QUIET)


def locate_closely(
    context: Context,
    store: Store | None,
    look: Look,
    places: Sequence[Sighting],
    names: Sequence[str],
) -> list[Whereabouts]:
    """Look for messages that may be given up, and first rule out what could hide a live one.

    Those are a broker that holds publishes back, a backlog whose index has been lost, and a body
    that holds one of these keys and keeps its worker from reporting.

    It answers for as many of the first as it can and need.
    """
    if store is not None:
        store.check_intake()
        for queue in {
            queue for place in places for queue in queues_of(context, place.sent.address, look)
        }:
            if not store.backlog(queue).repair():
                return []
    keys = Lookup.of(context.locker.quorum).keys(dict.fromkeys(names, ()))
    running = {h.task_id for key in keys for h in key.holders if h.state == "running"}
    found: list[Whereabouts] = []
    for place in places:
        found.append(locate(context, store, look, place))
        if len(found) > _ENOUGH and all(where.entry for where in found[-_ENOUGH:]):
            break
    return [
        Whereabouts("running")
        if where.missing is not None and place.sent.task_id in running
        else where
        for place, where in zip(places, found, strict=False)
    ]
