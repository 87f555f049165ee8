"""One message of a locked task, from its arrival until its body starts."""

import hashlib
import itertools
import math
from typing import TYPE_CHECKING, Any

from celery.worker import state

from ..._base.clock import now, wall
from ..._lease.room import Waiter
from ..._quorum.claims import EXPIRING, QUEUED
from ..header import Header, message_name
from ..ticket import Ticket

if TYPE_CHECKING:
    from .desk import Desk

_serials = itertools.count(1)


class Delivery:
    """What the desk knows of a request."""

    def __init__(self, desk: "Desk", request: Any) -> None:
        self.desk, self.request, self.message = desk, request, request.message
        self.serial, self.received_at = next(_serials), now()
        self.arrival = wall()
        #: The broker connection that it came by. No other can acknowledge it.
        self.session = desk.session
        self.waiter: Waiter | None = None
        self.place = b""
        #: How many of its turns came while the pool was full.
        self.crowded_out = 0
        #: When its claim is next to be prolonged.
        self.claim_due = self.received_at + 0.5
        #: How many children have died while they tried to take its lock.
        self.deaths = 0
        #: Whether every worker got a copy that is its own to run.
        self.broadcast = request.delivery_info["exchange"] in desk.broadcasts

        #: How to publish it to the queue that it came from.
        self.route = desk.parking.route(self.message)

        redelivered = request.delivery_info["redelivered"]
        header = Header.read(self.message.headers, request.id) or self._missing_header()
        self.header = header._replace(ambiguous=False) if redelivered else header
        #: The same for every copy of the message.
        self.name = message_name(request.id, request.request_dict.get("retries") or 0, header.nonce)
        if self.broadcast:
            self.name += f":{request.hostname}"
        #: From this moment on the broker may have handed out another copy.
        self.exposed_at = math.inf
        if redelivered or request.eta or request.task.acks_late or header.since or header.tick:
            self.exposed_at = 0.0
        elif desk.transport == "redis":
            self.exposed_at = self.received_at + desk.context.visibility_timeout / 2
        elif desk.transport != "amqp":  # its timeout is the queue's own, and may be seconds
            self.exposed_at = 0.0
        if header.route:
            request.delivery_info["exchange"], request.delivery_info["routing_key"] = header.route
        self._issue_ticket()
        self.keep_claim(desk.context.locker.settings.ttl)

    def dispatch(self) -> None:
        """Hand the request to the pool again, as Celery's strategy does with a new one."""
        request, consumer = self.request, self.desk.consumer
        if request is None or request.revoked():
            return
        request.time_start = request.worker_pid = None
        self._issue_ticket()
        if bucket := self.bucket:  # at the front: it has waited longer than those in the bucket
            bucket.contents.appendleft((request, 1))
            consumer._schedule_bucket_request(bucket)
        else:
            state.task_reserved(request)
            consumer.on_task_request(request)

    @property
    def bucket(self) -> Any:
        """The task's rate limit, if it has one."""
        consumer = self.desk.consumer
        return None if consumer.disable_rate_limits else consumer.task_buckets[self.request.type]

    def refund(self) -> None:
        """Give back the rate limit's token after an attempt that ran nothing."""
        if bucket := self.bucket:
            bucket._tokens = min(bucket._tokens + 1, bucket.capacity)

    def expose(self) -> None:
        """Note that the broker may hand out another copy."""
        self.exposed_at = 0.0
        self._issue_ticket()

    def keep_claim(self, lasts: float) -> None:
        """Prolong the message's claim, if it has one."""
        if self.header.call and (request := self.request):
            kind = EXPIRING if request.expires else QUEUED
            self.desk.context.claims.keep(self.header.claim, lasts, kind)

    def forget(self) -> None:
        """Break the cycle through which a large message would wait for the collector."""
        self.desk.pending.pop(self.serial, None)
        self.request = None

    def _issue_ticket(self) -> None:
        request, worker = self.request, self.desk.consumer.controller
        limit = request.time_limits[0] or request.task.time_limit or worker.time_limit
        # Celery passes on whatever the sender wrote.
        limit = limit if isinstance(limit, int | float) and limit > 0 else math.inf
        ticket = Ticket(self.serial, self.name, self.header, self.exposed_at, self.place, limit)
        fields = request.request_dict
        fields["properties"] = ticket.added_to(fields["properties"])

    def _missing_header(self) -> Header:
        request = self.request
        # These two tag each delivery anew. kombu's other transports tag a message when it is sent.
        info = self.message.delivery_info
        if received := info.get("sqs_message"):
            return Header(request.id, received["MessageId"])
        if received := info.get("gcpubsub_message"):
            return Header(request.id, received["message_id"])
        if self.desk.transport != "amqp":
            return Header(request.id, str(self.message.delivery_tag))
        content = repr((request.eta, self.message.body)).encode()
        return Header(request.id, hashlib.sha256(content).hexdigest()[:24], ambiguous=True)
