"""Mutual exclusion for Celery tasks, on a Redlock that lives exactly as long as the task."""

import importlib
from typing import TYPE_CHECKING, Any

from ._base.errors import (
    ConfigurationError,
    DuplicateTask,
    LockLost,
    LockTimeout,
    LockUnavailable,
    RedlockError,
)
from ._base.rules import Limit, Rate, Shared

if TYPE_CHECKING:
    from ._celery.decorator import locked_task
    from ._celery.run.body import current_lease
    from ._celery.task import LockedTask, SingletonTask
    from ._celery.workflow import locked
    from ._lease.lease import Lease
    from ._redlock import Redlock

__version__ = "0.1.1"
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

# Imported on first use, so that the lock alone and the watchdog process never load Celery.
_HOMES = {
    "Lease": "._lease.lease",
    "LockedTask": "._celery.task",
    "Redlock": "._redlock",
    "SingletonTask": "._celery.task",
    "current_lease": "._celery.run.body",
    "locked": "._celery.workflow",
    "locked_task": "._celery.decorator",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(_HOMES[name], __name__), name)
        return value
