"""Redis as a broker that redelivers every message that was not acknowledged.

Kombu pops a message and only then records it as unacknowledged, so a worker that is killed in
between loses it before any task code has seen it. That loss must not be taken for the library's,
nor hide one. So a copy of each message is kept until it is acknowledged, and no longer.
"""

import time

from kombu.transport import redis
from kombu.utils.json import dumps, loads

QUEUE = "celery"
_OWED, _BACKLOG = "owed", f"redlock:{{v1}}:backlog:{QUEUE}:messages"


class QoS(redis.QoS):
    def ack(self, delivery_tag):
        self._forget(delivery_tag)
        super().ack(delivery_tag)

    def reject(self, delivery_tag, requeue=False):
        if not requeue:
            self._forget(delivery_tag)
        super().reject(delivery_tag, requeue)

    def _forget(self, tag):
        with self.channel.conn_or_acquire() as client:
            client.hdel(_OWED, tag)


class Channel(redis.Channel):
    QoS = QoS

    def _put(self, queue, message, **_):
        text, tag = dumps(message), message["properties"]["delivery_tag"]
        with self.conn_or_acquire() as client:
            client.pipeline().hset(_OWED, tag, text).lpush(queue, text).execute()


class Transport(redis.Transport):
    Channel = Channel


class Janitor:
    """Does the broker's redelivering, which kombu's workers get round to only every 100 s."""

    def __init__(self, connection):
        self._channel = connection.default_channel
        self._client, self._suspects = self._channel.client, set()
        #: How many messages it has put back: that timed out, and that kombu had dropped.
        self.redelivered = self.recovered = 0

    def backlog(self):
        """Count the messages that no worker has taken."""
        return self._client.llen(QUEUE)

    def is_drained(self):
        return not (any(self._state()) or self._client.exists(_BACKLOG))

    def step(self):
        """Call this about twice a second."""
        qos = self._channel.qos
        overdue = time.time() - qos.visibility_timeout
        for tag in self._client.zrangebyscore(qos.unacked_index_key, 0, overdue):
            qos.restore_by_tag(tag)
            self.redelivered += 1
        queued, unacknowledged, owed = self._state()
        missing = set() if queued else set(owed) - set(unacknowledged)
        # Missing once, a message may be on its way to a worker that is alive.
        for tag in missing & self._suspects:
            if text := self._client.hget(_OWED, tag):
                message = loads(text)
                message["headers"]["redelivered"] = True
                message["properties"]["delivery_info"]["redelivered"] = True
                self._client.rpush(QUEUE, dumps(message))
                self.recovered += 1
        self._suspects = missing - self._suspects

    def _state(self):
        unacknowledged = self._channel.qos.unacked_key
        return self._client.pipeline().llen(QUEUE).hkeys(unacknowledged).hkeys(_OWED).execute()
