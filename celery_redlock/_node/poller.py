"""Sleeping until a link is readable, or another thread calls."""

import os
import posix
import select
import sys
import weakref
from collections.abc import Collection
from contextlib import suppress


def readable(filenos: Collection[int], timeout: float) -> list[int]:
    """Wait up to `timeout` for any of these to have something to read."""
    if not hasattr(select, "poll"):  # eventlet removes it
        # In a greenlet of its own. When several links are ready at once, eventlet switches to
        # the one that selected for each of them, wherever it has got to by then.
        ready: list[int] = sys.modules["eventlet"].spawn(_select, [*filenos], timeout).wait()
        return ready
    poll = select.poll()
    for fileno in filenos:
        poll.register(fileno, select.POLLIN)
    return [*dict(poll.poll(timeout * 1000))]


def _select(filenos: list[int], timeout: float) -> list[int]:
    try:
        return select.select(filenos, [], [], timeout)[0]
    except OSError:  # a link was closed meanwhile
        return filenos


class WakePipe:
    """Makes its `fileno` readable. `posix` is what `os` was before any patching."""

    def __init__(self) -> None:
        self.fileno, self._inlet = ends = os.pipe()
        for end in ends:
            os.set_blocking(end, False)
            weakref.finalize(self, posix.close, end).atexit = False
        self._round, self._written_in = 0, -1

    def wake(self) -> None:
        """Write, unless someone has since the last `clear`."""
        if self._written_in != (current := self._round):
            with suppress(BlockingIOError):
                posix.write(self._inlet, b".")
            self._written_in = current

    def clear(self) -> None:
        """Take back all calls so far. Look for work afterwards."""
        with suppress(BlockingIOError):
            posix.read(self.fileno, 4096)
        self._round += 1
