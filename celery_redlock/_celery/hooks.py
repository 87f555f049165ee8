"""Where a task's lock is taken and released: around its hooks and its body."""

import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING, Any

from celery import Task, signals, states
from celery._state import get_current_worker_task as current_worker_task
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.exceptions import Ignore

from .._base.errors import RedlockError
from .._base.threads import native, outlive
from .._lease.hold import Hold, Lifetime, opened
from .._lease.watchdog import supervisor
from .._quorum.claims import DELEGATED
from .admission import Admission, admit_in_place, is_errback
from .arguments import Arguments, uncovered
from .body import Run, current_run
from .calls.decorators import around, with_innermost
from .context import Context
from .header import Header
from .ticket import Ticket

if TYPE_CHECKING:
    from .task import LockedTask


@dataclass
class _Start:
    """A call on its way from `before_start` to its body, through the user's own code."""

    run: Run
    arguments: Arguments
    #: Set for a message that is not acknowledged yet.
    admission: Admission | None = None


_starting: ContextVar[_Start | None] = ContextVar("starting", default=None)
#: The request that could not get its lock, and why.
_refusal: ContextVar[tuple[Any, Exception] | None] = ContextVar("refusal", default=None)
#: The starts that are inside a user's `__call__`, which may hand the body to another thread.
_calling: dict[int, _Start] = {}


def install(task: "LockedTask") -> None:
    """Wrap the methods on the instance. Celery looks there, and no subclass can override that."""
    task.start_strategy = functools.partial(_start_strategy, task)
    task.before_start = functools.partial(_before_start, task)  # type: ignore[method-assign]
    task.run = _guarded(task)
    task.after_return = functools.partial(_after_return, task)  # type: ignore[method-assign]


def guard_call(task_class: Any) -> None:
    """Keep a user's `__call__` from running for a call that has no lock."""
    call = task_class.__call__
    if call is Task.__call__ or hasattr(call, "_guarded"):
        return

    @functools.wraps(call)
    def guarded(task: "LockedTask", /, *args: Any, **kwargs: Any) -> Any:
        raise_refusal(task)
        if (start := _start_of(task)) is None:
            return call(task, *args, **kwargs)
        try:
            _calling[id(start)] = start
            return call(task, *args, **kwargs)
        finally:
            _calling.pop(id(start), None)

    guarded._guarded = True  # type: ignore[attr-defined]
    task_class.__call__ = guarded


def raise_refusal(task: "LockedTask") -> None:
    """Raise what kept the current request from its lock, if anything did.

    It is raised in place of the body, because that is all that error trackers wrap.
    """
    if (refusal := _refusal.get()) and refusal[0].id == task.request.id:
        raise refusal[1]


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
        start = _admit(task, request, args, kwargs)
    except Ignore as outcome:
        # Celery copies, formats and pickles the traceback, which costs more than the attempt.
        raise outcome.with_traceback(None) from None
    except (RedlockError, TypeError) as error:
        _refusal.set((request, error))
        return
    _starting.set(start)
    try:
        if task._tracks_started and not request.is_eager:
            _record_start(task, request)
        _of_class(task, "before_start")(task_id, args, kwargs)
    except BaseException:
        start.run.finish()
        raise


def _admit(task: "LockedTask", request: Any, args: Any, kwargs: Any) -> _Start:
    ticket = None if request.is_eager else Ticket.of(request)
    arguments = Arguments(tuple(args), dict(kwargs))
    taken: dict[Hold, None] = {}
    outer = opened.set(taken)
    try:
        if ticket is None:
            return _Start(admit_in_place(task, request, args, kwargs), arguments)
        admission = Admission(task, request, ticket)
        return _Start(admission.admit(args, kwargs), arguments, admission)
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
    if (refusal := _refusal.get()) and refusal[0] is task.request:
        _refusal.set(None)
    if task.request.replaced_task_nesting and state in states.READY_STATES:
        _end_delegated_claim(task.app, task_id)


def _end_run(task: Any, state: str | None) -> None:
    if run := own_run(task):
        if (start := _starting.get()) and start.run is run:
            _starting.set(None)
        run.end(done=_is_final(task, state))


