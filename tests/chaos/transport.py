"""Kombu's Redis transport, with a record of the messages that it owes.

Kombu pops a message and only then records it as unacknowledged, so a kill in between loses it
before any task code has seen it. That loss must not be taken for the library's, nor hide one. So a
copy of each message is kept until it is acknowledged, and no longer.
"""

from kombu.transport import redis
from kombu.utils.json import dumps

OWED = "owed"


class QoS(redis.QoS):
    def ack(self, delivery_tag):
        self._forget(delivery_tag)
        super().ack(delivery_tag)

    def reject(self, delivery_tag, requeue=False):
        if not requeue:
            self._forget(delivery_tag)
        super().reject(delivery_tag, requeue)

    def _forget(self, tag):
        self._remove_from_indices(tag).hdel(OWED, tag).execute()


class Channel(redis.Channel):
    QoS = QoS

    def _put(self, queue, message, **_):
        text, tag = dumps(message), message["properties"]["delivery_tag"]
        key = self._q_for_pri(queue, self._get_message_priority(message, reverse=False))
        with self.conn_or_acquire() as client:
            client.pipeline().hset(OWED, tag, text).lpush(key, text).execute()


class Transport(redis.Transport):
    Channel = Channel
