"""Raising `LockLost` in one coroutine, and in none of the others on its event loop."""

import asyncio
from collections.abc import Coroutine, Generator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from .._base.errors import LockLost
from .alarm import Alarm
from .lease import Lease

_innermost: ContextVar[Interruptible[Any]] = ContextVar("interruptible")


class _LostWhileSuspended(LockLost, asyncio.CancelledError):
    """Users catch the first. asyncio's locks and queues tidy up only after the second."""


class Interruptible[T]:
    """Awaits a coroutine in which a `CoroutineAlarm` may be armed."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self.coroutine: Any = coroutine
        self.task: Any = asyncio.current_task()
        self._interrupted = False

    def interrupt(self) -> None:
        """End what the coroutine is waiting for. Only for a callback of its loop."""
        self._interrupted = self._interrupted or self.task.cancel()

    def __await__(self) -> Generator[Any, Any, T]:
        outer, error = _innermost.set(self), None
        try:
            while True:
                awaited = self.coroutine.throw(error) if error else self.coroutine.send(None)
                try:
                    yield awaited
                    error = self._translate(None)
                except GeneratorExit:
                    raise
                except BaseException as thrown:  # noqa: BLE001  # passed on above
                    error = self._translate(thrown)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        finally:
            error = None
            self.coroutine.close()
            with suppress(ValueError):  # the collector closes it in another context
                _innermost.reset(outer)

    def _translate(self, error: BaseException | None) -> BaseException | None:
        """Turn our own cancellation into `LockLost`, and let anyone else's through."""
        if not self._interrupted:
            return error
        self._interrupted = False
        return error if self.task.uncancel() else _LostWhileSuspended()


class CoroutineAlarm(Alarm):
    """Rings at the `await` where the body is suspended, or in the main thread while it runs."""

    def __init__(self, lease: Lease) -> None:
        super().__init__(lease)
        self._body, self._greenlet, self._shares_thread = _innermost.get(), None, True

    @classmethod
    def if_possible(cls) -> type[Alarm]:
        """Return this class inside an `Interruptible`, and the thread's alarm elsewhere."""
        body = _innermost.get(None)
        return cls if body and body.task is asyncio.current_task() else Alarm

    def _is_running(self) -> bool:
        # A task that the body starts eagerly takes its first step on the body's stack.
        task = self._body.task
        return self._body.coroutine.cr_running and asyncio.current_task(task.get_loop()) is task

    def _post(self) -> None:
        super()._post()
        with suppress(RuntimeError):  # the loop is closed
            self._body.task.get_loop().call_soon_threadsafe(self._interrupt)

    def _interrupt_thread(self) -> None:
        """Do nothing: the exception would land in whichever coroutine runs next."""

    def _interrupt(self) -> None:
        if self._armed:
            self._armed = False
            self._body.interrupt()
