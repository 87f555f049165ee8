"""The way from a task's `__call__` through its decorators to its body, which must have its lock."""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import Any

from celery import Task

from ..._base.errors import ConfigurationError, LockLost
from ..._base.operations import Operation
from ..._base.threads import caller, native
from ..._lease.alarm import Alarm
from ..._lease.coroutine_alarm import CoroutineAlarm, Interruptible
from ..._lease.leases import Lifetime
from .. import steps
from ..calls.decorators import around, with_innermost
from ..declared import DeclaredTask
from .admission import Admission
from .arguments import Arguments, uncovered
from .body import Run, current_run
from .in_place import admitting
from .outcomes import Waiting


@dataclass
class Start:
    """A call on its way to its body, through the user's own code."""

    task: DeclaredTask
    #: A direct call has none.
    request: Any
    arguments: Arguments
    run: Run | None = None
    #: Set for a message that is not acknowledged yet.
    admission: Admission | None = None
    #: What keeps it from its body. It is raised there, as that is all that error trackers wrap.
    refusal: Exception | None = None
    #: Set while `autoretry_for` is about to see the refusal, which is not for it.
    autoretrying: bool = False
    #: That of the task which has applied this one.
    outer: Start | None = None

    def raise_refusal(self) -> None:
        """Raise it, whatever the user's code has made of it."""
        if self.refusal is not None:
            raise self.refusal

    def await_rates(self) -> Operation[None]:
        """Sit out what is left of an early grant's lead. The message is not acknowledged yet."""
        if self.admission and self.run:
            self.admission.note_lead()
            yield from self.run.lease._await_start()

    def announce(self) -> None:
        """Have the message acknowledged, now that nothing else can send it back to wait."""
        if admission := self.admission:
            assert self.run  # noqa: S101
            try:
                admission.announce(self.run.lease)
            except Waiting as waiting:
                self.postpone(waiting)
                raise
            self.admission = None

    def pass_place_on(self) -> None:
        """Let the next ordered call start beside this one, where a limit allows that."""
        if (step := steps.current.get()) and step.request is self.request:
            step.start()

    def postpone(self, waiting: Waiting) -> None:
        """Note that the message goes back to wait after all."""
        assert self.run  # noqa: S101
        self.run.postpone()
        self.refusal = waiting


starting: ContextVar[Start | None] = ContextVar("starting", default=None)
#: The starts that are inside a user's `__call__`, by their ids.
_calling: dict[int, Start] = {}
_in_call: ContextVar[bool] = ContextVar("in_call", default=False)


def of_class(task: DeclaredTask, name: str) -> Any:
    """Return the method that the instance's wrapper hides."""
    kind = type(task)
    for base in kind.__mro__:
        if name in base.__dict__:
            method = base.__dict__[name]
            return method.__get__(task, kind) if hasattr(method, "__get__") else method
    raise AttributeError(name)


def guard_call(task_class: Any) -> None:
    """Keep a user's `__call__` from running for a call that has no lock."""
    call = task_class.__call__
    if call is Task.__call__ or hasattr(call, "_guarded"):
        return

    @functools.wraps(call)
    def guarded(task: DeclaredTask, /, *args: Any, **kwargs: Any) -> Any:
        start, outer = _pending(task), _in_call.set(True)
        try:
            if start:
                start.raise_refusal()
                _calling[id(start)] = start
            return call(task, *args, **kwargs)
        finally:
            _in_call.reset(outer)
            if start and _calling.pop(id(start), None):
                if start.run and start.run.lease._entry.finished:
                    start.run.finish()  # which an `async def` body has left to us
                start.raise_refusal()

    guarded._guarded = True  # type: ignore[attr-defined]
    task_class.__call__ = guarded


def guard_run(task: DeclaredTask) -> Callable[..., Any]:
    """Wrap `run`. Every way of calling a task ends there, even a `__call__` without `super()`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        # No interrupt keeps a native lock from being released, and a direct call's lease with it.
        inside = native("_thread", "allocate_lock")()
        with inside:
            start = _pending(task) or task._context.locker.quorum.run(
                _start_directly(task, Arguments(args, kwargs), inside.locked, on_loop=False)
            )
            with _running(start, Alarm) as body:
                return body(*args, **kwargs)

    async def call_and_await(*args: Any, **kwargs: Any) -> Any:
        return await Interruptible(_await_body(task, Arguments(args, kwargs)))

    declared = of_class(task, "run")
    wrapper = call_and_await if inspect.iscoroutinefunction(declared) else call
    return functools.wraps(declared)(wrapper)


def _pending(task: DeclaredTask) -> Start | None:
    """Return the start that the tracer has made for this call, unless it is a direct one."""
    start = starting.get()
    if start is None or start.task is not task:
        return None
    return start if start.refusal or (start.run and not start.run.body_started) else None


def _start_directly(
    task: DeclaredTask, arguments: Arguments, lifetime: Lifetime, *, on_loop: bool
) -> Operation[Start]:
    _refuse_bare_thread(task, arguments)
    run = yield from admitting(task, None, *arguments, lifetime, on_loop=on_loop)
    return Start(task, None, arguments, run)


async def _await_body(task: DeclaredTask, arguments: Arguments) -> Any:
    """Await an `async def` body under its lock, and never block the event loop for that."""
    inside, transport = (
        native("_thread", "allocate_lock")(),
        task._context.locker.quorum.transport(),
    )
    with inside:
        start = _pending(task) or await transport.run_async(
            _start_directly(task, arguments, inside.locked, on_loop=True)
        )
        async with _on_loop(start):
            with _running(start, CoroutineAlarm) as body:
                assert start.run  # noqa: S101
                with suppress(LockLost):  # `lock_lost` decides what comes of that
                    await transport.run_async(start.run.lease._await_token())
                return await body(*arguments.args, **arguments.kwargs)


@asynccontextmanager
async def _on_loop(start: Start) -> AsyncIterator[None]:
    """Lend the run's lease to this asyncio task, and then wait for what it did not wait for."""
    if start.run is None:
        yield
        return
    lease, me, closed = start.run.lease, caller(), False
    was_on_loop, lease._open.on_loop = lease._open.on_loop, True
    if lent := not lease._open.is_allowed(me):
        lease._open.allow(me)
    try:
        yield
    except GeneratorExit:
        closed = True  # nothing can be awaited any more
        raise
    finally:
        if lent:
            lease._open.forbid(me)
        lease._open.on_loop = was_on_loop
        # A `__call__` that runs the loop waits instead: only there can a soft time limit be caught.
        if start.task._options.rivalled and not closed and id(start) not in _calling:
            await lease._open.leases.transport.run_async(lease._await_end(start.run.finish_by))


