"""Counting: a majority is always of the configured nodes, never of those that answer."""

import math
from typing import Any, Literal

from .._base.errors import ConfigurationError, LockUnavailable, RedlockError
from .._node.fanout import Fanout
from .._node.script import Script, pack

#: Every kind of key but the state hash. docs/architecture.md says what each holds.
Kind = Literal[
    "lock", "run", "message", "cooldown", "claim", "revoked",
    "done", "latest", "began", "beat", "backlog",
]  # fmt: skip


def script(*files: str) -> Script:
    """Load this layer's script from its `.lua` files."""
    return Script(__package__, *files)


def votes(replies: list[Any]) -> list[Any]:
    """Keep the replies that are answers, not silence or errors."""
    return [r for r in replies if r is not None and not isinstance(r, Exception)]


def commonest(answers: list[Any]) -> int:
    """Count how often the commonest answer was given."""
    return max(map(answers.count, answers), default=0)


class Quorum:
    """The nodes, and how many of them make a majority."""

    def __init__(self, fanout: Fanout) -> None:
        self.fanout = fanout
        self.settings = fanout.settings
        self.size = len(fanout.settings.nodes)
        self.majority = self.size // 2 + 1
        self.root = fanout.settings.root
        self.state_key = fanout.settings.state_key
        self.ttl_ms = b"%d" % math.ceil(fanout.settings.ttl * 1000)

    def key(self, kind: Kind, name: str) -> bytes:
        """Name a Redis key."""
        return self.root + f"{kind}:{name}".encode("utf-8", "surrogatepass")

    def answered(self, replies: list[Any]) -> bool:
        """Whether a majority has answered."""
        return len(votes(replies)) >= self.majority

    def poll(self, command: bytes, timeout: float = math.inf) -> list[Any]:
        """Ask, and return the answers of a majority, or raise `LockUnavailable`."""
        return self.answers(self.fanout.ask(command, self.answered, timeout=timeout).replies)

    def answers(self, replies: list[Any]) -> list[Any]:
        """Return the answers among `replies`, or raise unless they are a majority."""
        if not self.answered(replies):
            raise self.outage(replies)
        return votes(replies)

    def verify(self) -> None:
        """Raise if any node is unfit for locks. One that is merely down may come back."""
        for reply in self.fanout.ask(pack((b"HGET", self.state_key, b"open"))).replies:
            if isinstance(reply, ConfigurationError):
                raise ConfigurationError(*reply.args)

    def outage(self, replies: list[Any]) -> RedlockError:
        """Explain why these replies make no majority."""
        errors = [reply for reply in replies if isinstance(reply, Exception)]
        unfit = [error for error in errors if isinstance(error, ConfigurationError)]
        if self.size - len(unfit) < self.majority:
            return ConfigurationError(*unfit[0].args)
        return LockUnavailable(
            f"No quorum: {self.majority} of {self.size} lock nodes must vote. "
            + "; ".join(map(str, errors))
        )
