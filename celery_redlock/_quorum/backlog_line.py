"""A backlog in the line for a key: one place, which all workers of its queue share."""

import os
from collections.abc import Callable, Collection, Sequence
from hashlib import sha256
from typing import Any

from .._base.clock import now
from .._base.threads import outlive, spawn
from .._node.fanout import Fanout
from .._node.script import pack
from .locking import RELEASE
from .votes import Quorum, script

_LINE = script("records", "backlog_line")
_PING, _PING_INTERVAL = pack((b"PING",)), 1.0
_BATCH = 500


def place(channel: bytes) -> bytes:
    """Name the backlog's place, from which its first waiter makes its attempt."""
    return channel + b" 0"


def newcomer(channel: bytes) -> bytes:
    """Name a place from which an attempt is refused while the backlog is in the line."""
    return channel + b" new"


class BacklogLine:
    """Keys are named without their prefix. Methods raise `LockUnavailable` without a majority."""

    def __init__(self, quorum: Quorum) -> None:
        self._quorum = quorum

    def channel(self, backlog: str) -> bytes:
        """Name the channel on which a backlog's turns are announced."""
        return self._quorum.key("backlog", sha256(backlog.encode()).hexdigest()[:16])

    def join(self, channel: bytes, items: Sequence[tuple[str, int, int]]) -> list[float]:
        """Line up for each key, with its first waiter's `since` and limit.

        Return for each 0 if it has the turn, else seconds until that may change unannounced.
        """
        quorum, pauses = self._quorum, []
        for start in range(0, len(items), _BATCH):
            batch = items[start : start + _BATCH]
            terms = (number for _, *numbers in batch for number in numbers)
            command = _LINE(self._keys([key for key, *_ in batch]), channel, *terms)
            answers = quorum.answers(quorum.fanout.ask(command, self._agreed).replies)
            pauses += [
                sorted(said)[quorum.majority - 1] / 1000 for said in zip(*answers, strict=True)
            ]
        return pauses

    def pass_on(self, channel: bytes, keys: Sequence[str]) -> None:
        """Give these turns to the next in line, and stay behind it."""
        for start in range(0, len(keys), _BATCH):
            self._quorum.fanout.tell(_LINE(self._keys(keys[start : start + _BATCH]), channel))

    def leave(self, channel: bytes, key: str) -> None:
        """Give up the place, and with it any turn."""
        self._quorum.poll(RELEASE(self._keys([key]), place(channel)))

    def _keys(self, keys: Sequence[str]) -> list[bytes]:
        root = self._quorum.root
        return [
            self._quorum.state_key,
            *(root + key.encode(errors="surrogatepass") for key in keys),
        ]

    def _agreed(self, replies: list[Any]) -> bool:
        turns = [[not ms for ms in reply] for reply in replies if type(reply) is list]
        return any(turns.count(each) >= self._quorum.majority for each in turns)


class Listener:
    """A thread that hears of some backlogs' turns, until it is closed."""

    def __init__(
        self,
        quorum: Quorum,
        channels: Collection[bytes],
        on_turn: Callable[[int, bytes, str], object],
        on_subscribed: Callable[[], object],
    ) -> None:
        """`on_turn` gets the node, the channel and the key. Neither function may block."""
        self._quorum, self._on_turn, self._on_subscribed = quorum, on_turn, on_subscribed
        self._fanout = Fanout(quorum.settings, pack((b"SUBSCRIBE", *channels)), self._hear)
        self._subscribed: set[int] = set()
        self._closed = False
        spawn(self._run, os.getpid())

    @property
    def is_subscribed(self) -> bool:
        """Whether a majority has ever let it subscribe."""
        return len(self._subscribed) >= self._quorum.majority

    def close(self) -> None:
        """Stop listening."""
        self._closed = True

    def _run(self, pid: int) -> None:
        ping_due = 0.0
        while not self._closed and pid == os.getpid():  # a greenlet outlives a fork
            if now() >= ping_due:  # it opens the subscriptions, and has a silent one replaced
                ping_due = now() + _PING_INTERVAL
                self._fanout.tell(_PING)
            outlive(lambda: self._fanout.listen(0.1))
        self._fanout.tell(pack((b"UNSUBSCRIBE",)))

    def _hear(self, node: int, push: list[Any]) -> None:
        if self._closed:
            return
        if push[0] == b"message":
            key = push[2].partition(b" ")[2][len(self._quorum.root) :]
            self._on_turn(node, push[1], key.decode(errors="surrogatepass"))
        else:
            self._subscribed.add(node)
            self._on_subscribed()
