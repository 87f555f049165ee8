"""Two things that a worker with unacknowledged messages needs from kombu's Redis transport."""

import queue
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def survive_crash(channel: Any) -> None:
    """Keep kombu from ending the worker when Redis dies while messages are unacknowledged.

    It would restore, acknowledge or reject them through a connection that it has taken apart.
    They stay in Redis, if that kept its data, until their visibility timeout.
    """

    def while_connected(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (
            method(*args, **kwargs) if channel.connection and channel.connection.client else None
        )

    channel.qos.restore_unacked = while_connected(channel.qos.restore_unacked)
    channel.basic_ack = while_connected(channel.basic_ack)
    channel.basic_reject = while_connected(channel.basic_reject)


def finish_fetch(channel: Any) -> None:
    """Wait out a pending BRPOP, which would take a message that nobody is going to read."""
    if channel._in_poll:
        with suppress(queue.Empty):
            channel._brpop_read()
