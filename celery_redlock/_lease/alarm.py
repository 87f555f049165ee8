"""Raising `LockLost` in a body whose lease is lost, and nowhere else.

main thread   a signal, which also ends a blocking call
other thread  an asynchronous exception, which comes once Python code runs
greenlet      the signal if it is the one running, else a throw from the hub
"""

import ctypes
import os
import signal
import sys
import weakref
from contextlib import suppress
from typing import Any

from .._base.errors import LockLost
from .._base.forks import PerProcess
from .._base.threads import green_library, original
from . import loss
from .lease import Lease
from .watchdog import supervisor


class _MainThread:
    def __init__(self) -> None:
        #: Known once it has set the handler.
        self.ident: int | None = None
        #: Weak, since a coroutine that is never resumed does not disarm its own.
        self.alarms: weakref.WeakSet[Alarm] = weakref.WeakSet()


_main_thread = PerProcess(_MainThread)


class Alarm:
    """Interrupts the code that runs between `arm` and `disarm`, at most once."""

    def __init__(self, lease: Lease) -> None:
        self._lease, self._main = lease, _main_thread()
        self._armed = self._posted = False
        #: The leases that the body rests on, but for those that an enclosing body has armed.
        self._parts = [each._open for each in (lease, *lease._outer) if not each._open.armed]
        self._library = library = green_library()
        self._greenlet = sys.modules["greenlet"].getcurrent() if library else None
        self._shares_thread = library is not None
        self._thread: int = original(library, "_thread", "get_ident")()
        self._mutex = original(library, "_thread", "allocate_lock")()
        self._monitor = loss.unpatched()

    def arm(self) -> None:
        """Start."""
        if self._main.ident is None:
            with suppress(ValueError):  # only the main thread may set a handler
                # SIGURG is ignored by default and Celery has no use for it.
                signal.signal(signal.SIGURG, _on_signal)
                self._main.ident = self._thread
        self._armed = True
        if self._thread == self._main.ident:
            self._main.alarms.add(self)
        if self._greenlet is not None:
            loss.ordinary().watch(self._lease, self._throw)
        self._monitor.watch(self._lease, self._post)
        for part in self._parts:
            part.arm(armed=True, killable=supervisor.killable_pid == os.getpid())

    def disarm(self) -> None:
        """Stop. The alarm may go off inside this call; then call it again."""
        with self._mutex:
            self._armed = False
            if self._posted:
                _raise_in_thread(self._thread, None)
        for part in self._parts:
            part.arm(armed=False)
        self._main.alarms.discard(self)
        self._monitor.forget(self._post)
        if self._greenlet is not None:
            loss.ordinary().forget(self._throw)

    def _is_running(self) -> bool:
        """Say, in the body's thread, whether the body is what that thread is running."""
        return self._greenlet is None or self._greenlet is sys.modules["greenlet"].getcurrent()

    def _post(self) -> None:
        with self._mutex:
            if self._armed and self._thread == self._main.ident:
                signal.pthread_kill(self._thread, signal.SIGURG)
                if self._shares_thread:  # it may meet another, and the body then never yield
                    self._monitor.watch(self._lease, self._post)
            elif self._armed:
                self._interrupt_thread()

    def _interrupt_thread(self) -> None:
        if self._greenlet is None:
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
        if self._armed and self._is_running() and self._lease.lost:
            self._armed = False
            self._lease.check()


def _on_signal(_number: int, _frame: object) -> None:
    for alarm in list(_main_thread().alarms):
        alarm._ring()


def _raise_in_thread(thread: int, exception: Any) -> None:
    # The interpreter's own API for this has no Python spelling.
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), exception)
