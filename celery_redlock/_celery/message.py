"""One message of a locked task, as a worker's main process and its pool both know it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._base.clock import now
from . import exposure
from .context import Context
from .header import Header, MessageName

#: Where it rides in `request.properties`, which Celery does not pass on to retries.
_PROPERTY = "redlock_message"


class Message(NamedTuple):
    """Goes to the pool with its request."""

    #: Names this delivery of it in the main process.
    serial: int
    name: MessageName
    header: Header
    #: From this moment on, by `clock.now`, the broker may have handed out another copy.
    exposed_at: float
    #: The place in the line that its attempt is made from.
    place: bytes
    #: In seconds.
    time_limit: float
    soft_time_limit: float
    #: Set if it has passed Celery's `rate_limit` without a token. Then it may end, and may not run.
    spared: bool

    @staticmethod
    def of(request: Mapping[str, Any]) -> Message | None:
        """Return the message of a tracer's request. Only a worker's have one."""
        if (fields := (request.get("properties") or {}).get(_PROPERTY)) is None:
            return None
        serial, name, header, *rest = fields
        return Message(serial, MessageName._make(name), Header._make(header), *rest)

    def added_to(self, properties: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of a request's properties with the message in it."""
        # Plain tuples, since the main process pickles a class by looking it up each time.
        return {
            **properties,
            _PROPERTY: (self.serial, tuple(self.name), tuple(self.header), *self[3:]),
        }

    @property
    def exposed(self) -> bool:
        """Whether another copy of it may be about."""
        return now() >= self.exposed_at or exposure.is_exposed(self.serial)

    def end_claim(self, context: Context, *, wait: bool, timeout: float = math.inf) -> None:
        """End its claim. By the header, since in a rolling deploy our options may be older."""
        if self.header.call:
            context.claims.end(self.header.claim, wait=wait, timeout=timeout)
