"""What a worker's main process and the process that runs a task tell each other."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from celery.exceptions import Ignore

from .._lease.target import Target
from .header import Header

#: Where the ticket rides in `request.properties`, which Celery does not pass on to retries.
_PROPERTY = "redlock_ticket"


class Ticket(NamedTuple):
    """Goes with a message to the pool."""

    #: Names the delivery in the main process.
    serial: int
    #: The same for every copy of one message.
    message: str
    header: Header
    #: From this moment on, by `clock.now`, the broker may have handed out another copy.
    exposed_at: float
    #: Its place in the line, if it has waited.
    place: bytes
    #: The hard one, in seconds.
    time_limit: float

    @staticmethod
    def of(request: Any) -> "Ticket | None":
        """Return the request's ticket. Eager calls have none."""
        if (fields := (request.properties or {}).get(_PROPERTY)) is None:
            return None
        serial, message, header, *rest = fields
        return Ticket(serial, message, Header._make(header), *rest)

    def added_to(self, properties: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of a request's properties with the ticket in it."""
        # Plain tuples, since the main process pickles a class by looking it up each time.
        return {**properties, _PROPERTY: (*self[:2], tuple(self.header), *self[3:])}


class Waiting(Ignore):  # type: ignore[misc]
    """The body did not start. The main process keeps the message, unacknowledged."""

    def __init__(
        self,
        target: Target,
        key_index: int,
        outage: str,
        guarded_for: float,
        recheck: bool,
        also: list[str] | None = None,
    ) -> None:
        super().__init__(target, key_index, outage, guarded_for, recheck, also)
        self.also = also
        self.target, self.key_index, self.recheck = target, key_index, recheck
        self.outage, self.guarded_for = outage, guarded_for

    def __str__(self) -> str:
        return f"waiting for the lock on {self.target}"


class Dropped(Ignore):  # type: ignore[misc]
    """The body will not run, and `DuplicateTask` with this text is stored as its result."""


class Repeated(Ignore):  # type: ignore[misc]
    """Another copy of the message has run, and its result stands."""


def unannounced(_serial: int) -> None:
    """Stand in where no worker listens."""


#: Tells the main process that a delivery's body is about to start. The worker sets it.
announce_start: Callable[[int], None] = unannounced