@contextmanager
def _running(start: Start, alarm: type[Alarm]) -> Iterator[Any]:
    """Hold the lock, and give the function to call."""
    task = start.task
    start.autoretrying = isinstance(start.refusal, tuple(getattr(task, "autoretry_for", ())))
    start.raise_refusal()
    assert start.run  # noqa: S101
    try:
        body = of_class(task, "run")
        function, run = getattr(body, "__func__", body), start.run
        wrap = functools.partial(_at_body_of, start, alarm)
        wrapped = with_innermost(function, functools.partial(wrap, True))
        changeable = start.request is not None and task._has_prelude
        if not wrapped and (changeable or run.lease._open.rates):
            wrapped = wrap(changeable, function)
        if wrapped:
            body = MethodType(wrapped, task) if inspect.ismethod(body) else wrapped
        else:
            start.announce()
            start.pass_place_on()
        with run.body(alarm):
            try:
                yield body
            finally:
                start.raise_refusal()
                if wrapped:  # a decorator may have done the work in the body's place
                    run.start_late()
    finally:
        if start.request is None:
            start.run.end(done=False)


def _at_body_of(
    start: Start, alarm: type[Alarm], changeable: bool, body: Callable[..., Any]
) -> Callable[..., Any]:
    """Wrap the innermost function. If `changeable`, it may get other arguments than its call."""
    manager = functools.partial(_at_body, start, alarm, changeable)
    return around(body, manager, functools.partial(_at_async_body, start, changeable))


@contextmanager
def _at_body(
    start: Start,
    alarm: type[Alarm],
    changeable: bool,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Iterator[None]:
    """Also hold the keys of the arguments that the body gets, and only then count its start."""
    transport = start.task._context.locker.quorum.transport()
    transport.run(start.await_rates())
    more = transport.run(_widen(start, args, kwargs, on_loop=False)) if changeable else None
    with _widened(start, more, alarm):
        for run in filter(None, (more, start.run)):
            transport.run(run.start())
        start.pass_place_on()
        yield


@asynccontextmanager
async def _at_async_body(
    start: Start, changeable: bool, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> AsyncIterator[None]:
    run_async = start.task._context.locker.quorum.transport().run_async
    await run_async(start.await_rates())
    more = await run_async(_widen(start, args, kwargs, on_loop=True)) if changeable else None
    with _widened(start, more, CoroutineAlarm.if_possible()):
        for run in filter(None, (more, start.run)):
            await run_async(run.start())
        start.pass_place_on()
        yield


def _widen(
    start: Start, args: Sequence[Any], kwargs: Mapping[str, Any], *, on_loop: bool
) -> Operation[Run | None]:
    task = start.task
    assert start.run  # noqa: S101
    start.raise_refusal()
    arguments = Arguments(args[bool(args) and args[0] is task :], kwargs)
    if not (more := uncovered(task, start.arguments, arguments, start.run.lease)):
        return None
    try:
        if start.admission:
            return start.admission.widen(more)
        return (yield from admitting(task, None, *arguments, target=more, on_loop=on_loop))
    except Waiting as waiting:
        start.postpone(waiting)
        raise


@contextmanager
def _widened(start: Start, run: Run | None, alarm: type[Alarm]) -> Iterator[None]:
    try:
        start.announce()
        with run.body(alarm) if run else nullcontext():
            yield
    finally:
        if run:
            run.end(done=False)


def _refuse_bare_thread(task: DeclaredTask, arguments: Arguments) -> None:
    """Raise if this may be a body that its `__call__` has handed to a thread with no context."""
    if _calling and not _in_call.get() and current_run.get() is None:
        for start in _calling.copy().values():
            waiting = start.run and not start.run.body_started
            if waiting and start.task is task and start.arguments.are(arguments):
                raise ConfigurationError(
                    f"The body of {task.name} would wait for its own lock. A __call__ that hands "
                    "it to another thread must use contextvars.copy_context().run"
                )
