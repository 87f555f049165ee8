"""Acknowledging locked tasks without a round trip, where the broker is the lock node.

kombu's Redis transport makes the main process wait for each acknowledgement, and that process
is a worker's bottleneck. Ours go on a link to the node. Any that is not confirmed is made again
kombu's way, so this changes how soon the worker goes on, and nothing else.
"""

from collections import deque
from typing import Any

from kombu.transport import redis, virtual

from ..._node.fanout import Fanout
from ..._node.request import Request
from ..._node.script import Script

_ACKNOWLEDGE = Script(__package__, "acknowledge")


class Acknowledger:
    """Serves one broker connection. All but `is_due` runs in the worker's event loop."""

    @classmethod
    def for_consumer(cls, consumer: Any, fanout: Fanout) -> "Acknowledger | None":
        """Make one if the consumer may be reading from the only lock node."""
        channel, broker = consumer.task_consumer.channel, consumer.conninfo
        node, *others = fanout.settings.nodes
        same = {(broker.hostname or "localhost", broker.port or 6379)} <= set(node.endpoints)
        usable = consumer.hub and type(getattr(channel, "qos", None)) is redis.QoS
        return cls(channel, fanout) if usable and same and not others else None

    def __init__(self, channel: Any, fanout: Fanout) -> None:
        self._fanout, self._qos = fanout, (qos := channel.qos)
        names = qos.unacked_key, qos.unacked_index_key
        self._keys = [f"{channel.global_keyprefix}{name}".encode() for name in names]
        #: The tags of locked tasks' messages that are about to be acknowledged.
        self.ours: set[str] = set()
        self._unconfirmed: deque[tuple[Request, str]] = deque()
        #: None until the first one shows whether the node has the broker's database.
        self._works: bool | None = None
        qos.ack = self._acknowledge

    def is_due(self) -> bool:
        """Say whether `confirm` has anything to look at."""
        return bool(self._unconfirmed)

    def confirm(self) -> None:
        """Forget those that the node has confirmed, and repeat those that it has not."""
        unconfirmed = self._unconfirmed
        while unconfirmed and unconfirmed[0][0].done:
            request, tag = unconfirmed[0]
            if not (self._works and isinstance(request.replies[0], int)):
                redis.QoS.ack(self._qos, tag)
            unconfirmed.popleft()

    def close(self) -> None:
        """Finish, before kombu puts back whatever it finds unacknowledged."""
        del self._qos.ack
        for request, _ in self._unconfirmed:
            self._fanout.wait(request)
        self.confirm()

    def _acknowledge(self, tag: str) -> None:
        ours = tag in self.ours
        self.ours.discard(tag)
        if not ours or self._works is False:
            redis.QoS.ack(self._qos, tag)
            return
        request = self._fanout.start(_ACKNOWLEDGE(self._keys, tag))
        self._unconfirmed.append((request, tag))
        virtual.QoS.ack(self._qos, tag)
        if self._works is None:
            self._works = self._fanout.wait(request).replies == [1]
        self.confirm()
