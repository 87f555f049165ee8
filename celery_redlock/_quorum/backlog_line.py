"""A backlog in the line for a key: one place, which all workers of its queue share."""

from collections.abc import Callable, Collection, Sequence
from hashlib import sha256
from typing import Any

from .._base.operations import Operation
from .._node.request import Request
from .._node.subscription import Subscription
from .locking import RELEASE
from .votes import Quorum, blocking, script

_LINE = script("records", "rates", "turns", "backlog_line")
_BATCH = 500


def place(channel: bytes, key: bytes = b"") -> bytes:
    """Name the backlog's place. A waiter's attempt uses it for the `key` that it was taken for."""
    return channel + b" 0" + (b"\n" + key if key else b"")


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

    @blocking
    def join(self, channel: bytes, items: Sequence[tuple[str, int, int]]) -> Operation[list[float]]:
        """Line up for each key, with its first waiter's `since` and limit.

        Return for each 0 if it has the turn, else seconds until that may change unannounced.
        """
        quorum, pauses = self._quorum, []
        for start in range(0, len(items), _BATCH):
            batch = items[start : start + _BATCH]
            terms = (number for _, *numbers in batch for number in numbers)
            command = _LINE(self._keys([key for key, *_ in batch]), channel, *terms)
            yield (request := Request(command, self._agreed))
            answers = quorum.answers(request.replies)
            pauses += [
                sorted(said)[quorum.majority - 1] / 1000 for said in zip(*answers, strict=True)
            ]
        return pauses

    @blocking
    def pass_on(self, channel: bytes, keys: Sequence[str]) -> Operation[None]:
        """Give these turns to the next in line, and stay behind it."""
        for start in range(0, len(keys), _BATCH):
            yield Request(_LINE(self._keys(keys[start : start + _BATCH]), channel), awaited=False)

    @blocking
    def leave(self, channel: bytes, key: str) -> Operation[None]:
        """Give up the place, and with it any turn."""
        yield from self._quorum.poll(RELEASE(self._keys([key]), place(channel)))

    def _keys(self, keys: Sequence[str]) -> list[bytes]:
        root = self._quorum.root
        return [
            self._quorum.state_key,
            *(root + key.encode(errors="surrogatepass") for key in keys),
        ]

    def _agreed(self, replies: list[Any]) -> bool:
        turns = [[not ms for ms in reply] for reply in replies if type(reply) is list]
        return any(turns.count(each) >= self._quorum.majority for each in turns)


class Listener(Subscription):
    """A thread that hears of some backlogs' turns, until it is closed."""

    def __init__(
        self,
        quorum: Quorum,
        channels: Collection[bytes],
        on_turn: Callable[[int, bytes, str], object],
        on_subscribed: Callable[[], object],
    ) -> None:
        """`on_turn` gets the node, the channel and the key. Neither function may block."""
        super().__init__(quorum.settings, "backlog turns", channels)
        self._quorum, self._tell_turn, self._tell_subscribed = quorum, on_turn, on_subscribed
        self._subscribed: set[int] = set()
        self._closed, self._linger = False, 0.0
        self.start()

    @property
    def is_subscribed(self) -> bool:
        """Whether a majority has ever let it subscribe."""
        return len(self._subscribed) >= self._quorum.majority

    def close(self) -> None:
        """Stop listening."""
        self._closed = True

    def _is_needed(self) -> bool:
        return not self._closed

    def _on_message(self, node: int, channel: bytes, message: bytes) -> None:
        if not self._closed:
            key = message.partition(b" ")[2][len(self._quorum.root) :]
            self._tell_turn(node, channel, key.decode(errors="surrogatepass"))

    def _on_subscribed(self, node: int) -> None:
        self._subscribed.add(node)
        self._tell_subscribed()
