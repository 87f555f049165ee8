"""Celery-style signals about locks. The sender is the task."""

from ._celery.events import (
    lock_acquired,
    lock_dropped,
    lock_lost,
    lock_released,
    lock_vanished,
    lock_waiting,
)

__all__ = [
    "lock_acquired",
    "lock_dropped",
    "lock_lost",
    "lock_released",
    "lock_vanished",
    "lock_waiting",
]
