"""Deciding, before a body starts, whether it runs, waits or is dropped."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from celery import canvas
from celery._state import get_current_worker_task
from celery.app.task import Context as Request
from celery.exceptions import SoftTimeLimitExceeded

from .._base.chance import new_name
from .._base.clock import now, wall
from .._base.errors import ConfigurationError, DuplicateTask, LockUnavailable, RedlockError
from .._base.threads import caller, log
from .._lease.block import reenter
from .._lease.hold import Lifetime
from .._lease.lease import Lease
from .._lease.target import Target
from .._lease.waiting import acquire, timeout_error
from .._lease.watchdog import supervisor
from .._quorum.locking import Refusal
from .._quorum.marks import Reading
from .._quorum.owner import Holder
from .._quorum.votes import Kind
from . import events, ticket
from .body import Run
from .call import call_name, target_of, usual_scope
from .calls.scope import Route
from .ticket import Dropped, Repeated, Ticket, Waiting

if TYPE_CHECKING:
    from .task import LockedTask

_RECHECK = 0.1
_DAY = 86_400
#: How long a call outside a worker waits for nodes that may never have been there.
_FIRST_CONTACT = 3.0
#: What a request to the nodes can raise. In a worker that has started, a refusal is an outage too.
_OUTAGES = (LockUnavailable, ConfigurationError)


def admit_in_place(
    task: "LockedTask",
    request: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    lifetime: Lifetime | None = None,
) -> Run:
    """Wait in this thread. For eager calls, and direct ones, which have no `request`."""
    options, locker = task._options, task._context.locker
    task_id = request.id if request else None
    outer, target = reenter(locker, caller(), target_of(task, args, kwargs))
    if outer is not None and not target.names:
        return Run(task, request, outer, fresh=False)
    scope = usual_scope(task, args, kwargs, queued=False) if _is_scoped(task) else ""
    label, began = Holder.label(task.name, task_id, scope=scope), now()
    linked = (request and _is_linked(request)) or is_errback(args)
    droppable, heard_at = options.drop and not linked and not _in_local_workflow(), began

    def attempt(place: bytes) -> Lease | Refusal:
        nonlocal heard_at
        outcome = locker.attempt(target, label, place, options.max_hold, lifetime=lifetime)
        if isinstance(outcome, Lease):
            return outcome
        if droppable and _is_rival(task, outcome.holder, scope):
            raise DuplicateTask(events.dropped(task, task_id, target.names, _held(target, outcome)))
        if not outcome.outage or outcome.guarded_for:
            heard_at = now()
        elif supervisor.folder is not None:
            outcome = outcome._replace(outage=LockUnavailable(*outcome.outage.args))
        elif request or not locker.quorum.fanout.wiring.greetings:
            if now() - heard_at > _FIRST_CONTACT:
                raise LockUnavailable(
                    f"{outcome.outage}. Eager and direct calls take their lock too: start Redis, "
                    "or in tests set redlock_nodes to 'memory://'."
                )
        events.waiting(task, task_id, target.names, outcome.holder, now() - began)
        return outcome

    lease = acquire(locker, target, options.max_wait, attempt, _RECHECK if droppable else _DAY)
    return Run(task, request, lease, fresh=True, waited=now() - began)


def is_errback(args: Sequence[Any]) -> bool:
    """Say whether Celery is calling an errback with `(request, exc, traceback)`."""
    return bool(args) and isinstance(args[0], Request)


def _is_scoped(task: "LockedTask") -> bool:
    """Say whether the task's calls are dropped only for a holder in their own scope."""
    return task._options.drop and not task._options.shared


def _is_rival(
    task: "LockedTask", holder: Holder | None, scope: str, timeout: float = math.inf
) -> bool:
    """Say whether a call may be dropped in this holder's favour: whether it will do its work."""
    if holder is None or (_is_scoped(task) and holder.scope != scope):
        return False
    with suppress(*_OUTAGES):
        return not (
            holder.task_id and task._context.cancellations.covers(holder.task_id, None, timeout)
        )
    return False


