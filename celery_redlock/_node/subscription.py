"""Listening to channels on every node, over links that do nothing else."""

import math
from collections.abc import Collection

from .._base.clock import now
from .request import Request
from .script import pack
from .settings import Settings
from .transport import Transport

_PING, _PING_INTERVAL = pack((b"PING",)), 1.0


class Subscription(Transport):
    """Listens from `start`, for as long as `_is_needed`. Its thread calls the hooks below."""

    def __init__(self, settings: Settings, name: str, channels: Collection[bytes]) -> None:
        super().__init__(settings, name, pack((b"SUBSCRIBE", *channels)))
        self._ping_due = 0.0
        for node in self.nodes.all:
            node.messages = []

    def _on_message(self, node: int, channel: bytes, message: bytes) -> None:
        """Hear what a node has published."""

    def _on_subscribed(self, node: int) -> None:
        """Hear that a node will publish to us from now on. Earlier messages may be lost."""

    def _work(self) -> float:
        """Do other work, and say in how many seconds there is more."""
        return math.inf

    def _step(self) -> None:
        if now() >= self._ping_due:  # so that a link that has gone silent is replaced
            self._ping_due = now() + _PING_INTERVAL
            self._outbox.append(Request(_PING, awaited=False))
        self._exchange(max(min(self._work(), self.settings.poll_interval), 0), listen=True)
        for node in self.nodes.all:
            while node.messages:
                kind, channel, message = node.messages.pop(0)
                if kind == b"message":
                    self._on_message(node.index, channel, message)
                else:
                    self._on_subscribed(node.index)

    def _on_idle(self) -> None:
        self._closing = True  # a node must not count us as listening when nobody reads
        super()._on_idle()
        self._closing = False