def _is_final(task: Any, state: str | None) -> bool:
    """Say whether the message is over. A rejected one may be requeued, or replayed by hand."""
    if state == states.FAILURE and task.acks_late:
        return bool(getattr(task, "acks_on_failure", task.acks_on_failure_or_timeout))
    return state not in (None, states.REJECTED)


def _start_of(task: "LockedTask") -> _Start | None:
    start = _starting.get()
    # One with no request that has not started is a direct call that an interrupt left behind.
    waits = start and start.run.request and not start.run.body_started
    return start if waits and start and start.run.task is task else None


def _guarded(task: "LockedTask") -> Callable[..., Any]:
    """Wrap `run`. Every way of calling a task ends there, even a `__call__` without `super()`."""

    @functools.lru_cache(maxsize=1)
    def watched(function: Callable[..., Any]) -> Callable[..., Any] | None:
        return with_innermost(function, lambda body: around(body, inside_decorators))

    def inside_decorators(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        start = _starting.get()
        if start is None or start.run.task is not task:
            return nullcontext()
        return _covering(start, Arguments(args[bool(args) and args[0] is task :], kwargs))

    @contextmanager
    def running(
        args: Sequence[Any], kwargs: Mapping[str, Any], lifetime: Lifetime
    ) -> Iterator[Callable[..., Any]]:
        raise_refusal(task)
        arguments, outer = Arguments(args, kwargs), _starting.get()
        admitted = _start_of(task) or _handed_over(task, arguments)
        start = admitted or _Start(admit_in_place(task, None, args, kwargs, lifetime), arguments)
        try:
            _starting.set(start)
            body = _of_class(task, "run")
            decorated = watched(getattr(body, "__func__", body))
            if decorated:
                body = MethodType(decorated, task) if inspect.ismethod(body) else decorated
            if start.admission and not task._has_prelude:
                start.admission.announce()
                start.admission = None
            with start.run.body():
                if admitted and task._has_prelude:
                    with _covering(start, arguments):
                        yield body
                else:
                    yield body
        finally:
            _starting.set(outer)
            if not admitted:
                start.run.end(done=False)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if is_errback(args) and _in_main_process():
            # The task that failed may hold this key until this process has killed its child.
            call = functools.partial(outlive, functools.partial(in_place, *args, **kwargs))
            return threading.Thread(target=call, name="redlock errback").start()
        return in_place(*args, **kwargs)

    def in_place(*args: Any, **kwargs: Any) -> Any:
        # No interrupt keeps a native lock from being released, and a direct call's lease with it.
        inside = native("_thread", "allocate_lock")()
        with inside, running(args, kwargs, inside.locked) as body:
            return body(*args, **kwargs)

    async def guarded_coroutine(*args: Any, **kwargs: Any) -> Any:
        inside = native("_thread", "allocate_lock")()
        with inside, running(args, kwargs, inside.locked) as body:
            return await body(*args, **kwargs)

    declared = _of_class(task, "run")
    return functools.wraps(declared)(
        guarded_coroutine if inspect.iscoroutinefunction(declared) else guarded
    )


def _in_main_process() -> bool:
    """Say whether a worker is calling, and not one of its tasks."""
    return supervisor.folder is not None and not (supervisor.killable_pid or current_worker_task())


def _handed_over(task: "LockedTask", arguments: Arguments) -> _Start | None:
    """Find the call whose `__call__` has handed its body to this thread, with no context."""
    if _calling and current_run.get() is None:
        for key, start in _calling.copy().items():
            mine = start.run.task is task and start.arguments.are(arguments)
            if mine and not start.run.body_started and _calling.pop(key, None) is start:
                start.run.follow()
                return start
    return None


@contextmanager
def _covering(start: _Start, arguments: Arguments) -> Iterator[None]:
    """Also hold the keys of the arguments that the body gets, if they are not those of its call."""
    task, admission = start.run.task, start.admission
    more = uncovered(task, start.arguments, arguments, start.run.lease)
    if more is None:
        run = None
    elif admission:
        with start.run.unless_postponed():
            run = admission.widen(more)
    else:
        run = admit_in_place(task, None, *arguments)
    try:
        if admission:
            admission.announce()
            start.admission = None
        with run.body() if run else nullcontext():
            yield
    finally:
        if run:
            run.end(done=False)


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
        context.cancellations.revoke([task_id], wait=True)
