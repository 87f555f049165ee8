"""One connection, shared by every thread of the process, that never blocks."""

import socket
import ssl
from collections import deque
from contextlib import suppress
from typing import Any

import hiredis
from redis.connection import AbstractConnection

from .._base.clock import now
from .._base.threads import green_library
from .direct import CHUNK, DirectCalls
from .request import Request

_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Link:
    """Writes commands and parses replies. Redis answers in order, which pairs them up."""

    def __init__(self, connection: AbstractConnection) -> None:
        self._connection = connection
        self.fileno = self._attach()
        self.opened_at = now()
        #: When it was last given requests that had waited for it.
        self.resumed_at = self.opened_at
        self.unsent = b""
        self._direct: DirectCalls | None = None
        #: Oldest first.
        self.unanswered: deque[Request] = deque()
        #: Set during a write or read. If an exception from a signal handler leaves it set,
        #: bytes may be lost and replies could be paired with the wrong requests.
        self.torn = False

    def _attach(self) -> int:
        # redis-py did the DNS, TLS and AUTH. Its reads block, so from here we use its socket.
        self._socket: socket.socket = self._connection._sock  # type: ignore[assignment]
        self._socket.setblocking(False)
        self._parser = hiredis.Reader(notEnoughData=...)
        return self._socket.fileno()

    def expect_crowd(self, crowd: bool) -> None:
        """Choose how to make system calls. Whatever a direct one leaves, the socket's does."""
        if not crowd or type(self._socket) is not socket.socket:  # a subclass encrypts
            self._direct = None
        elif self._direct is None and not green_library():
            self._direct = DirectCalls(self._socket)

    def write(self, command: bytes) -> None:
        """Send what the kernel will take now, and keep the rest as `unsent`."""
        data = self.unsent + command
        if self._direct:
            data = self._direct.send(data)
        try:
            self.unsent = data and data[self._socket.send(data) :]
        except _NOT_NOW:
            self.unsent = data

    def read(self) -> list[Any]:
        """Return the replies that have arrived. Raises OSError."""
        try:
            data = (self._direct and self._direct.receive()) or self._socket.recv(CHUNK)
            if not data:
                raise ConnectionResetError("the server closed the connection")
            self._parser.feed(data)
            return [*iter(self._parser.gets, ...)]
        except _NOT_NOW:
            return []
        except hiredis.ProtocolError as error:
            raise ConnectionAbortedError(str(error)) from None

    def close(self) -> None:
        """Close the connection; in a forked child, only this process's copy of it."""
        with suppress(OSError):
            self._connection.disconnect()
