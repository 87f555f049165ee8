"""Help for tests of code that uses locks."""

from .servers import RedisServer

__all__ = ["RedisServer"]
