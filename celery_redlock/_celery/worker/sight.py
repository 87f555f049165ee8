"""Which messages a worker can look for. Not to find any other says nothing about it."""

from ..._quorum.places import Look, Sent, Sighting
from ..backlog.base import Store
from ..backlog.whereabouts import TAG, known_queues, resting
from ..context import Context


class Sight:
    """A worker sees the queues that its app knows, in its own broker."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._app, broker = context.origin
        #: Digests of the names by which senders know this broker.
        self._brokers = {broker}
        #: Stands among the queues in this worker's reports.
        self.broker_tag = TAG + broker

    def received(self, sent: Sent) -> None:
        """Hear of a message that has come here, and so was sent to this broker."""
        self._brokers.add(_origin(sent)[1])

    def learn(self, store: Store, look: Look) -> None:
        """Look for these messages, if their sender's name for the broker may be one for ours."""
        for place in look.messages:
            app, broker = _origin(place.sent)
            if app == self._app and broker not in self._brokers:
                if resting(self._context, store, look, place) or store.unacknowledged(place.nonce):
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
        is_read = any(TAG + broker in worker.queues for worker in look.workers)
        return is_here or (app == self._app and not is_read)


def _origin(sent: Sent) -> tuple[str, str]:
    app, broker, *_ = *map(str, sent.origin), "", ""
    return app, broker
