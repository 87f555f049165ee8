"""Sending and receiving without letting go of the GIL.

A socket's methods let go of it. In a crowd of threads the others then queue up for the link,
while its user waits to get the GIL back, and that costs more than the call. `PyDLL` keeps it.
"""

import ctypes
import socket

CHUNK = 65536

_LIBC = ctypes.PyDLL(None)
for _call in (_LIBC.send, _LIBC.recv):
    _call.argtypes = (ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int)
    _call.restype = ctypes.c_ssize_t


class DirectCalls:
    """For a non-blocking socket without TLS. A call that fails does nothing and says nothing."""

    def __init__(self, plain: socket.socket) -> None:
        self._socket, self._buffer = plain, ctypes.create_string_buffer(CHUNK)

    def send(self, data: bytes) -> bytes:
        """Return what was not sent."""
        return data[max(_LIBC.send(self._socket.fileno(), data, len(data), 0), 0) :]

    def receive(self) -> bytes:
        """Return what has arrived."""
        length = _LIBC.recv(self._socket.fileno(), self._buffer, CHUNK, 0)
        return ctypes.string_at(self._buffer, max(length, 0))
