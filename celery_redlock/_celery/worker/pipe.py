"""A named pipe that wakes the worker's main loop, from its own threads and from the pool."""

import functools
import os
import posix  # `os` without the patches by which eventlet would make these calls wait
import struct
from contextlib import suppress
from pathlib import Path

_NUMBER = struct.Struct("q")


class Pipe:
    """Carries numbers. Each is written whole, so writers need no lock."""

    @staticmethod
    @functools.cache
    def of(folder: Path) -> Pipe:
        """Return the worker's pipe. A forked child inherits it, even if the folder has gone."""
        return Pipe(folder / "pipe")

    def __init__(self, path: Path) -> None:
        with suppress(FileExistsError):
            os.mkfifo(path, 0o600)
        # Open at both ends, so that it neither blocks here nor ever reads as closed.
        self.fileno = posix.open(path, os.O_RDWR | os.O_NONBLOCK)

    def write(self, number: int = 0) -> None:
        """Never blocks. A full pipe wakes the reader anyway, and a task's end says it began."""
        with suppress(BlockingIOError):
            posix.write(self.fileno, _NUMBER.pack(number))

    def read(self) -> list[int]:
        """Return the numbers other than 0 that were written since the last call."""
        try:
            written = posix.read(self.fileno, 65536)
        except BlockingIOError:
            return []
        return [number for (number,) in _NUMBER.iter_unpack(written) if number]
