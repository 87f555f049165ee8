"""A run: the time for which one call holds its lock, with the body in the middle."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from celery.exceptions import Ignore, Retry, SoftTimeLimitExceeded, TaskPredicate

from ..._base.clock import now
from ..._base.errors import LockLost, RedlockError
from ..._base.operations import Operation
from ..._base.threads import caller
from ..._lease import loss, transactions
from ..._lease.alarm import Alarm
from ..._lease.lease import Lease
from ..._lease.leases import OpenLease, opened
from .. import events
from ..calls.options import is_locked
from ..declared import DeclaredTask
from ..message import Message

current_run: ContextVar[Run | None] = ContextVar("current_run", default=None)


def current_lease() -> Lease:
    """Return the lease of the locked task that is running.

    Raises:
        RedlockError: No locked task is running in this thread, greenlet or asyncio task.
    """
    run = current_run.get()
    if run is None:
        raise RedlockError("current_lease() works only inside a LockedTask or a step of locked()")
    return run.lease


class Run:
    """Begins when the lease is granted, and ends when the task's hooks are done."""

    def __init__(
        self,
        task: DeclaredTask,
        request: Any,
        lease: Lease,
        *,
        fresh: bool,
        message: Message | None = None,
        waited: float = 0.0,
        deadline: float = 0.0,
    ) -> None:
        """Begin. Without `fresh` the lease is an enclosing run's; `message` gets a done mark.

        A worker's run has a `deadline`: when its hard time limit ends.
        """
        self.task, self.request, self.lease = task, request, lease
        # A plain task has a run as a step of a locked workflow.
        options = task._options if is_locked(task) else None
        self._interrupt = options.interrupt if options else True
        self._rivalled = options.rivalled if options else False
        self.task_id: str | None = request.id if request else None
        self.body_started = self.body_ended = self._finished = self._reported = False
        self._over = False
        self._fresh, self._message, self._deadline = fresh, message, deadline
        self._pid, self._caller, self._outer = os.getpid(), caller(), current_run.get()
        self._began = now()
        #: Publishes the retry that the broker would not take.
        self.unsent_retry: Callable[[], None] | None = None
        #: What is to be done once the lock is released.
        self.afterwards: list[Callable[[], object]] = []
        current_run.set(self)
        if fresh:
            lease._open.allow(self._caller)
            events.send(
                events.lock_acquired, task, self.task_id, lease.keys, lease=lease, waited=waited
            )

    @contextmanager
    def body(self, kind: type[Alarm] = Alarm) -> Iterator[None]:
        """Surround the body: interrupt it if the lease is lost, and end the leases it opens."""
        self.body_started = True
        interrupt = self._interrupt
        covered = any(run.lease is self.lease for run in self.enclosing())
        alarm = kind(self.lease) if interrupt and not covered else None
        leases: dict[OpenLease, None] = {}
        outer_leases = opened.get()
        opened.set(leases)
        error: BaseException | None = None
        try:
            try:
                if alarm:
                    alarm.arm()
                elif self._fresh:
                    loss.ordinary().watch(self.lease, self._report_loss)
                if not (interrupt and self.lease.lost):
                    yield
            finally:
                if alarm:
                    alarm.disarm()
        except BaseException as caught:  # noqa: BLE001  # raised again below
            error = caught
        if alarm and error:
            alarm.disarm()  # it may have gone off inside the first call
        self.body_ended = True
        if self._is_current():
            opened.set(outer_leases)
        loss.ordinary().forget(self._report_loss)
        for lease in list(leases):
            lease.release()
        try:
            self.send_retry()
            self._conclude(error)
        except BaseException as outcome:
            if not self._will_autoretry(outcome):
                self.finish()
            raise
        self.finish()

    def start(self) -> Operation[None]:
        """Have its rates count it. The body must follow at once."""
        if self._fresh:
            yield from self.lease._start()

    def start_late(self) -> None:
        """Have its rates count it now, unless they have."""
        if self._fresh and (request := self.lease._open.count_start()):
            self.lease._open.send(request)

    def postpone(self) -> None:
        """Note that the message goes back to wait, and so has not had its run."""
        self._message = None

    def send_retry(self) -> None:
        """Wait for the broker, if a retry is left to publish. Only after the body has ended."""
        if send := self.unsent_retry:
            self.unsent_retry = None
            send()

    def enclosing(self) -> Iterator[Run]:
        """Go through the runs that this one is inside, innermost first."""
        run = self._outer
        while run is not None:
            yield run
            run = run._outer

    @property
    def is_in_hooks(self) -> bool:
        """Whether the caller is its own, before or after the body, and will yet end it."""
        outside = self.body_ended or not self.body_started
        return outside and not self._over and (self._pid, self._caller) == (os.getpid(), caller())

    def sender_id(self) -> str:
        """Return the id of the outermost task that a call from here is sent by, or else "-"."""
        return ["-", *(run.task_id for run in (self, *self.enclosing()) if run.task_id)][-1]

    def finish(self) -> None:
        """Stop counting as a running holder. Celery stores the result before `after_return`."""
        if self._fresh and not self._finished and self.request and self._rivalled:
            self._finished = not self.lease._open.on_loop  # there it is sent, and not waited for
            task, request = self.task, self.request
            unread = task.ignore_result and request.ignore_result and not request.is_eager
            until = None if unread and not task.store_errors_even_if_ignored else self.finish_by
            try:
                self.lease._finish(until)
            except SoftTimeLimitExceeded:  # it is meant for the body, which has ended
                self.lease._finish(until)

    @property
    def finish_by(self) -> float:
        """Until when an outage may hold its result back. A time limit must not fail it for that."""
        return (now() + self._deadline) / 2

    def end(self, *, done: bool) -> None:
        """Release. `done` says that the message has had its run, and no copy should."""
        if self._pid != os.getpid():  # a fork of the body that unwinds through Celery
            return
        if self._fresh and not self._outlasts_its_call():
            self._release(done=done)
        # Last, so that `task_postrun` still finds the run if an interrupt lands above.
        if self._is_current():
            current_run.set(self._outer)
        self._over = True
        while self.afterwards:
            self.afterwards.pop(0)()

    def _is_current(self) -> bool:
        """Say whether the caller is inside it. The collector may end it from inside another."""
        run = current_run.get()
        return run is self or (run is not None and self in run.enclosing())

    def _outlasts_its_call(self) -> bool:
        """Leave the release of a direct or eager call to its caller's transaction, if any."""
        if self.request and not self.request.is_eager:
            return False
        return transactions.keep(self.lease, self._release_late, self.task._options.interrupt)

    def _release_late(self) -> None:
        if self.lease.lost:
            self._report_loss()
        self._release(done=False)

    def _release(self, *, done: bool) -> None:
        task, lease = self.task, self.lease
        if done and self._message and self._message.exposed:
            # A copy can win the lock once one node has our release, and then read the mark from
            # a majority that leaves that node out. So a majority must have the mark first.
            task._context.mark_done(self._message.name, task._context.locker.quorum.size > 1)
        lease._open.forbid(self._caller)
        # Nothing marks a direct call as finishing, so its caller must see the release done.
        lease._end(wait=self.request is None and self._rivalled)
        held = now() - self._began
        events.send(events.lock_released, task, self.task_id, lease.keys, lease=lease, held=held)

    def _conclude(self, error: BaseException | None) -> None:
        if self.lease.lost:
            self._report_loss()
            # A body that swallowed the loss, or turned it into another error, still fails
            # with it. One that has already published its retry or replacement stands by that.
            ordinary = isinstance(error, Exception | None) and not isinstance(error, TaskPredicate)
            explained = isinstance(error, LockLost) and error.args
            if self._interrupt and ordinary and not explained:
                try:
                    self.lease.check()
                except LockLost as lost:
                    raise lost from error
        if error is not None:
            raise error

    def _report_loss(self) -> None:
        if self._fresh and not self._reported:
            self._reported = True
            events.lost(self.task, self.task_id, self.lease.keys, self.lease, now() - self._began)

    def _will_autoretry(self, error: BaseException) -> bool:
        # Then `retry` finishes the run, once the next attempt has taken over the claim.
        never = (Ignore, Retry, *getattr(self.task, "dont_autoretry_for", ()))
        wanted = tuple(getattr(self.task, "autoretry_for", ()))
        return isinstance(error, wanted) and not isinstance(error, never)
