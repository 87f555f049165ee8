"""The worker's event loop, as other threads and the pool reach it."""

import os
import select
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from celery.worker import state
from kombu.serialization import prepare_accept_content

from ..._base.clock import now
from ..._base.threads import outlive, spawn
from ..._lease.watchdog import supervisor
from .pipe import Pipe
from .unread import Unread

_LONGEST_RUN, _ERROR_PAUSE = 0.05, 1.0


def is_stopping() -> bool:
    """Say whether the worker has been told to shut down."""
    return state.should_stop is not None or state.should_terminate is not None


def is_here(request: Any) -> bool:
    """Say whether a request that the worker has received is still to run, or running."""
    return not request.acknowledged or request in state.active_requests


class Loop:
    """Runs what is posted to it one thing at a time, where Celery lets tasks be dispatched."""

    def __init__(self, consumer: Any, on_report: Callable[[int], object]) -> None:
        """`on_report` hears what the children announce."""
        self.consumer, self._on_report = consumer, on_report
        #: Stands for the current broker connection; None while there is none.
        self.session: object = None
        self.accept = prepare_accept_content(consumer.app.conf.accept_content)
        self.unread = Unread(consumer)
        self._pipe = Pipe.of(supervisor.make_folder())
        self._posted: deque[Callable[[], object]] = deque()
        self._woken = False
        if consumer.hub is None:
            spawn(self._serve, os.getpid(), name="deliveries")

    def open(self) -> None:
        """Begin a broker connection."""
        self.session = object()
        self._receive = self.consumer.create_task_handler()
        if self.consumer.hub is not None:
            self.consumer.hub.add_reader(self._pipe.fileno, self._work)

    def close(self) -> None:
        """End a broker connection."""
        self.session = None
        if self.consumer.hub is not None:
            self.consumer.hub.remove(self._pipe.fileno)

    def post(self, action: Callable[[], object]) -> None:
        """Have `action` run in the loop. Safe from any thread."""
        self._posted.append(action)
        if not self._woken:  # so the pipe always has room for the children
            self._woken = True
            self._pipe.write()

    def deliver(self, message: Any, then: Callable[[], object] = lambda: None) -> None:
        """Give Celery a message as if the broker had. Without a connection, give it back."""

        def receive() -> None:
            try:
                if self.session is None or is_stopping():
                    message.channel.give_back()
                else:
                    self._receive(message)
            except Exception:  # as when the result backend cannot store that it has expired
                self.consumer.timer.call_after(_ERROR_PAUSE, message.channel.give_back)
                raise
            finally:
                then()

        if self.consumer.pool.is_green:  # a full green pool blocks its caller
            spawn(outlive, receive, name="delivery")
        else:
            self.post(receive)

    def hear(self) -> None:
        """Read the children's reports."""
        for serial in self._pipe.read():
            self._on_report(serial)
        if self._woken or self._posted:  # that write was for the loop, which must still see it
            self._pipe.write()

    def _work(self) -> None:
        serials = self._pipe.read() if self.session else []
        self._woken = False
        for serial in serials:
            self._on_report(serial)
        # On the solo pool a delivery runs a whole task, and the loop has its own work to do.
        pause_at = now() + _LONGEST_RUN
        while self._posted and now() < pause_at:
            outlive(self._posted.popleft())
        if self._posted:
            self._pipe.write()

    def _serve(self, pid: int) -> None:
        connected_at = now()
        while pid == os.getpid():  # a greenlet outlives a fork
            if self.session:
                select.select([self._pipe.fileno], [], [], 1.0)
                connected_at = now()
            else:  # it may have stopped, and then the pipe is for the process's next worker
                time.sleep(min(0.01 + (now() - connected_at) / 20, 1.0))
            self._work()
