"""Mutual exclusion for Celery tasks, on a Redlock that lives exactly as long as the task."""

from ._base.errors import (
    ConfigurationError,
    DuplicateTask,
    LockLost,
    LockTimeout,
    LockUnavailable,
    RedlockError,
)
from ._base.rules import Limit, Rate, Shared

# Lazy, so that the lock alone and the watchdog process never load Celery.
lazy from ._celery.decorator import locked_task
lazy from ._celery.run.body import current_lease
lazy from ._celery.task import LockedTask, SingletonTask
lazy from ._celery.workflow import locked
lazy from ._lease.lease import Lease
lazy from ._redlock import Redlock

__version__ = "0.2.3"
__all__ = [
    "ConfigurationError",
    "DuplicateTask",
    "Lease",
    "Limit",
    "LockLost",
    "LockTimeout",
    "LockUnavailable",
    "LockedTask",
    "Rate",
    "Redlock",
    "RedlockError",
    "Shared",
    "SingletonTask",
    "current_lease",
    "locked",
    "locked_task",
]
