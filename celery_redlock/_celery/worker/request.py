"""Celery's `Request`, changed so that a message is acknowledged only once its body starts.

Until then the broker still has the message, so a task that must wait has nothing to lose.
"""

import functools
import time
from contextlib import suppress
from typing import Any

from billiard.einfo import ExceptionInfo
from celery.exceptions import WorkerLostError
from celery.worker import state
from celery.worker.request import Request

from ..._base.clock import now
from ..._base.errors import LockLost, RedlockError
from ..._base.threads import outlive
from ..._lease.watchdog import supervisor
from ..._quorum.owner import Holder
from .. import events
from ..call import target_of
from ..ticket import Dropped, Repeated, Waiting
from .delivery import Delivery
from .desk import Desk

_MOST_DEATHS = 3


class LockedRequest(Request):  # type: ignore[misc]
    """Mixed in ahead of the task's own `Request` class."""

    desk: Desk
    _accepting = _started = False

    def __init_subclass__(cls) -> None:
        # Celery derives a last class whose `on_success` does not call `super()`.
        if on_success := vars(cls).get("on_success"):

            @functools.wraps(on_success)
            def announcing(self: Any, outcome: Any, **kwargs: Any) -> Any:
                if isinstance(outcome, tuple) and not outcome[0]:
                    self.start()
                return on_success(self, outcome, **kwargs)

            cls.on_success = announcing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.delivery = Delivery(self.desk, self)
        self.desk.pending[self.delivery.serial] = self

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        """Note that the pool has the task, but hold back the acknowledgement and the event."""
        self._accepting = True
        try:
            super().on_accepted(pid, time_accepted)
        finally:
            self._accepting = False
        if self._already_revoked:
            self.acknowledge()

    def acknowledge(self) -> None:
        """Acknowledge, unless the pool has merely accepted the task."""
        if self._accepting or self.acknowledged:
            return
        if (acknowledger := self.desk.acknowledger) and self.delivery.session is self.desk.session:
            acknowledger.ours.add(self.message.delivery_tag)
        super().acknowledge()

    def send_event(self, kind: str, **fields: Any) -> None:
        """Send an event, unless it would call a waiting task started."""
        if kind != "task-started" or not self._accepting:
            super().send_event(kind, **fields)

    def start(self, *, ran: bool = True) -> None:
        """Do what Celery does when a task starts. `ran` is False if it ends without starting."""
        if self._started:
            return
        self._started = True
        if not self.task.acks_late:
            outlive(self.acknowledge)  # after a reconnect it may raise, and must not fail the task
        if ran:
            self.send_event("task-started")
        self.desk.dismiss(self.delivery, ran=ran)

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        """Park a task that must wait, and tell the truth about one that was dropped or killed."""
        error = getattr(exc_info.exception, "exc", exc_info.exception)
        if isinstance(error, Waiting):
            self.withdraw()
            if not self._started and self.delivery.request:
                self.delivery.refund()
                self.desk.park(self.delivery, error)
            return None
        if isinstance(error, Dropped | Repeated):
            self.start(ran=False)
            if isinstance(error, Dropped):
                self.send_event("task-revoked", terminated=False, signum=None, expired=False)
            return super().on_failure(exc_info, *args, **kwargs)
        if not kwargs.get("return_ok"):  # the body's own process did not get to say so
            self.desk.hear()
            if isinstance(error, WorkerLostError) and self._may_try_again():
                self.withdraw()
                return self.desk.post(self.delivery.dispatch)
            self._finish_for_child()
            if isinstance(error, WorkerLostError) and self._was_killed():
                exc_info = _lock_lost(self.name)
                self._report_loss()
                self._mark_done()
                self.acknowledge()
        if not (self._already_cancelled or state.should_terminate is not None):
            self.start()
        return super().on_failure(exc_info, *args, **kwargs)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        """Before Celery stores a hard time limit's failure, stop counting the run as a holder."""
        if not soft:
            self._finish_for_child()
            self.start()
            task = self.task
            if not task.acks_late or getattr(
                task, "acks_on_timeout", task.acks_on_failure_or_timeout
            ):
                self._mark_done()
        super().on_timeout(soft, timeout)

    def _announce_revoked(self, reason: str, terminated: bool, signum: Any, expired: bool) -> Any:
        delivery = self.delivery
        if expired and delivery.exposed_at == 0 and not delivery.header.ambiguous:
            with suppress(RedlockError):
                if self.desk.context.progress(delivery.name):
                    # A copy that comes too late says nothing of the original, which ran in time.
                    state.revoked.discard(self.id)
                    self.withdraw()
                    self._already_revoked = True
                    self.start(ran=False)
                    return self.acknowledge()
        if terminated:
            self._finish_for_child()
        else:
            self._end_claim()
        self.start(ran=False)
        return super()._announce_revoked(reason, terminated, signum, expired)

    def revoked(self) -> bool:
        """Also take it off the books again: one with a countdown is reserved when it falls due."""
        if (revoked := super().revoked()) and self in state.reserved_requests:
            self.withdraw()
        return bool(revoked)

    def withdraw(self) -> None:
        """Take an attempt that ran nothing off the worker's books."""
        state.task_ready(self)
        for other in tuple(state.active_requests):
            if other.id == self.id:  # the original of this copy: `terminate` must still find it
                state.requests[other.id] = other

    def _may_try_again(self) -> bool:
        """Say whether the child died before the body started, and not for the third time."""
        delivery = self.delivery
        delivery.deaths += 1
        # Without the folder, a spawned child had no bell by which to say that it started.
        current = delivery.session is self.desk.session and supervisor.make_folder().exists()
        return current and not self._started and delivery.deaths < _MOST_DEATHS

    def _mark_done(self) -> None:
        if self.delivery.exposed_at <= now():
            self.desk.context.mark_done(self.delivery.name)

    def _end_claim(self) -> None:
        header = self.delivery.header
        if header.call:
            with suppress(RedlockError):
                self.desk.context.claims.end(header.claim, wait=True)

    def _finish_for_child(self) -> None:
        """A call sent after the result is stored must not be dropped in favour of this run."""
        if not self.task._options.rivalled and not self.delivery.header.call:
            return
        locker = self.desk.context.locker
        for bid in locker.keeper.bids_of(self.worker_pid or 0):
            if Holder.of(bid.owner).task_id == self.id:
                locker.locking.finish(bid)
        self._end_claim()

    def _report_loss(self) -> None:
        keys: tuple[str, ...] = ()
        with suppress(RedlockError, TypeError):
            keys = target_of(self.task, self.args, self.kwargs).names
        events.lost(self.task, self.id, keys, None, time.time() - self.time_start)

    def _was_killed(self) -> bool:
        try:
            supervisor.kill_note(supervisor.make_folder(), self.worker_pid).unlink()
        except FileNotFoundError:
            return False
        return True


def _lock_lost(name: str) -> Any:
    try:
        raise LockLost(f"Task {name} lost its lock and did not stop, so its process was killed")
    except LockLost:
        return ExceptionInfo()
