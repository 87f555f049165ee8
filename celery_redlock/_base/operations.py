"""Operations: logic that does no I/O and never sleeps, so that any kind of caller can run it.

An operation is a generator. It yields each `Wait` in turn, and is resumed when that is over. If
its caller is interrupted or cancelled, it is closed. It must then clean up without yielding.
"""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator
from concurrent import futures
lazy import asyncio  # slow to import, and only its users need it

from .clock import now
from .threads import spawn


class Wait:
    """Lasts until another thread calls `finish`, or until a moment by `clock.now`."""

    __slots__ = ("done", "until", "wake")

    def __init__(self, until: float = math.inf) -> None:
        self.done, self.until = False, until
        #: Called by `finish`. It must not block.
        self.wake: Callable[[], object] | None = None

    def finish(self) -> None:
        """End the wait."""
        if not self.done:
            self.done = True
            if self.wake is not None:
                self.wake()

    def block(self, longest: float = math.inf) -> None:
        """Sleep through it in this thread or greenlet."""
        gate = threading.Lock()
        gate.acquire()
        self.wake = gate.release
        if not self.done and (left := min(self.until - now(), longest, 3600)) > 0:
            gate.acquire(timeout=left)

    async def suspend(self) -> None:
        """Sleep through it in this asyncio task."""
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        waker = _wakers.get(loop) or _wakers.setdefault(loop, _LoopWaker())
        self.wake = lambda: waker.wake(loop, future)
        if self.done:
            return
        timer = self.until < math.inf and loop.call_later(self.until - now(), _resolve, future)
        try:
            await future
        finally:
            if timer:
                timer.cancel()


type Operation[T] = Generator[Wait, None, T]


def pause(seconds: float) -> Wait:
    """Make a wait that only time ends."""
    return Wait(now() + seconds)


def in_thread[T](function: Callable[[], T]) -> Operation[T]:
    """Call a function that may block, and keep it off the caller's event loop."""
    outcome: futures.Future[T] = futures.Future()
    over = Wait()

    def call() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:  # noqa: BLE001  # raised by `result`
            outcome.set_exception(error)
        over.finish()

    spawn(call, name="call")
    yield over
    return outcome.result()


class _LoopWaker:
    """Wakes a loop once for all the replies that arrive before it runs."""

    def __init__(self) -> None:
        self._futures: deque[asyncio.Future[None]] = deque()
        self._scheduled = False

    def wake(self, loop: asyncio.AbstractEventLoop, future: asyncio.Future[None]) -> None:
        self._futures.append(future)
        if not self._scheduled:
            self._scheduled = True
            try:
                loop.call_soon_threadsafe(self._resolve_all)
            except RuntimeError:  # the loop is closed
                self._futures.clear()
                self._scheduled = False

    def _resolve_all(self) -> None:
        self._scheduled = False
        while self._futures:
            _resolve(self._futures.popleft())


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


_wakers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _LoopWaker] = (
    weakref.WeakKeyDictionary()
)
