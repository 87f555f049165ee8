"""The line for a key. It is advisory: losing it costs time, never safety or a waiter."""

from collections.abc import Sequence
from typing import Any

from .._base.chance import new_name
from .._node.request import Request
from .locking import RELEASE
from .votes import Quorum, script

_LINE = script("records", "rates", "turns", "line")
#: A waiter that holds another lease counts as this many seconds older. Only age settles which of
#: two waiters keeps a turn, so such waiters must still differ in it.
HEAD_START = 1e9

#: A lock key, then the waiter's serial, since when it has waited in µs, and its limit.
type Item = tuple[bytes, int, int, int]
#: A node, the serial that it gave a turn to, and the key.
type Turn = tuple[int, int, bytes]


class Line:
    """Makes the requests for one process's places, and reads what the nodes say of them."""

    def __init__(self, quorum: Quorum) -> None:
        self._state = quorum.state_key
        #: Where this process's turns are announced.
        self.channel = b"%broom:%b" % (quorum.root, new_name(8).encode())

    def place(self, serial: int) -> bytes:
        """Name a waiter as the nodes know it."""
        return b"%b %d" % (self.channel, serial)

    def join(self, items: Sequence[Item], *, awaited: bool = False) -> Request:
        """Line up, or stay in line."""
        keys = [self._state, *(item[0] for item in items)]
        numbers = (number for item in items for number in item[1:])
        return Request(_LINE(keys, self.channel, *numbers), awaited=awaited)

    def leave(self, keys: Sequence[bytes], serial: int) -> Request:
        """Give up a place, and with it any turn."""
        return Request(RELEASE((self._state, *keys), self.place(serial)), awaited=False)


def turns_given(items: Sequence[Item], replies: list[Any]) -> list[Turn]:
    """Read the replies to a `join`."""
    return [
        (node, serial, key)
        for node, reply in enumerate(replies)
        if type(reply) is list
        for (key, serial, *_), wait in zip(items, reply, strict=True)
        if wait == 0
    ]


def timed_waits(items: Sequence[Item], replies: list[Any]) -> list[tuple[int, bytes, float]]:
    """List the serial, key and seconds of each item that a rate, pause or workflow holds back."""
    answers = [reply for reply in replies if type(reply) is list]
    return [
        (serial, key, min(waits) / 1000)
        for index, (key, serial, *_) in enumerate(items)
        if (waits := [answer[index] for answer in answers if answer[index] > 0])
    ]


def turn_announced(node: int, message: bytes) -> Turn:
    """Read a message on the channel."""
    serial, _, key = message.partition(b" ")
    return node, int(serial), key
