"""A thread that runs while there is work, and for a while after."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from .clock import now
from .forks import Owned
from .threads import log, native, spawn, spawn_native

_PAUSE_AFTER_ERROR = 0.05


@dataclass
class _Run:
    #: False from the moment at which new work needs a new thread.
    serving: bool = True
    ended: bool = False
    thread: threading.Thread | None = None


class Background(Owned):
    """Calls `_step` again and again. Whoever gives it work calls `start` afterwards."""

    def __init__(self, name: str, linger: float, *, unpatched: bool = False) -> None:
        """The thread ends after `linger` idle seconds. No greenlet can starve one `unpatched`."""
        super().__init__()
        self._name, self._linger, self._unpatched = name, linger, unpatched
        new_lock = native("_thread", "allocate_lock") if unpatched else threading.Lock
        #: Callers that race may each start a thread. Only one at a time takes steps.
        self._stepping = new_lock()
        self._alarm_clock = new_lock()
        self._run = _Run(serving=False, ended=True)
        self._used = self._stopping = False

    def start(self) -> None:
        """Make sure that the thread runs. This never blocks."""
        self._used = True
        if not self._run.serving:
            run, launch = _Run(), spawn_native if self._unpatched else spawn
            run.thread = launch(self._serve, run, name=self._name)
            self._run = run

    def wake(self) -> None:
        """Cut the thread's sleep short."""
        with suppress(RuntimeError):
            self._alarm_clock.release()

    def stop(self, timeout: float) -> None:
        """End the thread unless it is needed, and wait for that. `start` begins another."""
        run, end = self._run, now() + timeout
        while not (run.ended or self._is_needed()) and now() < end:
            self._stopping = True
            self.wake()
            time.sleep(0.001)
        self._stopping = False
        if run.ended and run.thread and run.thread.is_alive():
            run.thread.join(timeout)

    def _step(self) -> None:
        """Do what is due, and sleep until there may be more."""
        raise NotImplementedError

    def _is_needed(self) -> bool:
        """Say whether there is work."""
        raise NotImplementedError

    def _on_idle(self) -> None:
        """Tidy up, as the thread ends."""

    def _sleep(self, seconds: float) -> None:
        self._alarm_clock.acquire(timeout=seconds)

    def _serve(self, run: _Run) -> None:
        try:
            with self._stepping:
                self._loop(run)
        finally:
            run.serving, run.ended = False, True

    def _loop(self, run: _Run) -> None:
        busy_at = now()
        while not self.inherited:  # a greenlet outlives a fork
            if self._used or self._is_needed():
                self._used, busy_at = False, now()
            elif self._stopping or now() - busy_at > self._linger:
                # Cleared before the last look, so that work which comes later starts a new thread.
                run.serving = False
                if not self._used:
                    self._on_idle()
                    return
                run.serving = True
            try:
                self._step()
            except Exception:  # noqa: BLE001
                log.exception("A background step failed and will be tried again")
                self._sleep(_PAUSE_AFTER_ERROR)
        self.disown()
