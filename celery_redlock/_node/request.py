"""One command on its way to every node."""

import math
from collections.abc import Callable
from typing import Any

#: Given the replies so far, with None for those still out: can the rest change the outcome?
Settled = Callable[[list[Any]], bool]


class Request:
    """Gathers one reply from each node. A node that cannot give one gives an error instead."""

    __slots__ = ("command", "done", "gate", "left", "owed_since", "replies", "settled", "since")

    def __init__(
        self,
        command: bytes,
        nodes: int,
        since: float,
        settled: Settled | None = None,
        owed_since: float = math.inf,
    ) -> None:
        self.command = command
        self.replies: list[Any] = [None] * nodes
        self.left = nodes
        self.settled = settled
        #: No vote in `replies` is older than this, so a lease is timed from it.
        self.since = since
        #: A release is owed to every node that has been up since the lease's first request.
        self.owed_since = owed_since
        self.done = False
        #: A held lock on which the asker sleeps while another thread reads for it.
        self.gate: Any = None

    def answer(self, index: int, reply: Any) -> None:
        """Record a node's reply, unless the asker has stopped listening."""
        if self.done or self.replies[index] is not None:
            return
        self.replies[index] = reply
        self.left -= 1
        if not self.left or (self.settled is not None and self.settled(self.replies)):
            self.done = True
            self.rouse()

    def rouse(self) -> None:
        """Wake the asker, if it sleeps."""
        gate, self.gate = self.gate, None
        if gate is not None:
            gate.release()
