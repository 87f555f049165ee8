"""The task base classes."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from celery import Celery, Task, signals, states
from celery.exceptions import Ignore

from .._base.values import Duration
from .._lease.lease import Lease, opened
from .admission import Admission, admit_in_place, record_start
from .body import Run, current_run
from .calls.options import Options
from .config import eager_test
from .context import Context
from .sending import Sending, delegate_claim, end_delegated_claim
from .ticket import Ticket
from .worker import startup  # noqa: F401  # connects to the worker's signals
from .worker.strategy import start_strategy

KeyForm = str | Sequence[str] | Callable[..., Any]


class LockedTask(Task):  # type: ignore[misc]
    """A task whose bodies never overlap on one key. Use it as `base=LockedTask`.

    Durations are seconds or `timedelta`. Hooks and `__call__` may be overridden, with or without
    `super()`: the lock is taken before `before_start` and released after `after_return`.
    """

    #: A template such as `"account:{account_id}"`, a list of parameter names, or a callable that
    #: takes the task's arguments. By default, the task's name and all its arguments.
    lock_key: KeyForm | None = None
    #: Several keys, taken all or none: a list of templates, or a callable that returns keys.
    lock_keys: KeyForm | None = None
    #: `"retry"` waits for a turn. `"drop"` ends with `DuplicateTask` if anyone holds the key.
    lock_conflict: str = "retry"
    #: After waiting this long in all, fail with `LockTimeout`.
    lock_max_wait: Duration | None = None
    #: After holding this long, the lease is lost.
    lock_max_hold: Duration | None = None
    #: How many may hold the key at once.
    lock_limit: int = 1
    #: `"until_start"` or `"until_done"`: an equal call gets the pending call's result.
    lock_unique: str | None = None
    #: What makes two calls equal, in the forms of `lock_key`. By default, all arguments.
    lock_unique_key: KeyForm | None = None
    #: Of a burst of equal calls run only the last, after this much quiet.
    lock_debounce: Duration | None = None
    #: At least this long between starts on a key.
    lock_cooldown: Duration | None = None
    #: `"interrupt"` raises `LockLost` in a body that loses its lease. `"continue"` only reports.
    lock_lost: str = "interrupt"

    _singleton = False
    _tracks_started = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.run is not Task.run:
            Options.of(cls)

    def __new__(cls, *_args: Any, **_kwargs: Any) -> "LockedTask":
        # Celery looks these up on the instance, where no subclass can override them.
        self: LockedTask = super().__new__(cls)
        for name, wrapper in _WRAPPERS.items():
            setattr(self, name, functools.partial(wrapper, self))
        self.run = _guarded(self)
        return self

    @classmethod
    def bind(cls, app: Celery) -> Any:
        """Bind to an app, as Celery does, and take `track_started` over from its tracer."""
        bound = super().bind(app)
        # The tracer would store STARTED for a task that then waits, and over a copy's result.
        if cls.track_started and cls.run is not Task.run:
            cls._tracks_started, cls.track_started = True, False
        return bound

    def before_start(self, task_id: str, args: Any, kwargs: Any) -> None:
        """Run under the lock, before the body. Not called for an attempt that must wait."""
        super().before_start(task_id, args, kwargs)

    def after_return(self, *args: Any, **kwargs: Any) -> None:
        """Run under the lock, after the result is stored."""
        super().after_return(*args, **kwargs)

    def apply_async(
        self,
        args: Any = None,
        kwargs: Any = None,
        task_id: str | None = None,
        *more: Any,
        **options: Any,
    ) -> Any:
        """Send the call. The result's `deduplicated` says if it is an equal, earlier call's."""
        if more:
            options.update(zip(("producer", "link", "link_error", "shadow"), more, strict=False))
        if task_id is not None:
            options["task_id"] = task_id
        if self._is_eager():
            result = super().apply_async(args, kwargs, **options)
            result.deduplicated = False
            return result
        return Sending(self, args or (), kwargs or {}, options, super().apply_async).send()

    def retry(self, *args: Any, **kwargs: Any) -> Any:
        """Retry, as Celery does. The lock is free between attempts."""
        try:
            return super().retry(*args, **kwargs)
        finally:
            if (run := _own_run(self)) and run.body_ended:
                run.finish()

    def replace(self, sig: Any) -> Any:
        """Replace this task, as Celery does. An `"until_done"` claim passes to the replacement."""
        if self._options.unique == "until_done" and not self.request.is_eager:
            delegate_claim(self, self.request)
        return super().replace(sig)

    @functools.cached_property
    def _options(self) -> Options:
        serializers = {self.serializer, *self.app.conf.accept_content}
        pickled = bool(serializers & {"pickle", "application/x-python-serialize"})
        return Options.of(type(self), self, pickled=pickled)

    @functools.cached_property
    def _is_eager(self) -> Callable[[], bool]:
        return eager_test(self.app)

    @functools.cached_property
    def _context(self) -> Context:
        return Context.of(self.app)


class SingletonTask(LockedTask):
    """A job that never overlaps and never piles up, such as a periodic one."""

    lock_conflict = "drop"
    lock_unique = "until_done"

    _singleton = True


def _of_class(task: LockedTask, name: str) -> Any:
    """Return the method that the instance's wrapper hides."""
    kind = type(task)
    for base in kind.__mro__:
        if name in base.__dict__:
            method = base.__dict__[name]
            return method.__get__(task, kind) if hasattr(method, "__get__") else method
    raise AttributeError(name)


def _own_run(task: LockedTask) -> Run | None:
    run = current_run.get()
    return run if run is not None and run.request is task.request else None


def _before_start(task: LockedTask, task_id: str, args: Any, kwargs: Any) -> None:
    request = task.request
    try:
        run = _admit(task, request, args, kwargs)
    except Ignore as outcome:
        # Celery copies, formats and pickles the traceback, which costs more than the attempt.
        raise outcome.with_traceback(None) from None
    try:
        if task._tracks_started and not request.is_eager:
            record_start(task, request)
        _of_class(task, "before_start")(task_id, args, kwargs)
    except BaseException:
        run.finish()
        raise


def _admit(task: LockedTask, request: Any, args: Any, kwargs: Any) -> Run:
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


def _after_return(task: LockedTask, status: str, *args: Any, **kwargs: Any) -> None:
    try:
        _of_class(task, "after_return")(status, *args, **kwargs)
    finally:
        # On a hard time limit Celery calls this in the main process, which has no run.
        if run := _own_run(task):
            run.end(done=_is_final(task, status))


@signals.task_postrun.connect(weak=False)  # type: ignore[untyped-decorator]
def _after_any_outcome(task: Any, task_id: str, state: str | None, **_: Any) -> None:
    """Release where Celery skips `after_return`: Retry, Ignore, Reject and BaseException."""
    if run := _own_run(task):
        run.end(done=_is_final(task, state))
    if task.request.replaced_task_nesting and state in states.READY_STATES:
        end_delegated_claim(task.app, task_id)


def _is_final(task: Any, state: str | None) -> bool:
    """Say whether the message is over. A rejected one may be requeued, or replayed by hand."""
    if state == states.FAILURE and task.acks_late:
        return bool(getattr(task, "acks_on_failure", task.acks_on_failure_or_timeout))
    return state not in (None, states.REJECTED)


def _guarded(task: LockedTask) -> Callable[..., Any]:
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


_WRAPPERS: dict[str, Callable[..., Any]] = {
    "before_start": _before_start,
    "after_return": _after_return,
    "start_strategy": lambda task, *args, **kwargs: start_strategy(
        task, _of_class(task, "start_strategy"), *args, **kwargs
    ),
}
