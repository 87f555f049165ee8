"""Help for tests of code that uses locks. The pytest fixtures `redlock_*` are built on it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .helpers import hold, isolated, lose
    from .servers import RedisServer

__all__ = ["RedisServer", "hold", "isolated", "lose"]

# Imported on first use, because every pytest run imports this package for its plugin.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = ".servers" if name == "RedisServer" else ".helpers"
        return getattr(importlib.import_module(home, __name__), name)
