"""Fork safety. A child must share no connection, lease or thread with its parent.

Whatever belongs to a process is reached through a `PerProcess`, so a child makes its own. What the
child can still reach of its parent's, through a lease or a sleeping greenlet, is `Owned` and knows
that it is `inherited`. Both go by the process id, because uWSGI forks from C and runs no hooks.
"""

import os
import weakref
from collections.abc import Callable
from typing import Any


class Owned:
    """Something that only the process that made it may use."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def inherited(self) -> bool:
        """Whether this is a child's copy."""
        return self._pid != os.getpid()

    def disown(self) -> None:
        """Close a child's copies of the parent's sockets. It must take no lock."""


class PerProcess[T]:
    """Call it for this process's value, which is made at first use."""

    def __init__(self, make: Callable[[], T]) -> None:
        """Threads that race may each `make` one. Only one is used."""
        self._make = make
        self._values: dict[int, T] = {}
        _all.add(self)

    def __call__(self) -> T:
        """Return the value."""
        try:
            return self._values[os.getpid()]
        except KeyError:
            pass
        self._drop_inherited()
        return self._values.setdefault(os.getpid(), self._make())

    def peek(self) -> T | None:
        """Return the value, if it has been made."""
        return self._values.get(os.getpid())

    def _drop_inherited(self) -> None:
        for pid in self._values.keys() - {os.getpid()}:
            if isinstance(value := self._values.pop(pid, None), Owned):
                value.disown()


_all: weakref.WeakSet[PerProcess[Any]] = weakref.WeakSet()


def _after_fork() -> None:
    # At once, where that is possible: a child's copy would keep a dead parent's subscription open.
    for each in list(_all):
        each._drop_inherited()


os.register_at_fork(after_in_child=_after_fork)
