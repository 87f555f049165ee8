"""Which messages a worker can look for. Not to find any other says nothing about it."""

from collections.abc import Sequence

from ..._quorum.places import Look, Sent, Sighting
from ..backlog.base import Store
from ..backlog.whereabouts import known_queues, resting
from ..context import Context


class Sight:
    """A worker sees the queues that its app knows, in its own broker."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._app, broker = context.origin
        #: Digests of the names by which senders know this broker.
        self._brokers = {broker}
        #: Stands among the queues in this worker's reports, as a name that no queue has.
        self.broker_tag = _tag(broker)

    def received(self, sent: Sent) -> None:
        """Hear of a message that has come here, and so was sent to this broker."""
        self._brokers.add(_origin(sent)[1])

    def learn(self, store: Store, places: Sequence[Sighting]) -> None:
        """Look for these messages, if their sender's name for the broker may be one for ours."""
        for place in places:
            app, broker = _origin(place.sent)
            if app == self._app and broker not in self._brokers:
                if resting(self._context, store, place) or store.unacknowledged(place.nonce):
                    self.received(place.sent)

    def covers(self, place: Sighting, look: Look) -> bool:
        """Say whether this worker is to look for a message.

        One of its app's that no worker can see falls to it in the end, or it would hold its keys
        back for ever.
        """
        context, sent = self._context, place.sent
        app, broker = _origin(sent)
        is_here = broker in self._brokers
        if is_here and known_queues(context, sent.address):
            return True
        if place.quiet_for < context.longest_in_queue:
            return False
        read = {queue for worker in look.workers for queue in worker.queues}
        if is_here:
            return all(queue in context.app.amqp.queues for queue in read if not _is_tag(queue))
        return app == self._app and _tag(broker) not in read


def _origin(sent: Sent) -> tuple[str, str]:
    app, broker, *_ = *map(str, sent.origin), "", ""
    return app, broker


def _tag(broker: str) -> str:
    return f"\n{broker}"


def _is_tag(queue: str) -> bool:
    return queue.startswith("\n")
