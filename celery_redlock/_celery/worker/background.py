"""The thread that talks to the backlogs, so that the worker's loop never waits for them."""

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ..._base.clock import now
from ..._base.errors import RedlockError
from ..._base.threads import log, spawn
from ..backlog import stores
from ..backlog.base import Backlog, Store
from ..context import Context

_IDLE = 0.25


class Background:
    """Runs jobs in order, and then its steps. It owns a connection to the broker."""

    def __init__(self, context: Context, name: str = "backlog") -> None:
        self._context, self._name = context, name
        #: Each returns in how many seconds it wants to run again.
        self.steps: list[Callable[[], float]] = []
        self._jobs: deque[Callable[[], object]] = deque()
        # Not a queue or an event: Celery shuts down in a signal handler, inside any of our calls.
        self._asleep = threading.Lock()
        self._store: Store | None = None
        self._backlogs: dict[str, Backlog] = {}
        self._quiet_until = self._heartbeat_due = 0.0

    def start(self) -> None:
        """Start the thread."""
        spawn(self._run, os.getpid(), name=self._name)

    def submit(self, job: Callable[[], object]) -> None:
        """Have `job` run in the thread. Safe from any thread."""
        self._jobs.append(job)
        self.wake()

    def wake(self) -> None:
        """Have the steps run soon."""
        with suppress(RuntimeError):
            self._asleep.release()

    def flush(self, timeout: float) -> None:
        """Wait until the jobs so far have run, and the steps after them."""
        done = threading.Lock()
        done.acquire()
        self.submit(lambda: self.submit(done.release))
        done.acquire(timeout=timeout)

    # The rest is for the thread itself.

    @property
    def store(self) -> Store:
        """The connection, opened when it is needed."""
        if self._store is None:
            self._store = stores.connect(self._context)
        return self._store

    def backlog(self, queue: str) -> Backlog:
        """Return a queue's backlog."""
        if queue not in self._backlogs:
            self._backlogs[queue] = self.store.backlog(queue)
        return self._backlogs[queue]

    def fail(self, error: Exception) -> None:
        """Report an error, and start afresh with the broker unless it is the lock nodes'."""
        if now() > self._quiet_until:
            self._quiet_until = now() + self._context.locker.settings.ttl
            log.warning(
                "The backlog cannot be used just now, and will be tried again: %s: %s",
                type(error).__name__,
                error,
            )
        if self._store is not None and not isinstance(error, RedlockError):
            store, self._store, self._backlogs = self._store, None, {}
            stores.disconnect(store.connection)

    def _run(self, pid: int) -> None:
        while pid == os.getpid():  # a greenlet outlives a fork
            for _ in range(len(self._jobs)):
                self._attempt(self._jobs.popleft())
            pauses = [self._attempt(step) for step in (*self.steps, self._keep_alive)]
            if not self._jobs:
                self._asleep.acquire(timeout=max(min(_IDLE, *pauses), 0))

    def _keep_alive(self) -> None:
        if self._store is not None and now() >= self._heartbeat_due:
            self._heartbeat_due = now() + 1
            self._store.heartbeat()

    def _attempt(self, action: Callable[[], object]) -> float:
        try:
            pause = action()
        except Exception as error:  # noqa: BLE001  # each transport has errors of its own
            self.fail(error)
            return _IDLE
        return pause if isinstance(pause, int | float) else _IDLE
