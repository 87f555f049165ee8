"""Help for tests of code that uses locks. The pytest fixtures `redlock_*` are built on it."""

# Lazy, because every pytest run imports this package for its plugin.
lazy from .helpers import hold, isolated, lose
lazy from .servers import RedisServer

__all__ = ["RedisServer", "hold", "isolated", "lose"]
