"""One command on its way to every node."""

import math
from collections.abc import Callable
from typing import Any

from .._base.operations import Wait

#: Given the replies so far, with None for those still out: is the outcome certain?
type Decided = Callable[[list[Any]], bool]
#: As `owed_since`: to every node, however long it has been down.
ALWAYS = -math.inf


class Request(Wait):
    """Gathers one reply from each node. A node that cannot give one gives an error instead."""

    __slots__ = (
        *("_decided", "_left", "_pending", "ahead", "awaited", "command", "owed_for"),
        *("owed_since", "replies", "sent_at", "since", "timeout"),
    )

    def __init__(
        self,
        command: bytes,
        decided: Decided | None = None,
        timeout: float = math.inf,
        *,
        awaited: bool = True,
        owed_since: float = math.inf,
        owed_for: float = 0.0,
        ahead: Request | None = None,
    ) -> None:
        """Describe it.

        Args:
            command: The same bytes go to every node.
            decided: Ends the wait before every node has answered.
            timeout: For the answers, if it is to be less than the node timeout.
            awaited: If false nobody wants the replies, and it is done once it is written.
            owed_since: It is repeated, until it is answered, to each node that has been up since
                then. For a release that is the moment of its acquire.
            owed_for: For how long, if that is to be more than two TTLs.
            ahead: Sent just before it, in the same write. Each node answers that one first, so
                one wait serves for both if `decided` holds out until `ahead.done`.
        """
        self.done, self.until, self.wake = False, math.inf, None
        self.command, self._decided, self.timeout = command, decided, timeout
        self.awaited, self.owed_since, self.owed_for = awaited, owed_since, owed_for
        self.ahead = ahead

    def begin(self, nodes: int, moment: float, pending: dict[Request, None]) -> None:
        """Start the clock. An awaited request stays in `pending` until it is done."""
        #: No vote in `replies` is older than `since`, so a lease is timed from it.
        self.since = self.sent_at = moment
        if self.awaited:
            self.replies: list[Any] = [None] * nodes
            self._left, self._pending = nodes, pending
            pending[self] = None

    def answer(self, index: int, reply: Any) -> None:
        """Record a node's reply, unless it comes too late to matter."""
        if self.done or not self.awaited or (replies := self.replies)[index] is not None:
            return
        replies[index] = reply
        self._left -= 1
        if not self._left or (self._decided is not None and self._decided(replies)):
            self._pending.pop(self, None)
            self.finish()