class Admission:
    """One attempt of a message in a worker. It never waits: the main process does that."""

    def __init__(self, task: "LockedTask", request: Any, given: Ticket) -> None:
        self._task, self._request, self._ticket = task, request, given
        self._options, self._context, self._header = task._options, task._context, given.header
        #: Set if another copy of the message may be about.
        self._message = given.message if now() >= given.exposed_at else ""
        self._killed_at = now() + given.time_limit
        self._waited = max(wall() - self._header.since, 0) if self._header.since else 0.0

    def admit(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Run:
        """Return the run, or raise what ends this attempt."""
        task, request, options = self._task, self._request, self._options
        try:
            call = self._scope = ""
            # Nobody may collapse into a run that will not store the result they expect.
            if options.unique == "until_done" and (task.ignore_result or not request.ignore_result):
                call = self._header.call or call_name(task, args, kwargs, self._scope_of(True))
            if _is_scoped(task):
                self._scope = self._scope_of(False)
            self._target = target_of(
                task, args, kwargs, call, self._message, self._header.also or ()
            )
        except (ConfigurationError, TypeError):
            with suppress(RedlockError):
                self._end_claim(wait=True)
            raise
        lease = self._in_time(self._acquire)
        return Run(task, request, lease, fresh=True, message=self._message, waited=self._waited)

    def widen(self, more: Target) -> Run:
        """Take further keys for a run that has not begun its body, or wait for all of them."""
        held = self._target
        self._header = self._header._replace(also=[*(self._header.also or ()), *more.names])
        self._target = Target(
            more.names + held.names, more.keys + held.keys, more.limits + held.limits, held.linger
        )
        lease = self._in_time(lambda: self._attempt(more))
        return Run(self._task, None, lease, fresh=True)

    def announce(self) -> None:
        """Have the message acknowledged, since its body is about to start."""
        ticket.announce_start(self._ticket.serial)

    def _scope_of(self, queued: bool) -> str:
        scopes, route = self._context.scopes, Route.of_request(self._request)
        if (tenant := self._header.tenant) is None:
            tenant = scopes.tenant_of_message(self._request.headers)
        if tenant is None:
            return new_name()
        return scopes.name(tenant, route.address, route.priority if queued else 0)

    def _in_time(self, acquire: Callable[[], Lease]) -> Lease:
        try:
            return acquire()
        except _OUTAGES as outage:
            self._refused(Refusal(outage=outage))
        except SoftTimeLimitExceeded:
            slow = LockUnavailable("The nodes took longer than the time limit")
            self._refused(Refusal(outage=slow))

    def _attempt(self, target: Target) -> Lease:
        request = self._request
        label = Holder.label(self._task.name, request.id, request.hostname, self._scope)
        outcome = self._context.locker.attempt(
            target, label, self._ticket.place, self._options.max_hold, self._patience()
        )
        if isinstance(outcome, Refusal):
            self._refused(outcome)
        return outcome

    def _acquire(self) -> Lease:
        options = self._options
        if options.debounce and self._header.stamp:
            self._yield_to_later_call()
        # A grant starts a cooldown, and has other calls dropped or collapsed in its favour. So a
        # message that is not to run must find that out before its attempt, as well as after.
        if options.cooldown or options.drop or options.unique == "until_done":
            if self._yield_to_copy() == "running":
                message_key = self._context.key("message", self._message)
                self._refused(Refusal(self._target.keys.index(message_key)))
            self._yield_to_later_run()
        outcome = self._attempt(self._target)
        try:
            self._yield_to_copy()
            if self._task._singleton and self._header.call:
                self._supersede_earlier_calls(age=self._yield_to_later_run(outcome))
            # From here on an "until_start" call must not collapse into this run: it would be
            # missed. An "until_done" claim is now carried by the lease.
            self._end_claim(wait=options.unique != "until_done")
        except (*_OUTAGES, SoftTimeLimitExceeded):
            outcome.release()
            raise
        return outcome

    def _refused(self, refusal: Refusal) -> NoReturn:
        request, holder, max_wait = self._request, refusal.holder, self._options.max_wait
        # A retry, a copy, and a task that its holder queued all meet a holder that is no rival.
        if self._droppable and holder and holder.task_id not in _own_ids(request):
            if _is_rival(self._task, holder, self._scope, self._patience()):
                self._drop(_held(self._target, refusal))
        if max_wait is not None and self._waited >= max_wait:
            try:
                self._forgo()
            except _OUTAGES:  # the call fails all the same, and must swallow no other
                with suppress(*_OUTAGES):
                    self._end_claim(wait=True)
            raise timeout_error(self._target, max_wait, holder) from refusal.outage
        self._wait(refusal)

    def _wait(self, refusal: Refusal) -> NoReturn:
        events.waiting(
            self._task, self._request.id, self._target.names, refusal.holder, self._waited
        )
        outage, recheck = str(refusal.outage or ""), self._droppable and not refusal.holder
        raise Waiting(
            self._target, refusal.key_index, outage, refusal.guarded_for, recheck, self._header.also
        )

    @property
    def _droppable(self) -> bool:
        request, member = self._request, self._header.member
        # Without our header, a chord's body looks like any task that another has sent.
        if member or (member is None and request.parent_id) or _is_linked(request):
            return False
        return self._options.drop and not request.retries and not request.replaced_task_nesting

    def _yield_to_copy(self) -> str:
        """Stop if a copy of the message has run. Otherwise return its `Context.progress`."""
        if not self._message or self._header.ambiguous:
            return ""
        progress = self._context.progress(self._message, self._patience())
        if progress == "done":
            name, task_id = self._task.name, self._request.id
            log.info("Task %s[%s] has run already; skipping this copy", name, task_id)
            self._end_claim(wait=False)  # a tick that was sent again has claimed again
            raise Repeated
        return progress

    def _yield_to_later_call(self) -> None:
        marks = self._read("latest").marks
        if marks and marks[0][0] > self._header.stamp and marks[0][1] != self._header.task_id:
            stamp, later = marks[0]
            if not self._context.cancellations.covers(later, stamp, self._patience()):
                self._drop(f"superseded by the later call {later}")

    def _yield_to_later_run(self, lease: Lease | None = None) -> float:
        """Drop a singleton's call that is older than the last run. Otherwise return its age."""
        header = self._header
        if not (self._task._singleton and header.call and header.stamp):
            return 0.0
        reading = self._read("began")
        later = [id_ for at, id_ in reading.marks if at > header.stamp and id_ != header.task_id]
        if len(later) >= self._context.locker.quorum.majority and not (
            self._context.cancellations.covers(later[0], None, self._patience())
        ):
            if lease is not None:
                lease.release()
            self._drop(f"superseded by {later[0]}, which began after it was sent")
        return max(reading.fresh_stamp - header.stamp, 0) / 1e6

    def _supersede_earlier_calls(self, age: float) -> None:
        context, header = self._context, self._header
        # The older this call, the longer the backlog behind it.
        lasts = context.unique_ttl + min(age, _DAY)
        context.marks.write(context.key("began", header.call), header.task_id, lasts)
        # Whichever queued call has the claim is superseded now, and must not swallow later ones.
        context.claims.clear(header.call)

    def _patience(self) -> float:
        """Say how long a request may take. A time limit must not fail a task that never ran."""
        return (self._killed_at - now()) / 2

    def _read(self, kind: Kind) -> Reading:
        key = self._context.key(kind, self._header.call)
        return self._context.marks.read(key, timeout=self._patience())

    def _drop(self, reason: str) -> NoReturn:
        task, request = self._task, self._request
        self._forgo()
        error = DuplicateTask(events.dropped(task, request.id, self._target.names, reason))
        ignored = task.ignore_result or request.ignore_result
        store = not ignored or task.store_errors_even_if_ignored
        task.backend.mark_as_failure(request.id, error, request=request, store_result=store)
        if self._message:
            self._context.mark_done(self._message)
        raise Dropped(str(error))

    def _forgo(self) -> None:
        """Prepare to store a result without running. A copy must leave the original's alone."""
        if self._yield_to_copy() == "running":
            self._wait(Refusal())
        self._end_claim(wait=True)

    def _end_claim(self, *, wait: bool) -> None:
        # By the header, not our options: in a rolling deploy the producer's may be newer.
        if self._header.call:
            self._context.claims.end(self._header.claim, wait=wait, timeout=self._patience())


def _own_ids(request: Any) -> set[str]:
    return {request.id, request.parent_id} - {None}


def _is_linked(request: Any) -> bool:
    # The last task of a chain has an empty chain; any other task has none.
    return request.chain is not None or bool(request.chord or request.callbacks or request.errbacks)


def _in_local_workflow() -> bool:
    """Say whether this call is one of a chunk, or a step of an eager chain or chord."""
    if (outer := get_current_worker_task()) and outer.name in ("celery.map", "celery.starmap"):
        return True
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_globals is vars(canvas):
            if isinstance(frame.f_locals.get("self"), canvas._chain | canvas._chord):
                return True
    return False


def _held(target: Target, refusal: Refusal) -> str:
    cooling = target.linger and refusal.key_index == len(target.keys) - 1
    return (
        f"the lock on {target} is {'cooling down after' if cooling else 'held by'} {refusal.holder}"
    )
