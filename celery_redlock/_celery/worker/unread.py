"""How long a message may have lain unread in a worker's connection.

A solo or greenlet pool that is full keeps the worker from reading, and so from noticing that the
broker has given the connection up.
"""

import math
from collections import deque
from typing import Any

from celery.concurrency import get_implementation
from celery.worker import state

from ..._base.clock import now

#: If looks are further apart, a body has held the GIL.
_LONGEST_GAP = 1.0


class Unread:
    """The background thread calls `step` several times a second."""

    def __init__(self, consumer: Any) -> None:
        self._consumer, pool = consumer, consumer.pool
        self._blocks = pool.is_green or isinstance(pool, get_implementation("solo"))
        self._looked_at = self._read_until = now()
        self._was_full = False
        #: Counts of the tasks that have begun, each with a moment before the latest of them did.
        self._progress = deque([(self._looked_at, state.all_total_count[0])])

    @property
    def seconds(self) -> float:
        """The longest that it can be."""
        return now() - self._read_until if self._blocks else 0.0

    def step(self) -> float:
        """Look at the pool."""
        before, self._looked_at = self._looked_at, now()
        begun, progress = state.all_total_count[0], self._progress
        full = self._blocks and len(state.reserved_requests) >= (self._consumer.pool.limit or 1)
        # One look at a pool with room may have fallen between two tasks.
        if not (full or self._was_full or self._looked_at - before > _LONGEST_GAP):
            progress.clear()
        if not progress or progress[-1][1] != begun:
            progress.append((before, begun))
        # The broker sent a message only after the one that is a prefetch count before it began.
        prefetched = getattr(getattr(self._consumer, "qos", None), "value", 0) or math.inf
        while begun - progress[0][1] > prefetched:
            progress.popleft()
        self._read_until, self._was_full = progress[0][0], full
        return math.inf
