"""The side queues of one queue in RabbitMQ. They have well-known names, and are never deleted."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from amqp import NotFound

from ..._base.errors import RedlockError

SIDES = 64
# Each message that a search passes counts as delivered, and RabbitMQ 4 drops one after 20.
_QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}


class SideQueues:
    """They go by their numbers, and are made in that order."""

    def __init__(self, connection: Any, queue: str, *, quorum: bool) -> None:
        self._connection, self._channel, self._queue = connection, connection.default_channel, queue
        self._arguments = _QUORUM if quorum else {"x-queue-type": "classic"}
        #: How many are known to exist.
        self._known = 0

    def name(self, side: int) -> str:
        """Name one."""
        return f"{self._queue}.redlock.{side}"

    def lengths(self) -> list[int]:
        """Count the ready messages of each that exists."""
        channel, lengths = self._connection.channel(), []
        try:
            for side in range(SIDES):
                lengths.append(channel.queue_declare(self.name(side), passive=True).message_count)  # noqa: PERF401
        except NotFound:
            pass
        channel.close()
        self._known = len(lengths)
        return lengths

    def declare(self, last: int) -> None:
        """Make sure of all up to this one. Someone may have deleted some."""
        if last >= self._known:
            for side in range(len(self.lengths()), last + 1):
                self._channel.queue_declare(
                    self.name(side), durable=True, auto_delete=False, arguments=self._arguments
                )
            self._known = max(self._known, last + 1)

    @contextmanager
    def search(self, side: int) -> Iterator[Search]:
        """Go through one's messages. Those that are not kept go back to their places."""
        self.declare(side)
        search = Search(self._channel, self.name(side))
        try:
            yield search
        except RedlockError:  # after any other the connection is closed, which does the same
            search.close()
            raise
        search.close()


class Search:
    """Gets a queue's messages one by one."""

    def __init__(self, channel: Any, queue: str) -> None:
        self._channel, self._queue = channel, queue
        self._passed: list[int] = []

    def __iter__(self) -> Iterator[Any]:
        for raw in itertools.takewhile(
            bool, map(self._channel.basic_get, itertools.repeat(self._queue))
        ):
            self._passed.append(raw.delivery_tag)
            yield self._channel.message_to_python(raw)

    def keep(self, message: Any) -> None:
        """Leave it unacknowledged."""
        self._passed.remove(message.delivery_tag)

    def close(self) -> None:
        """Put the others back."""
        for tag in self._passed:
            self._channel.basic_reject(tag, requeue=True)
