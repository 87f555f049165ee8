"""Telling which messages are copies of one another, and when a copy may be about."""

import hashlib
from typing import Any

from ..._base.chance import new_name
from ..._base.clock import now, wall
from ..header import Header, MessageName

#: A worker that has not read for this long may not know that RabbitMQ has given it up.
_UNREAD = 1.0
#: Nor may one whose network has gone silent. RabbitMQ waits for heartbeats for longer than this.
_SILENT = 10.0


def name_of(request: Any, header: Header, queue: str, *, broadcast: bool) -> MessageName:
    """Name a message. An exchange may feed several queues, and each has its own to run."""
    return header.name(
        request.request_dict.get("retries") or 0,
        queue=queue if request.delivery_info["exchange"] else "",
        worker=request.hostname if broadcast else "",
    )


def exposed_at(
    request: Any,
    header: Header,
    transport: str,
    visibility_timeout: float,
    unread: float,
    *,
    placed: bool,
) -> float:
    """Say from when on, by `clock.now`, the broker may have handed out another copy.

    The message may have lain `unread` for that many seconds.
    """
    again = request.delivery_info["redelivered"] or header.since or header.tick
    # A retry is published again if it is not known to have arrived.
    # One with a place is taken back from a worker that has gone silent.
    if (
        again
        or placed
        or request.eta
        or request.task.acks_late
        or request.request_dict.get("retries")
    ):
        return 0.0
    if transport == "redis":
        return now() - unread + visibility_timeout / 2
    # Another transport's timeout may be seconds.
    return now() + _SILENT if transport == "amqp" and unread < _UNREAD else 0.0


def missing_header(
    request: Any, transport: str, queue: str, unread: float, *, broadcast: bool
) -> Header:
    """Make a header for a message that was sent by name."""
    raw = request.message
    # These two tag each delivery anew. kombu's other transports tag a message when it is sent.
    if received := raw.delivery_info.get("sqs_message"):
        return Header(request.id, received["MessageId"])
    if received := raw.delivery_info.get("gcpubsub_message"):
        return Header(request.id, received["message_id"])
    if transport != "amqp":
        return Header(request.id, str(raw.delivery_tag))
    fed = (queue,) if request.delivery_info["exchange"] and not broadcast else ()
    digest = hashlib.sha256(repr((request.eta, raw.body, *fed)).encode()).hexdigest()[:24]
    if request.delivery_info["redelivered"]:
        return Header(request.id, digest, digest=digest)
    return Header(
        request.id, new_name(), digest=digest, arrived=wall() - (unread >= _UNREAD) * unread
    )
