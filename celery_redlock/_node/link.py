"""One connection, shared by every caller in the process, that never blocks."""

import socket
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import hiredis
from redis.connection import AbstractConnection

from .request import Request

_CHUNK = 65536
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
INTERRUPTED = InterruptedError("a read or write was interrupted")


class Link:
    """Writes commands and parses replies. Redis answers in order, which pairs them up."""

    def __init__(self, connection: AbstractConnection) -> None:
        self._connection = connection
        self.fileno = self._attach()
        self.unsent = bytearray()
        #: Oldest first.
        self.unanswered: deque[Request] = deque()
        #: Why it is of no more use. Each step sets this first and clears it last: one that an
        #: interrupt cuts short may have lost bytes, and replies would go to the wrong requests.
        self.failure: Exception | None = None

    def add(self, request: Request) -> None:
        """Have the next `flush` write this request."""
        failure, self.failure = self.failure, INTERRUPTED
        self.unanswered.append(request)
        self.unsent += request.command
        self.failure = failure

    def flush(self) -> bool:
        """Write what the kernel will take now. Say whether that was all."""
        if self.unsent and self.failure is None:
            self.failure = INTERRUPTED
            try:
                del self.unsent[: self._write(self.unsent)]
                self.failure = None
            except OSError as error:
                self._judge(error)
        return not self.unsent and self.failure is None

    def receive(self, deliver: Callable[[Link, Any], None]) -> bool:
        """Pass on the replies that have arrived. Say whether anything had, and the link lives."""
        if self.failure is not None:
            return False
        self.failure = INTERRUPTED
        try:
            for reply in self._read():
                deliver(self, reply)
        except OSError as error:
            self._judge(error)
            return False
        self.failure = None
        return True

    def close(self) -> None:
        """Close the connection; in a forked child, only this process's copy of it."""
        with suppress(OSError):
            self._connection.disconnect()

    def _judge(self, error: OSError) -> None:
        if isinstance(error, TimeoutError) and error.errno is None:
            raise error  # the caller's own, from a signal handler: our sockets have no timeout
        self.failure = None if isinstance(error, _NOT_NOW) else error

    def _attach(self) -> int:
        # redis-py did the DNS, TLS and AUTH. Its reads block, so from here we use its socket.
        self._socket: socket.socket = self._connection._sock  # type: ignore[assignment]
        self._socket.setblocking(False)
        self._parser = hiredis.Reader(notEnoughData=...)
        return self._socket.fileno()

    def _write(self, data: bytearray) -> int:
        return self._socket.send(bytes(data))

    def _read(self) -> list[Any]:
        if not (data := self._socket.recv(_CHUNK)):
            raise ConnectionResetError("the server closed the connection")
        try:
            self._parser.feed(data)
            return [*iter(self._parser.gets, ...)]
        except hiredis.ProtocolError as error:
            raise ConnectionAbortedError(str(error)) from None
