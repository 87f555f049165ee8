"""One command on its way to every node."""

from collections.abc import Callable
from typing import Any

#: Given the replies so far, with None for those still out: can the rest change the outcome?
Settled = Callable[[list[Any]], bool]


class Request:
    """Gathers one reply from each node. A node that cannot give one gives an error instead."""

    __slots__ = (
        *("command", "done", "left", "owed_for", "owed_since"),
        *("replies", "sent_at", "settled", "since", "wake"),
    )

    def __init__(
        self, command: bytes, nodes: int, moment: float, settled: Settled | None, owed_since: float
    ) -> None:
        """With no `nodes`, nobody listens for the replies."""
        self.command = command
        #: It is repeated to every node that has been up since then: for a release, since the
        #: lease's first request. `-inf` means every node, and `inf` none.
        self.owed_since = owed_since
        #: For how long, if that is to be more than two TTLs.
        self.owed_for = 0.0
        self.done = not nodes
        #: No vote in `replies` is older than this, so a lease is timed from it.
        self.since = self.sent_at = moment
        if nodes:
            self.replies: list[Any] = [None] * nodes
            self.left, self.settled = nodes, settled
            #: Set by an asker that sleeps while another thread reads for it.
            self.wake: Callable[[Request], object] | None = None

    def answer(self, index: int, reply: Any) -> None:
        """Record a node's reply, unless the asker has stopped listening."""
        if self.done or (replies := self.replies)[index] is not None:
            return
        replies[index] = reply
        self.left -= 1
        if not self.left or (self.settled is not None and self.settled(replies)):
            self.done = True
            if self.wake is not None:
                self.rouse()

    def rouse(self) -> None:
        """Wake the asker, if it sleeps. It may be done twice."""
        if (wake := self.wake) is not None:
            wake(self)
