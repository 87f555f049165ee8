"""Two things that a worker with unacknowledged messages needs from kombu's Redis transport."""

import queue
from contextlib import suppress
from typing import Any


def survive_crash(channel: Any) -> None:
    """Keep kombu from ending the worker when Redis dies while messages are unacknowledged.

    It would try to restore them through a connection that it has already taken apart.
    """
    restore = channel.qos.restore_unacked
    channel.qos.restore_unacked = lambda *args: (
        restore(*args) if channel.connection and channel.connection.client else None
    )


def finish_fetch(channel: Any) -> None:
    """Wait out a pending BRPOP, which would take a message that nobody is going to read."""
    if channel._in_poll:
        with suppress(queue.Empty):
            channel._brpop_read()
