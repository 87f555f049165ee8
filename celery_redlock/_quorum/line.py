"""The line for a key. It is advisory: losing it costs time, never safety or a waiter."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .._base.chance import new_name
from .._node.fanout import Fanout
from .._node.request import Request
from .._node.script import pack
from .locking import RELEASE
from .votes import Quorum, script

_LINE = script("records", "line")
_PING = pack((b"PING",))

#: A lock key, then the waiter's serial, since when it has waited in µs, and its limit.
Item = tuple[bytes, int, int, int]
#: A node, the serial that it gave a turn to, and the key.
Turn = tuple[int, int, bytes]


class Wakeup:
    """Ends one thread's `listen_for`. It is a request that no node is sent."""

    def __init__(self) -> None:
        self.request = Request(b"", 1, math.inf, None, math.inf)

    def __call__(self) -> None:
        # If an interrupt lands in here, the waiter stays in line and its turn is found again.
        self.request.done = True
        self.request.rouse()


class Line:
    """One process's places in the lines, and the channel on which it hears of its turns."""

    def __init__(
        self,
        quorum: Quorum,
        on_turn: Callable[[int, int, bytes], None],
        on_subscribed: Callable[[], None],
    ) -> None:
        self._quorum = quorum
        self._channel = b"%broom:%b" % (quorum.root, new_name(8).encode())
        self._on_turn, self._on_subscribed = on_turn, on_subscribed
        #: Since when refreshes have found no majority.
        self.silent_since = math.inf
        self._ears = Fanout(quorum.settings, pack((b"SUBSCRIBE", self._channel)), self._hear)

    def mutexes(self) -> tuple[threading.Lock, threading.Lock]:
        """Return those that lining up and listening take."""
        return self._quorum.fanout.wiring.mutex, self._ears.wiring.mutex

    def place(self, serial: int) -> bytes:
        """Name a waiter as the nodes know it."""
        return b"%b %d" % (self._channel, serial)

    def join(self, items: Sequence[Item]) -> None:
        """Line up. A turn is announced on the channel."""
        self._quorum.fanout.tell(self._command(items))

    def refresh(self, items: Sequence[Item]) -> Callable[[], list[Turn]]:
        """Stay in line. Calling the result waits for the nodes, and lists the turns they gave."""
        return partial(self._turns, items, self._quorum.fanout.start(self._command(items)))

    def _turns(self, items: Sequence[Item], request: Request) -> list[Turn]:
        replies = self._quorum.fanout.wait(request).replies
        if self._quorum.answered(replies):
            self.silent_since = math.inf
        else:
            self.silent_since = min(self.silent_since, request.since)
        return [
            (node, serial, key)
            for node, reply in enumerate(replies)
            if isinstance(reply, bytes)
            for (key, serial, *_), kind in zip(items, reply.decode(), strict=True)
            if kind == "t"
        ]

    def leave(self, keys: Sequence[bytes], serial: int) -> None:
        """Give up a place, and with it any turn."""
        self._quorum.fanout.tell(RELEASE((self._quorum.state_key, *keys), self.place(serial)))

    def ping(self) -> None:
        """Keep the subscriptions open, and have a silent one replaced."""
        self._ears.tell(_PING)

    def listen(self, timeout: float) -> None:
        """Report the turns that are announced within `timeout`."""
        self._ears.listen(timeout)

    def listen_for(self, wakeup: Wakeup, until: float) -> None:
        """Report turns, or let another thread do that, until the wake-up comes or time is up."""
        self._ears.wait(wakeup.request, until=until)

    def _command(self, items: Sequence[Item]) -> bytes:
        keys = [self._quorum.state_key, *(item[0] for item in items)]
        return _LINE(keys, self._channel, *(number for item in items for number in item[1:]))

    def _hear(self, node: int, push: list[Any]) -> None:
        if push[0] == b"message":
            serial, _, key = push[2].partition(b" ")
            self._on_turn(node, int(serial), key)
        else:
            self._on_subscribed()
