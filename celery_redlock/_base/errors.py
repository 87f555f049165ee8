"""The library's errors. Each carries one message, so any result backend can rebuild it."""


class RedlockError(Exception):
    """The root of every error that this library raises."""


class ConfigurationError(RedlockError):
    """A setting, an option, a key or a node cannot be used as given."""


class LockTimeout(RedlockError):
    """Someone else held the key for as long as the caller was willing to wait."""


class LockUnavailable(RedlockError):
    """Too few nodes voted to tell whether the key is free."""


class LockLost(RedlockError):
    """The lease ended before its holder did. Someone else may soon hold the key."""


class DuplicateTask(RedlockError):
    """The call was dropped in favour of another, as the task's options ask."""


# Result backends store an error's module and import it again in the reader.
for _error in (RedlockError, *RedlockError.__subclasses__()):
    _error.__module__ = "celery_redlock"
