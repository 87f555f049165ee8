"""A message that has waited, and that the worker delivers to itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ..._lease.waiters import KEEPS_FOR
from ..backlog.base import Taken
from ..backlog.stored import Stored

#: "keep" says that its attempt is over and it stays here. The others end the worker's hold on it.
type Settlement = Literal["keep", "acknowledge", "reject", "requeue"]


@dataclass(eq=False)
class Held:
    """Stands in for the channel of such a message."""

    queue: str
    stored: Stored
    #: Tells whoever has the original. Safe from any thread.
    settle: Callable[[Settlement], object]
    #: Set if that is a backlog.
    taken: Taken | None = None
    #: The place in the line that its attempt is made from.
    place: bytes = b""
    #: Set if it has waited in this worker, which is called when its attempt is over.
    leave_line: Callable[[], object] | None = None
    #: As `Waiter.keeps_for` was, when it last waited in this worker.
    keeps_for: float = KEEPS_FOR

    no_ack_consumers: None = None

    @property
    def is_due(self) -> bool:
        """Whether it comes from a backlog for a deadline, and not for its turn."""
        return bool(self.taken and not (self.taken.key or self.leave_line))

    def message(self, accept: Any) -> Any:
        """Make a kombu message of it."""
        return self.stored.message(self, self.queue, accept)

    def give_back(self) -> None:
        """Let go of a message that Celery has not taken in."""
        self.settle("requeue")
        if self.leave_line:
            self.leave_line()

    def basic_ack(self, delivery_tag: object, multiple: bool = False) -> None:  # noqa: ARG002
        """End the message."""
        self.settle("acknowledge")

    def basic_reject(self, delivery_tag: object, requeue: bool = False) -> None:  # noqa: ARG002
        """End the message, or give it back."""
        self.settle("requeue" if requeue else "reject")
