"""A message apart from any connection, so that it can be stored, published and delivered again."""

import re
from typing import Any, NamedTuple, Protocol

from kombu.message import Message
from kombu.utils import json

from ..header import Header

# What belongs to one publish or delivery. A FIFO queue would drop a repeated deduplication id.
_SPENT_PROPERTIES = {
    *("delivery_tag", "delivery_info", "body_encoding", "content_type", "content_encoding"),
    *("application_headers", "expiration", "user_id", "MessageDeduplicationId", "DelaySeconds"),
}
# kombu has decompressed the body.
_SPENT_HEADER = re.compile(
    r"redelivered|compression|x-(delivery|acquired)-count|x-(first-|last-)?death.*|redlock_entry"
)


class Channel(Protocol):
    """What a kombu message needs in order to be acknowledged."""

    no_ack_consumers: None

    def basic_ack(self, delivery_tag: object, multiple: bool = False) -> None:
        """End the message."""

    def basic_reject(self, delivery_tag: object, requeue: bool = False) -> None:
        """End the message, or give it back."""


class Stored(NamedTuple):
    """The whole of a message."""

    content_type: str
    content_encoding: str
    headers: dict[str, Any]
    properties: dict[str, Any]
    body: bytes

    @classmethod
    def of(cls, message: Any, header: Header | None = None) -> Stored:
        """Copy a kombu message, perhaps with a new header of ours."""
        headers = {k: v for k, v in message.headers.items() if not _SPENT_HEADER.fullmatch(k)}
        body = message.body
        return cls(
            message.content_type,
            message.content_encoding,
            header.added_to(headers) if header else headers,
            {k: v for k, v in message.properties.items() if k not in _SPENT_PROPERTIES},
            body.encode() if isinstance(body, str) else bytes(body),
        )

    @classmethod
    def loads(cls, data: bytes) -> Stored:
        """Undo `dumps`."""
        described, _, body = data.partition(b"\n")
        return cls._make([*json.loads(described), body])

    def dumps(self) -> bytes:
        """Write it as a line of JSON, and then the body."""
        return b"%b\n%b" % (json.dumps(self[:-1]).encode(), self.body)

    def publish(self, producer: Any, queue: str, **options: Any) -> None:
        """Publish it to the queue itself. An exchange might feed others too."""
        producer.publish(
            self.body,
            exchange="",
            routing_key=queue,
            content_type=self.content_type,
            content_encoding=self.content_encoding,
            **{**self.properties, "headers": dict(self.headers), **options},
        )

    def message(self, channel: Channel, queue: str, accept: Any) -> Any:
        """Make the kombu message that the queue would have delivered."""
        return Message(
            self.body,
            content_type=self.content_type,
            content_encoding=self.content_encoding,
            headers=dict(self.headers),
            properties=dict(self.properties),
            delivery_info={"exchange": "", "routing_key": queue},
            accept=accept,
            channel=channel,
        )
