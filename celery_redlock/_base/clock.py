"""Clocks that freezegun does not patch."""

import time
from collections.abc import Callable
from functools import partial

#: Seconds. Never steps, counts system suspend, and reads the same in every process of a host.
now: Callable[[], float] = partial(
    time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
)

#: Seconds since 1970. Orders things between hosts; no lease depends on it.
wall: Callable[[], float] = partial(time.clock_gettime, time.CLOCK_REALTIME)
