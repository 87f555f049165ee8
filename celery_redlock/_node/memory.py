"""`memory://`: the same Lua on fakeredis, in this process, for tests."""

import os
import posix
import threading
import weakref
from functools import cache
from typing import Any

import redis
from hiredis import ReplyError
from redis.connection import AbstractConnection

from .._base.errors import ConfigurationError
from .link import Link

_mutex = threading.RLock()
# A child closes its links at once, and so must not inherit this from a thread that it lacks.
os.register_at_fork(
    before=_mutex.acquire, after_in_parent=_mutex.release, after_in_child=_mutex.release
)
_links: weakref.WeakSet[MemoryLink] = weakref.WeakSet()


def info(name: str) -> dict[str, str]:
    """Say what INFO would of a server that has always run, so that no restart guard applies."""
    return {"run_id": f"memory:{name}", "uptime_in_seconds": str(2**32), "cmdstat_info": "calls=1"}


def connect(name: str) -> AbstractConnection:
    """Connect to the process's fake server of this name."""
    with _mutex:
        pool = _client(name).connection_pool
    connection: AbstractConnection = pool.connection_class(**pool.connection_kwargs)
    connection.connect()
    return connection


def load() -> Any:
    """Import fakeredis, which can take longer than a request may."""
    try:
        import fakeredis  # noqa: PLC0415
        import lupa  # noqa: F401, PLC0415
    except ImportError:
        raise ConfigurationError("memory:// needs the extra celery-redlock[memory]") from None
    return fakeredis


@cache
def _client(name: str) -> Any:  # noqa: ARG001  # one server for each name
    fakeredis = load()
    return fakeredis.FakeRedis(server=fakeredis.FakeServer(), protocol=2)


class MemoryLink(Link):
    """Runs each command as it is written. A pipe stands in for the socket that is polled."""

    def _attach(self) -> int:
        fileno, self._signal = os.pipe()
        self._replies: list[Any] = []
        for end in (fileno, self._signal):
            weakref.finalize(self, os.close, end)
        with _mutex:
            _links.add(self)
        return fileno

    def _write(self, data: bytearray) -> int:
        """Run the commands, and wake every link that has a reply or a message from them."""
        with _mutex:
            self._connection.send_packed_command([bytes(data)])
            for link in list(_links):
                link._collect()
        return len(data)

    def _read(self) -> list[Any]:
        with _mutex:
            replies, self._replies = self._replies, []
            if not replies:
                raise BlockingIOError
            posix.read(self.fileno, 1)
        return replies

    def close(self) -> None:
        """Stop listening."""
        with _mutex:
            _links.discard(self)
        super().close()

    def _collect(self) -> None:
        while self._connection.can_read(0):
            if not self._replies:
                posix.write(self._signal, b".")
            try:
                self._replies.append(self._connection.read_response())
            except redis.exceptions.NoScriptError:
                self._replies.append(ReplyError("NOSCRIPT"))
            except redis.ResponseError as error:
                self._replies.append(ReplyError(str(error)))
