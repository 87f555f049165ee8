"""What the process that runs a task tells the worker's main process."""

from collections.abc import Callable
from typing import NamedTuple

from celery.exceptions import Ignore

from ..._lease.target import Target
from ..._quorum.places import Place
from ..._quorum.rules import Rule


class Wait(NamedTuple):
    """What a message must wait for."""

    target: Target
    #: Which of the target's keys was refused.
    key_index: int = 0
    #: Why the nodes could not vote, and for how long if that is their restart guard.
    outage: str = ""
    guarded_for: float = 0.0
    #: Set if a holder may yet show that the call should be dropped for. No turn would say so.
    recheck: bool = False
    #: For `Header.also`.
    also: list[Rule] | None = None
    #: Set if it made no attempt, because others were refused just now.
    foreseen: bool = False
    #: The places that it must take first.
    lacking: list[Place] | None = None
    #: Set if its keys were free, and only Celery's `rate_limit` holds it back.
    for_token: bool = False


class Waiting(Ignore):  # type: ignore[misc]
    """The body did not start, and the message is not acknowledged. Its argument is the `Wait`."""

    def __str__(self) -> str:
        return f"waiting for the lock on {self.args[0].target}"


class Dropped(Ignore):  # type: ignore[misc]
    """The body will not run, and `DuplicateTask` is stored as its result."""


class Repeated(Ignore):  # type: ignore[misc]
    """Another copy of the message has run, and its result stands."""


def _unannounced(_serial: int) -> None:
    """Stand in where no worker listens."""


#: Tells the main process that the body of the message with this serial is about to start, or with
#: its negative that the message has its lock. The worker sets it.
announce: Callable[[int], None] = _unannounced
