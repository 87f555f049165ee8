"""One message of a locked task, from its arrival until its body starts."""

import hashlib
import itertools
import math
from typing import TYPE_CHECKING, Any

from celery.worker import state

from ..._base.clock import now, wall
from ..._lease.room import Waiter
from ..header import Header
from ..ticket import PROPERTY, Ticket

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
        #: How many children have died while they tried to take its lock.
        self.deaths = 0
        #: Whether every worker got a copy that is its own to run.
        self.broadcast = request.delivery_info["exchange"] in desk.broadcasts

        redelivered = request.delivery_info["redelivered"]
        header = Header.read(self.message.headers, request.id) or self._missing_header()
        self.header = header._replace(ambiguous=False) if redelivered else header
        #: The same for every copy of the message.
        self.name = f"{request.id}:{request.request_dict.get('retries') or 0}:{header.nonce}"
        if self.broadcast:
            self.name += f":{request.hostname}"
        #: From this moment on the broker may have handed out another copy.
        self.exposed_at = math.inf
        if redelivered or request.eta or request.task.acks_late or header.since or header.tick:
            self.exposed_at = 0.0
        elif desk.transport != "amqp":
            self.exposed_at = self.received_at + desk.context.visibility_timeout / 2
        self._issue_ticket()

    def dispatch(self) -> None:
        """Hand the request to the pool again, as Celery's strategy does with a new one."""
        request, consumer = self.request, self.desk.consumer
        if request is None or request.revoked():
            return
        request.time_start = request.worker_pid = None
        self._issue_ticket()
        if bucket := self.bucket:
            consumer._limit_task(request, bucket, 1)
        else:
            state.task_reserved(request)
            consumer.on_task_request(request)

    @property
    def bucket(self) -> Any:
        """The task's rate limit, if it has one."""
        consumer = self.desk.consumer
        return None if consumer.disable_rate_limits else consumer.task_buckets[self.request.type]

    def forget(self) -> None:
        """Break the cycle through which a large message would wait for the collector."""
        self.request = None

    def _issue_ticket(self) -> None:
        ticket = Ticket(self.serial, self.name, self.header, self.exposed_at, self.place)
        fields = self.request.request_dict
        fields["properties"] = {**fields["properties"], PROPERTY: ticket}

    def _missing_header(self) -> Header:
        request = self.request
        if self.desk.transport != "amqp":  # kombu's own transports tag a message when it is sent
            return Header(request.id, str(self.message.delivery_tag))
        content = repr((request.eta, self.message.body)).encode()
        return Header(request.id, hashlib.sha256(content).hexdigest()[:24], ambiguous=True)
