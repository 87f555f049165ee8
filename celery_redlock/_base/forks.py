"""Starting afresh in a forked child, which must share no name, link or lease with its parent."""

import os
import threading
from collections.abc import Callable

#: The process that the library's state belongs to.
pid = os.getpid()
_resets: list[Callable[[], object]] = []
_mutexes: dict[int, threading.Lock] = {}  # by pid: a fork may copy one that is held


def on_fork(reset: Callable[[], object]) -> None:
    """Have `reset` called in each child, before it uses the library."""
    _resets.append(reset)


def notice() -> None:
    """Reset, if this is a child that nobody told: uWSGI forks from C, and runs no hooks."""
    if pid != os.getpid():
        with _mutexes.setdefault(os.getpid(), threading.Lock()):
            if pid != os.getpid():
                _reset()


def _reset() -> None:
    global pid  # noqa: PLW0603
    for reset in _resets:
        reset()
    pid = os.getpid()  # last, so that other threads wait in `notice`


os.register_at_fork(after_in_child=_reset)
