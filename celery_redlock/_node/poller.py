"""Waiting for some links to be readable."""

import select
import sys
from collections.abc import Collection

from .._base.clock import now
from .._base.threads import green_library

#: About what it costs, in time and in CPU, to go to sleep and be woken. A node on this host
#: often answers sooner.
_SPIN = 60e-6
_LONGEST_REST = 255

Events = list[tuple[int, int]]


class Poller:
    """Polls a fixed set of file descriptors. Only one thread may do so at a time."""

    def __init__(self, filenos: Collection[int]) -> None:
        if hasattr(select, "poll"):
            poll = select.poll()
            for fileno in filenos:
                poll.register(fileno, select.POLLIN)
            self._poll = poll.poll
        else:  # eventlet removes it
            self._filenos, self._poll = list(filenos), self._select  # type: ignore[assignment]
        #: How many waits are to go without a spin, now and after the next that is in vain.
        self._rest = float("inf") if green_library() else 0
        self._next_rest = 1

    def wait(self, timeout: float, eager: bool) -> Events:
        """Wait up to `timeout`. If `eager`, spin first, for as long as spinning has been paying."""
        poll = self._poll
        if eager and (rest := self._rest):
            self._rest = rest - 1
        elif eager:
            if events := poll(0):
                return events
            end = now() + _SPIN
            while now() < end:
                if events := poll(0):
                    self._next_rest = 1
                    return events
            self._rest = self._next_rest
            self._next_rest = min(self._next_rest * 2, _LONGEST_REST)
        return poll(timeout * 1000)

    def _select(self, ms: float) -> Events:
        # In a greenlet of its own. When several links are ready at once, eventlet switches to
        # the one that selected for each of them, wherever it has got to by then.
        reading = sys.modules["eventlet"].spawn(self._select_here, ms / 1000)
        if isinstance(ready := reading.wait(), Exception):
            raise ready
        return [(fileno, 0) for fileno in ready]

    def _select_here(self, timeout: float) -> list[int] | Exception:
        try:
            return select.select(self._filenos, [], [], timeout)[0]
        except (OSError, RuntimeError) as error:  # the hub would print it
            return error
