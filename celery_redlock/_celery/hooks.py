"""Where a task's lock is taken and released: around its hooks and its body."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from celery import signals, states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.exceptions import Ignore

from .._lease.lease import Lease, opened
from .._quorum.claims import DELEGATED
from .admission import Admission, admit_in_place
from .body import Run, current_run
from .context import Context
from .header import Header
from .ticket import Ticket

if TYPE_CHECKING:
    from .task import LockedTask


def install(task: "LockedTask") -> None:
    """Wrap the methods on the instance. Celery looks there, and no subclass can override that."""
    task.start_strategy = functools.partial(_start_strategy, task)
    task.before_start = functools.partial(_before_start, task)  # type: ignore[method-assign]
    task.run = _guarded(task)
    task.after_return = functools.partial(_after_return, task)  # type: ignore[method-assign]


def _of_class(task: "LockedTask", name: str) -> Any:
    """Return the method that the instance's wrapper hides."""
    kind = type(task)
    for base in kind.__mro__:
        if name in base.__dict__:
            method = base.__dict__[name]
            return method.__get__(task, kind) if hasattr(method, "__get__") else method
    raise AttributeError(name)


def own_run(task: "LockedTask") -> Run | None:
    """Return the run of the task's current request, if this caller is inside it."""
    run = current_run.get()
    return run if run is not None and run.request is task.request else None


def _start_strategy(task: "LockedTask", *args: Any, **kwargs: Any) -> Any:
    from .worker.strategy import start_strategy  # noqa: PLC0415  # producers need no worker

    return start_strategy(task, _of_class(task, "start_strategy"), *args, **kwargs)


def _before_start(task: "LockedTask", task_id: str, args: Any, kwargs: Any) -> None:
    request = task.request
    try:
        run = _admit(task, request, args, kwargs)
    except Ignore as outcome:
        # Celery copies, formats and pickles the traceback, which costs more than the attempt.
        raise outcome.with_traceback(None) from None
    try:
        if task._tracks_started and not request.is_eager:
            _record_start(task, request)
        _of_class(task, "before_start")(task_id, args, kwargs)
    except BaseException:
        run.finish()
        raise


def _admit(task: "LockedTask", request: Any, args: Any, kwargs: Any) -> Run:
    ticket = None if request.is_eager else Ticket.of(request)
    taken: dict[Lease, None] = {}
    outer = opened.set(taken)
    try:
        if ticket is None:
            return admit_in_place(task, request, args, kwargs)
        return Admission(task, request, ticket).admit(args, kwargs)
    except BaseException:  # a time limit may land before the lease has a run to end it
        for lease in list(taken):
            lease.release()
        raise
    finally:
        opened.reset(outer)


def _after_return(task: "LockedTask", status: str, *args: Any, **kwargs: Any) -> None:
    try:
        _of_class(task, "after_return")(status, *args, **kwargs)
    finally:
        # On a hard time limit Celery calls this in the main process, which has no run.
        _end_run(task, status)


@signals.task_postrun.connect(weak=False)  # type: ignore[untyped-decorator]
def _after_any_outcome(task: Any, task_id: str, state: str | None, **_: Any) -> None:
    """Release where Celery skips `after_return`: Retry, Ignore, Reject and BaseException."""
    try:
        _end_run(task, state)
    except BaseException:  # a time limit, which Celery would swallow; and no later hook releases
        _end_run(task, state)
        raise
    if task.request.replaced_task_nesting and state in states.READY_STATES:
        _end_delegated_claim(task.app, task_id)


def _end_run(task: Any, state: str | None) -> None:
    if run := own_run(task):
        run.end(done=_is_final(task, state))


def _is_final(task: Any, state: str | None) -> bool:
    """Say whether the message is over. A rejected one may be requeued, or replayed by hand."""
    if state == states.FAILURE and task.acks_late:
        return bool(getattr(task, "acks_on_failure", task.acks_on_failure_or_timeout))
    return state not in (None, states.REJECTED)


def _guarded(task: "LockedTask") -> Callable[..., Any]:
    """Wrap `run`. Every way of calling a task ends there, even a `__call__` without `super()`."""

    def begin(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Run, bool]:
        run = current_run.get()
        if run is not None and run.task is task and not run.body_started:
            return run, False
        return admit_in_place(task, None, args, kwargs), True

    def guarded(*args: Any, **kwargs: Any) -> Any:
        run, direct = begin(args, kwargs)
        try:
            with run.body():
                return _of_class(task, "run")(*args, **kwargs)
        finally:
            if direct:
                run.end(done=False)

    async def guarded_coroutine(*args: Any, **kwargs: Any) -> Any:
        run, direct = begin(args, kwargs)
        try:
            with run.body():
                return await _of_class(task, "run")(*args, **kwargs)
        finally:
            if direct:
                run.end(done=False)

    body = _of_class(task, "run")
    return functools.wraps(body)(
        guarded_coroutine if inspect.iscoroutinefunction(body) else guarded
    )


def _record_start(task: "LockedTask", request: Any) -> None:
    """Store STARTED as `track_started` does, but only for an attempt that has the lock."""
    if not (task.ignore_result or request.ignore_result):
        meta = {"pid": os.getpid(), "hostname": request.hostname}
        task.backend.store_result(request.id, meta, states.STARTED, request=request)


def delegate_claim(task: "LockedTask", request: Any) -> None:
    """Keep equal calls out while the task that replaces this one is pending."""
    header = Header.read(request.headers, request.id)
    shares_results = not isinstance(task.backend, DisabledBackend | RPCBackend)
    if header and header.call and shares_results and not request.ignore_result:
        context = task._context
        if isinstance(context.claims.take(header.claim, 0, request.id, wait=False), int):
            context.claims.keep(header.claim, context.unique_ttl, DELEGATED)


def _end_delegated_claim(app: Any, task_id: str) -> None:
    """End the claim of the task, if any, that the finished one with this id replaced."""
    if context := Context.in_use(app):
        context.claims.end_for([task_id])
