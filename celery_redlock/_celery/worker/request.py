"""Celery's `Request`, changed to tell its `Delivery` what the pool reports.

A message is acknowledged only once its body starts, so a task that must wait has nothing to lose.
"""

import functools
import time
from contextlib import suppress
from typing import Any

from billiard.einfo import ExceptionInfo
from celery.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError
from celery.worker import state

from ..._base.errors import LockLost, RedlockError
from ..._lease.watchdog import supervisor
from .. import events, internals
from ..call import target_of
from ..run.outcomes import Dropped, Repeated, Waiting
from .delivery import Deliveries, Delivery, State, withdraw

_MOST_DEATHS = 3


class LockedRequest(internals.request_base()):  # type: ignore[misc]
    """Mixed in ahead of the task's own `Request` class."""

    deliveries: Deliveries
    worker_pid: Any
    time_start: Any
    _accepting = False
    #: How many children have died while they tried to take its lock.
    _deaths = 0

    def __init_subclass__(cls) -> None:
        # Celery derives a last class whose `on_success` does not call `super()`.
        if on_success := vars(cls).get("on_success"):

            @functools.wraps(on_success)
            def reporting(self: Any, outcome: Any, **kwargs: Any) -> Any:
                try:
                    if not outcome[0]:
                        if self._ran_nothing(outcome[1]):
                            return None
                        self.delivery.start()
                    return on_success(self, outcome, **kwargs)
                finally:
                    self.deliveries.taking.slot_freed()

            cls.on_success = reporting

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.delivery = Delivery(self.deliveries, self)
        # Last, since other threads use whatever is there.
        self.deliveries.received[self.delivery.message.serial] = self

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        """Note that the pool has the task, but hold back the acknowledgement and the event."""
        self._accepting = True
        try:
            super().on_accepted(pid, time_accepted)
        finally:
            self._accepting = False
        if self.was_revoked:
            self.acknowledge()

    def acknowledge(self) -> None:
        """Acknowledge, unless the pool has merely accepted the task."""
        if not self._accepting:
            self.delivery.acknowledge(super().acknowledge)

    def send_event(self, kind: str, **fields: Any) -> None:
        """Send an event, unless it would call a waiting task started."""
        if kind != "task-started" or not self._accepting:
            super().send_event(kind, **fields)

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        """Tell the truth about a task that must wait, was dropped or was killed."""
        error, delivery = getattr(exc_info.exception, "exc", exc_info.exception), self.delivery
        if self._ran_nothing(error):
            return None
        if not kwargs.get("return_ok"):  # the body's own process did not get to say so
            self.deliveries.loop.hear()
            if isinstance(error, WorkerLostError) and self._may_try_again():
                withdraw(self)
                return self.deliveries.loop.post(self._try_again)
            killed = isinstance(error, WorkerLostError) and self._was_killed()
            delivery.end(ran=True, final=killed)
            if killed:
                exc_info = self._report_loss()
                self.acknowledge()
        if internals.was_cancelled(self) or state.should_terminate is not None:
            delivery.give_back()
        else:
            delivery.start()
        store = functools.partial(super().on_failure, exc_info, *args, **kwargs)
        killed = isinstance(error, WorkerLostError | TimeLimitExceeded)
        return delivery.fail(store) if killed and not kwargs.get("return_ok") else store()

    def on_timeout(self, soft: bool, timeout: float) -> None:
        """Before Celery stores a hard time limit's failure, stop counting the run as a holder."""
        report = functools.partial(super().on_timeout, soft, timeout)
        if soft:
            report()
            return
        self.delivery.end(ran=True, final=not self.task.acks_late or self.task.acks_on_timeout)
        self.delivery.start()
        self.delivery.fail(report)

    def on_revoked(self, *, terminated: bool, expired: bool) -> bool:
        """Say whether Celery is to store REVOKED."""
        delivery = self.delivery
        if expired and delivery.has_run_elsewhere():
            # A copy that comes too late says nothing of the original, which ran in time.
            state.revoked.discard(self.id)
            self._ran_nothing(Repeated())
            return False
        delivery.discard()
        delivery.end(ran=terminated)
        return True

    def _ran_nothing(self, outcome: object) -> bool:
        if not isinstance(outcome, Waiting | Dropped | Repeated):
            return False
        withdraw(self)
        if isinstance(outcome, Waiting):
            self.delivery.wait(*outcome.args)
            return True
        self.delivery.discard()
        if isinstance(outcome, Dropped):
            self.send_event("task-revoked", terminated=False, signum=None, expired=False)
        else:
            self.delivery.end()  # a tick that was sent again has claimed again
        self.acknowledge()
        return True

    def _may_try_again(self) -> bool:
        """Say whether the child died before the body started, and not for the third time."""
        self._deaths += 1
        # Without the folder, a spawned child had no pipe by which to say that it started.
        heard = self.delivery.is_connected and supervisor.make_folder().exists()
        return heard and self.delivery.state is State.RECEIVED and self._deaths < _MOST_DEATHS

    def _try_again(self) -> None:
        self.time_start = self.worker_pid = None
        state.task_reserved(self)
        with suppress(TaskRevokedError):
            self.deliveries.consumer.on_task_request(self)

    def _was_killed(self) -> bool:
        try:
            supervisor.kill_note(supervisor.make_folder(), self.worker_pid).unlink()
        except FileNotFoundError:
            return False
        return True

    def _report_loss(self) -> Any:
        keys: tuple[str, ...] = ()
        with suppress(RedlockError, TypeError):
            keys = target_of(self.task, self.args, self.kwargs).names
        events.lost(self.task, self.id, keys, None, time.time() - self.time_start)
        try:
            raise LockLost(
                f"Task {self.name} lost its lock and did not stop, so its process was killed"
            )
        except LockLost:
            return ExceptionInfo()
