"""For Django projects: a model that refuses stale holders, and django-celery-beat's scheduler."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._fencing import FencedModel
    from ._scheduler import DatabaseScheduler

__all__ = ["DatabaseScheduler", "FencedModel"]

# Imported on first use, so that only the scheduler needs django-celery-beat.
_HOMES = {"DatabaseScheduler": "._scheduler", "FencedModel": "._fencing"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
