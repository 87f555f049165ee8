"""Counting: a majority is always of the configured nodes, never of those that answer."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, Literal

from .._base.errors import ConfigurationError, LockUnavailable, RedlockError
from .._base.forks import PerProcess
from .._base.operations import Operation
from .._node.request import Request
from .._node.script import Script, pack
from .._node.settings import Settings
from .._node.transport import Transport

#: Every kind of key but the state hash. docs/architecture.md says what each holds.
type Kind = Literal[
    "lock", "run", "message", "cooldown", "claim", "revoked",
    "done", "latest", "began", "beat", "backlog", "places", "burst", "replacement", "deadlock",
    "waits", "unsent", "polled", "vanished",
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


def ask_each(asked: Iterable[tuple[Quorum, bytes]], timeout: float = math.inf) -> list[Any]:
    """Send each quorum of one node its own command, all at once, and wait for the replies."""
    requests = []
    for node, command in asked:
        requests.append(request := Request(command, None, timeout))
        node.transport().post(request)
    for request in requests:
        request.block()
    return [request.replies[0] for request in requests]


def blocking[S, **P, T](
    method: Callable[Concatenate[S, P], Operation[T]],
) -> Callable[Concatenate[S, P], T]:
    """Have a method that is an operation run in its caller's thread, on `self._quorum`."""

    @functools.wraps(method)
    def run(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        quorum: Quorum = self._quorum
        return quorum.run(method(self, *args, **kwargs))

    return run


class Quorum:
    """The nodes, and how many of them make a majority."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.transport = PerProcess(functools.partial(Transport, settings))
        self.size = len(settings.nodes)
        self.majority = self.size // 2 + 1
        self.root, self.state_key = settings.root, settings.state_key
        self.ttl_ms = b"%d" % math.ceil(settings.ttl * 1000)

    def key(self, kind: Kind, name: str) -> bytes:
        """Name a Redis key."""
        return self.root + f"{kind}:{name}".encode("utf-8", "surrogatepass")

    def run[T](self, operation: Operation[T]) -> T:
        """Run an operation in this thread or greenlet."""
        return self.transport().run(operation)

    def ask(self, command: bytes) -> list[Any]:
        """Wait in this thread for every node's reply or error."""
        return self.ask_all([command])[0]

    def ask_all(self, commands: Iterable[bytes]) -> list[list[Any]]:
        """Do so for several commands, in one round trip."""
        transport, requests = self.transport(), [*map(Request, commands)]
        for request in requests[:-1]:
            transport.post(request)
        for request in requests[-1:]:
            transport.wait(request)
        for request in requests:
            while not request.done:
                request.block()
        return [request.replies for request in requests]

    def close(self) -> None:
        """Close this process's links, if it has any."""
        if transport := self.transport.peek():
            transport.close()

    def answered(self, replies: list[Any]) -> bool:
        """Whether a majority has answered."""
        return len(votes(replies)) >= self.majority

    def poll(self, command: bytes, timeout: float = math.inf) -> Operation[list[Any]]:
        """Ask, and return the answers of a majority, or raise `LockUnavailable`."""
        yield (request := Request(command, self.answered, timeout))
        return self.answers(request.replies)

    def answers(self, replies: list[Any]) -> list[Any]:
        """Return the answers among `replies`, or raise unless they are a majority."""
        if not self.answered(replies):
            raise self.outage(replies)
        return votes(replies)

    def is_reachable(self) -> bool:
        """Ask whether a majority answers."""
        self.transport().wait(request := Request(pack((b"PING",)), self.answered))
        return self.answered(request.replies)

    def verify(self) -> None:
        """Raise if any node is unfit for locks. One that is merely down may come back."""
        for reply in self.ask(pack((b"HGET", self.state_key, b"open"))):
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
