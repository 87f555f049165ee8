"""Where a task's lock is taken and released: around Celery's tracer and the task's hooks."""

import functools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from celery import signals, states
from celery.exceptions import Ignore, Reject

from ..._base.errors import RedlockError
from .. import delegation, internals, steps
from ..declared import DeclaredTask
from ..message import Message
from . import step_guard
from .admission import Admission
from .arguments import Arguments
from .body import Run, current_run
from .calling import Start, guard_run, of_class, starting
from .in_place import admitting
from .outcomes import Repeated, Waiting

#: The admission of the message that the tracer has been given, until `before_start` takes it.
_admission: ContextVar[Admission | None] = ContextVar("admission", default=None)


def install(task: DeclaredTask) -> None:
    """Wrap the methods on the instance. Celery looks there, and no subclass can override that."""
    task.before_start = functools.partial(_before_start, task)  # type: ignore[method-assign]
    task.run = guard_run(task)
    task.after_return = functools.partial(_after_return, task)  # type: ignore[method-assign]


def own_run(task: DeclaredTask) -> Run | None:
    """Return the run of the task's current request, if this caller is inside it.

    An interrupt may have kept a run inside it from ending.
    """
    run = current_run.get()
    return run and next((r for r in (run, *run.enclosing()) if r.request is task.request), None)


def spare_autoretry(task: DeclaredTask) -> None:
    """Raise a refusal past `autoretry_for`, which is for the body's errors."""
    if (start := starting.get()) and start.task is task and start.autoretrying:
        start.autoretrying = False
        start.raise_refusal()


def trace(
    task: DeclaredTask, tracer: Any, task_id: str, args: Any, kwargs: Any, request: Any = None
) -> Any:
    """Stand before a worker's tracer, and keep a message that is not to run out of it."""
    if (message := Message.of(request or {})) is None:
        return step_guard.trace(task, tracer, task_id, args, kwargs, request)
    admission = Admission(task, request, message)
    try:
        if not task._keys_need_prerun:
            with _as_request(task, request) if task._options.calls_user else nullcontext():
                outcome = admission.decide(args, kwargs)
            if isinstance(outcome, Waiting | Repeated):
                admission.report(outcome)
                if isinstance(outcome, Repeated):
                    steps.end(task._context, admission.carried)
                return internals.untraced(outcome)
        _admission.set(admission)
        return step_guard.trace(task, tracer, task_id, args, kwargs, request)
    finally:
        _admission.set(None)
        starting.set(None)
        admission.abandon()


@contextmanager
def _as_request(task: DeclaredTask, request: Mapping[str, Any]) -> Iterator[None]:
    task.push_request(request, **{**request, "called_directly": False})
    try:
        yield
    finally:
        task.pop_request()


def _before_start(task: DeclaredTask, task_id: str, args: Any, kwargs: Any) -> None:
    request = task.request
    start = Start(task, request, Arguments(tuple(args), dict(kwargs)), outer=starting.get())
    starting.set(start)
    try:
        start.run = _admit(start, args, kwargs)
    except Ignore as outcome:
        # Celery copies, formats and pickles the traceback, which costs more than the attempt.
        raise outcome.with_traceback(None) from None
    except (RedlockError, TypeError) as error:
        start.refusal = error
        return
    try:
        if task._tracks_started and not request.is_eager:
            _record_start(task, request)
        of_class(task, "before_start")(task_id, args, kwargs)
    except BaseException:
        start.run.finish()
        raise


def _admit(start: Start, args: Any, kwargs: Any) -> Run:
    task, admission = start.task, _admission.get()
    if admission is None or start.request.is_eager:
        return task._context.locker.quorum.run(admitting(task, start.request, args, kwargs))
    _admission.set(None)
    # A key of the user's own code may depend on what `task_prerun` has just set up.
    doubtful = task._options.calls_user and len(signals.task_prerun.receivers) > 1  # one is ours
    if admission.outcome is None or (doubtful and not admission.is_for(args, kwargs)):
        task._keys_need_prerun = True
        admission.decide(args, kwargs)
    start.admission = admission
    try:
        return admission.carry_out(start.request)
    except (Waiting, Repeated) as outcome:
        admission.report(outcome)
        raise


def _after_return(task: DeclaredTask, status: str, *args: Any, **kwargs: Any) -> None:
    try:
        of_class(task, "after_return")(status, *args, **kwargs)
    finally:
        # On a hard time limit Celery calls this in the main process, which has no run.
        _end_run(task, status)


@signals.task_postrun.connect(weak=False)  # type: ignore[untyped-decorator]
def _after_any_outcome(task: Any, state: str | None, retval: object = None, **_: Any) -> None:
    """Release where Celery skips `after_return`: Retry, Ignore, Reject and BaseException."""
    try:
        _end_run(task, state)
    except BaseException:  # a time limit, which Celery would swallow; and no later hook releases
        _end_run(task, state)
        raise
    request = task.request
    again = isinstance(retval, Waiting) or (isinstance(retval, Reject) and retval.requeue)
    goes_on = (
        again or state in (states.SUCCESS, states.RETRY) or "redlock_replaced" in vars(request)
    )
    if request.stamps and not goes_on:
        delegation.end(task.app, request, succeeded=False)
    if (start := starting.get()) and start.request is request:
        starting.set(start.outer)
        if start.admission and start.refusal and not start.run and _is_final(task, state):
            start.admission.refused_for_good()
    if (step := steps.current.get()) and step.request is request:
        step.is_final = state is not None and not again


def _end_run(task: Any, state: str | None) -> None:
    if run := own_run(task):
        run.end(done=_is_final(task, state))


def _is_final(task: Any, state: str | None) -> bool:
    """Say whether the message is over. A rejected one may be requeued, or replayed by hand."""
    if state == states.FAILURE and task.acks_late:
        return bool(task.acks_on_failure)
    return state not in (None, states.REJECTED)


def _record_start(task: DeclaredTask, request: Any) -> None:
    """Store STARTED as `track_started` does, but only for an attempt that has the lock."""
    if not (task.ignore_result or request.ignore_result):
        meta = {"pid": os.getpid(), "hostname": request.hostname}
        task.backend.store_result(request.id, meta, states.STARTED, request=request)
