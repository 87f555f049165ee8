"""Asking every node at once, from the caller's own thread.

Of the threads that wait for replies, one reads for all, and in a crowd one writes for many.
Each system call hands the GIL to another thread, which costs more than the call.
"""

import atexit
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from .._base import forks
from .._base.clock import now
from .._base.errors import LockUnavailable
from .._base.threads import outlive, spawn
from .request import Request, Settled
from .settings import Settings
from .wiring import Wiring

_SLICE = 0.05  # the longest that the reader sleeps without looking around
_ABANDONED = 1.0  # a reader silent for this long was interrupted before it could hand over
_CROWD = 4  # with this many threads waiting, the commands that they wait for are written together
_LONGEST_LEFT = 0.001  # but each thread that wakes writes those that are older than this
#: Only a caller that is back this soon is held up by our sleeping, and worth a spin.
_BRISK = 300e-6
_NEVER = math.inf


class Fanout:
    """This process's way to the nodes. Safe across threads, greenlets and fork."""

    def __init__(
        self,
        settings: Settings,
        subscription: bytes = b"",
        on_push: Callable[[int, Any], None] = lambda _index, _push: None,
    ) -> None:
        self.settings, self._timeout, self._size = settings, settings.timeout, len(settings.nodes)
        self._begin(Wiring(settings, subscription, on_push))
        _everyone.add(self)

    def _begin(self, wiring: Wiring) -> None:
        self.wiring = wiring
        #: Each request that someone waits for, with its timeout.
        self._waiting: dict[Request, float] = {}
        self._reader: object = None
        #: Those of them that are answered, and whose threads have yet to wake. The last to wake
        #: empties the outbox.
        self._woken: set[Request] = set()
        self._read_at = self._check_due = 0.0
        self._tending = False

    def ask(
        self,
        command: bytes,
        settled: Settled | None = None,
        owed_since: float = _NEVER,
        timeout: float = _NEVER,
    ) -> Request:
        """Send `command`, and wait until it is `settled`, all have answered or time is up."""
        request = self.start(command, settled, owed_since)
        if owed_since < _NEVER and _is_reentered(self):
            return request
        return self.wait(request, timeout)

    def start(
        self, command: bytes, settled: Settled | None = None, owed_since: float = _NEVER
    ) -> Request:
        """Send `command` after all that this process has sent before, without blocking."""
        request = Request(command, self._size, now(), settled, owed_since)
        self._send(request)
        return request

    def tell(self, command: bytes, owed_since: float = _NEVER) -> None:
        """Send `command` and return at once. If it is owed, it is repeated until it is answered."""
        self._send(Request(command, 0, now(), None, owed_since))

    def wait(self, request: Request, timeout: float = _NEVER, until: float = _NEVER) -> Request:
        """Wait for a request that has been started. At `until`, leave with whatever it has."""
        waiting, left = self._waiting, _ABANDONED
        if self.wiring.mutex.locked() and _is_reentered(self):
            return request
        try:
            waiting[request] = timeout if timeout < self._timeout else self._timeout
            # Not `while condition`: from Python 3.12 its jump back can lie outside the `try`, and
            # a signal handler that raises there would skip the `finally`.
            while True:
                # Those who wait `until` may be thousands, and leave a silent reader to `_tend`.
                if request.done or (until < _NEVER and (left := until - now()) <= 0):
                    break
                if self._reader is None:
                    self._reader = request
                if self._reader is request:
                    self._read(_SLICE if left > _SLICE else left, len(waiting) == 1)
                else:
                    self._follow(request, left)
        finally:
            request.done = True
            if self._reader is request:
                self._reader = None
            waiting.pop(request, None)
            if self._woken:
                self._woken.discard(request)
            if self.wiring.outbox:
                self._post()
            if waiting and self._reader is None:
                self._hand_over()
        return request

    def listen(self, timeout: float) -> None:
        """Read what arrives within `timeout`, unless another thread is reading already."""
        me = object()
        try:
            if self._reader is None or now() - self._read_at > _ABANDONED:
                self._reader = me
                self._read(timeout, False)
            elif timeout:
                time.sleep(0.001)
        finally:
            if self._reader is me:
                self._reader = None
            if self._waiting and self._reader is None:
                self._hand_over()

    def drain(self) -> None:
        """Wait, up to the timeout, until the nodes that are up have answered everything."""
        end = now() + self._timeout
        while now() < end and self.wiring.is_busy():
            self.listen(0.001)

    def _send(self, request: Request) -> None:
        forks.notice()
        wiring = self.wiring
        if wiring.mutex.locked() and _is_reentered(self):
            wiring.leave(request)
            spawn(self._empty_outbox)
        elif len(self._waiting) < _CROWD:
            wiring.send(request)
        elif request.done or request.owed_since < _NEVER:
            # Its sender may go on at once and keep the others from running, so it must see it
            # written. The first of the senders to get the mutex writes for them all.
            wiring.leave(request)
            wiring.send(None)
        else:
            wiring.leave(request)
            self._post()
        if not self._tending:
            spawn(self._tend, wiring)
            self._tending = True

    def _empty_outbox(self) -> None:
        self.wiring.empty_outbox()  # from this module, so that `_is_reentered` sees the request

    def _post(self) -> None:
        """Empty the outbox, unless a thread that is about to wake will do that in time."""
        try:
            age = now() - self.wiring.outbox[0].since
        except IndexError:
            return
        if age > _LONGEST_LEFT or self._waiting.keys().isdisjoint(self._woken):
            self.wiring.empty_outbox()

    def _hand_over(self) -> None:
        """Wake a follower to read. One that is not asleep yet will find that nobody reads."""
        for request in list(self._waiting):
            if not request.done:
                request.rouse()
                break

    def _follow(self, request: Request, timeout: float) -> None:
        """Sleep until the request is done or the reader leaves."""
        gate = threading.Lock()
        gate.acquire()
        request.wake = partial(self._wake, gate)
        if not request.done and self._reader is not None and not gate.acquire(timeout=timeout):
            if now() - self._read_at > _ABANDONED:
                self._reader = None

    def _wake(self, gate: threading.Lock, request: Request) -> None:
        if request.done:
            self._woken.add(request)
            if request not in self._waiting:  # it saw the answer before it slept
                self._woken.discard(request)
        try:  # noqa: SIM105  # `suppress` would double the cost of a wake-up
            gate.release()
        except RuntimeError:  # its last reply and a hand-over came together
            pass

    def _read(self, timeout: float, alone: bool) -> None:
        # Timeouts are judged by the time before the poll. If this process stalls afterwards,
        # replies that came meanwhile are read before anyone is called late.
        moment = now()
        eager, self._read_at = alone and moment - self._read_at < _BRISK, moment
        wiring = self.wiring
        if wiring.outbox:
            self._post()
        events = wiring.read(timeout, eager)
        if moment >= self._check_due or wiring.changed:
            self._check_due = moment + _SLICE / 5
            with wiring.mutex:
                wiring.check(moment, events)
                if not wiring.subscription:  # there, nobody waits for a node's answer
                    self._expire(moment - _SLICE if events else moment)

    def _expire(self, moment: float) -> None:
        for request, timeout in self._waiting.copy().items():
            if request.sent_at + timeout <= moment:
                for index, address in enumerate(self.settings.nodes):
                    request.answer(index, LockUnavailable(f"{address}: no answer in time"))

    def _tend(self, wiring: Wiring) -> None:
        """Read what nobody waits for, for as long as a lease taken here could be live."""
        while True:
            forks.notice()  # a greenlet outlives a fork, and must not read the parent's replies
            if wiring is not self.wiring:
                return
            outlive(lambda: self.listen(0))
            with wiring.mutex:
                moment = now()
                owing = any(node.refused for node in wiring.nodes)
                if moment - wiring.used_at > self.settings.ttl and not owing:
                    self._tending = False
                    return
                for node in wiring.nodes:
                    node.tend(moment)
            time.sleep(self.settings.poll_interval)


def _is_reentered(fanout: Fanout) -> bool:
    """Say whether a signal handler or a finalizer has called in the middle of one of its requests.

    It would wait for the mutex or the reading of the very thread that it runs in.
    """
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals is globals():
        frame = frame.f_back
    while frame and not (frame.f_globals is globals() and frame.f_locals.get("self") is fanout):
        frame = frame.f_back
    return bool(frame)


_everyone: "weakref.WeakSet[Fanout]" = weakref.WeakSet()


def _after_fork() -> None:
    for fanout in list(_everyone):
        inherited = fanout.wiring
        inherited.close()
        fanout._begin(Wiring(fanout.settings, inherited.subscription, inherited.on_push))


@atexit.register
def _before_exit() -> None:
    forks.notice()
    for fanout in list(_everyone):
        fanout.drain()


forks.on_fork(_after_fork)
