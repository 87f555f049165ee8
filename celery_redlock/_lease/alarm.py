"""Raising `LockLost` in a body whose lease is lost.

main thread   a signal, which also ends a blocking call
other thread  an asynchronous exception, which comes once Python code runs
greenlet      the signal if it is the one running, else a throw from the hub
"""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from typing import Any

from .._base import forks
from .._base.errors import LockLost
from .._base.threads import green_library, original
from . import sentry
from .lease import Lease
from .watchdog import supervisor

_main_thread: int | None = None
_on_main_thread: dict["Alarm", None] = {}


def _after_fork() -> None:
    global _main_thread  # noqa: PLW0603
    _main_thread = None
    _on_main_thread.clear()


forks.on_fork(_after_fork)


class Alarm:
    """Interrupts the code that runs between `arm` and `disarm`, at most once."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._armed = self._posted = False
        self._library = library = green_library()
        self._greenlet = sys.modules["greenlet"].getcurrent() if library else None
        self._thread: int = original(library, "_thread", "get_ident")()
        self._mutex = original(library, "_thread", "allocate_lock")()

    def arm(self) -> None:
        """Start."""
        global _main_thread  # noqa: PLW0603
        if _main_thread is None:
            with suppress(ValueError):  # only the main thread may set a handler
                # SIGURG is ignored by default and Celery has no use for it.
                signal.signal(signal.SIGURG, _on_signal)
                _main_thread = self._thread
        self._armed = True
        if self._thread == _main_thread:
            _on_main_thread[self] = None
        if self._greenlet is not None:
            sentry.ordinary.watch(self._lease, self._throw)
        sentry.unpatched.watch(self._lease, self._post)
        self._lease._arm(armed=True, killable=supervisor.killable_pid == os.getpid())

    def disarm(self) -> None:
        """Stop. The alarm may go off inside this call; then call it again."""
        with self._mutex:
            self._armed = False
            if self._posted:
                _raise_in_thread(self._thread, None)
        self._lease._arm(armed=False)
        _on_main_thread.pop(self, None)
        sentry.unpatched.forget(self._post)
        if self._greenlet is not None:
            sentry.ordinary.forget(self._throw)

    def _post(self) -> None:
        with self._mutex:
            if self._armed and self._thread == _main_thread:
                signal.pthread_kill(self._thread, signal.SIGURG)
            elif self._armed and self._greenlet is None:
                self._posted = True
                _raise_in_thread(self._thread, ctypes.py_object(LockLost))

    def _throw(self) -> None:
        def throw() -> None:
            if self._armed:
                self._armed = False
                self._greenlet.throw(LockLost)  # type: ignore[union-attr]

        if self._library == "gevent":
            sys.modules["gevent"].get_hub().loop.run_callback(throw)
        else:
            sys.modules["eventlet.hubs"].get_hub().schedule_call_global(0, throw)

    def _ring(self) -> None:
        running = self._greenlet is None or self._greenlet is sys.modules["greenlet"].getcurrent()
        if self._armed and running and self._lease.lost:
            self._armed = False
            self._lease.check()


def _on_signal(_number: int, _frame: object) -> None:
    for alarm in list(_on_main_thread):
        alarm._ring()


def _raise_in_thread(thread: int, exception: Any) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), exception)
