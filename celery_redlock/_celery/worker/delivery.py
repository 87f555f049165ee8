"""One message of a locked task, from its arrival until it is acknowledged."""

import hashlib
import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..._base.clock import now
from ..._lease.room import Waiter
from ..header import Header
from ..ticket import Ticket

if TYPE_CHECKING:
    from .desk import Desk

_serials = itertools.count(1)


class Delivery:
    """Outlives the Celery `Request`s that are made for its attempts."""

    def __init__(self, desk: "Desk", message: Any, dispatch: Callable[[], object]) -> None:
        self.desk, self.message = desk, message
        #: Hands the message to Celery's strategy, as if it had just arrived.
        self.dispatch = dispatch
        self.serial, self.received_at = next(_serials), now()
        #: The broker connection that it came by. No other can acknowledge it.
        self.session = desk.session
        self.request: Any = None
        self.waiter: Waiter | None = None
        self.place = b""
        #: How many of its turns came while the pool was full.
        self.crowded_out = 0
        #: How many children have died while they tried to take its lock.
        self.deaths = 0

    def describe(self, request: Any) -> Ticket:
        """Take note of a new attempt, and make its ticket."""
        if self.request is None:
            self._identify(request)
        self.request = request
        return Ticket(self.serial, self.name, self.header, self.exposed_at, self.place)

    def forget(self) -> None:
        """Break the cycles through which a large message would wait for the collector."""
        self.request, self.dispatch = None, lambda: None

    @property
    def broadcast(self) -> bool:
        """Whether every worker got a copy that is its own to run."""
        return self.message.delivery_info.get("exchange") in self.desk.broadcasts

    def _identify(self, request: Any) -> None:
        message, desk = self.message, self.desk
        redelivered = request.delivery_info["redelivered"]
        header = Header.read(message.headers, request.id)
        if header is None and desk.transport == "amqp":
            content = repr((request.eta, message.body)).encode()
            digest = hashlib.sha256(content).hexdigest()[:24]
            header = Header(request.id, digest, ambiguous=True)
        elif header is None:  # kombu's own transports tag a message once, when it is published
            header = Header(request.id, str(message.delivery_tag))
        self.header = header._replace(ambiguous=False) if redelivered else header
        self.name = f"{request.id}:{request.request_dict.get('retries') or 0}:{header.nonce}"
        if self.broadcast:
            self.name += f":{request.hostname}"
        self.exposed_at = math.inf
        if redelivered or request.eta or request.task.acks_late or header.since or header.tick:
            self.exposed_at = 0.0
        elif desk.transport != "amqp":
            self.exposed_at = self.received_at + desk.context.visibility_timeout / 2
