"""The task base classes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from celery import Celery, Task

from .._base.values import Duration
from . import app_class, control, hooks
from .calls.options import Options
from .config import is_eager
from .context import Context
from .sending import Sending
from .worker import startup  # noqa: F401  # connects to the worker's signals

control.follow()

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
        app_class.adopt(cls, LockedTask)
        self: LockedTask = super().__new__(cls)
        hooks.install(self)
        return self

    @classmethod
    def bind(cls, app: Celery) -> Any:
        """Bind to an app, as Celery does, and take `track_started` over from its tracer."""
        bound = super().bind(app)
        # The tracer would store STARTED for a task that then waits, and over a copy's result.
        if cls.track_started and cls.run is not Task.run:
            cls._tracks_started, cls.track_started = True, False
        if cls.run is not Task.run:
            hooks.guard_call(cls)
        return bound

    # Celery calls these two hooks, and so `hooks`' wrappers, only if the class overrides them.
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
        if is_eager(self.app):
            result = super().apply_async(args, kwargs, **options)
            result.deduplicated = False
            return result
        return Sending(self, args or (), kwargs or {}, options, super().apply_async).send()

    def retry(self, *args: Any, **kwargs: Any) -> Any:
        """Retry, as Celery does. The lock is free between attempts."""
        hooks.raise_refusal(self)  # `autoretry_for` is for the body's errors
        try:
            return super().retry(*args, **kwargs)
        finally:
            if (run := hooks.own_run(self)) and run.body_ended:
                run.send_retry()
                run.finish()

    def replace(self, sig: Any) -> Any:
        """Replace this task, as Celery does. An `"until_done"` claim passes to the replacement."""
        if self._options.unique == "until_done" and not self.request.is_eager:
            hooks.delegate_claim(self, self.request)
        return super().replace(sig)

    @functools.cached_property
    def _options(self) -> Options:
        serializers = {self.serializer, *self.app.conf.accept_content}
        pickled = bool(serializers & {"pickle", "application/x-python-serialize"})
        return Options.of(type(self), self, pickled=pickled)

    @functools.cached_property
    def _has_prelude(self) -> bool:
        """Whether code of the user's sees the arguments between the lock and `run`."""
        own = {vars(base).get("before_start") for base in type(self).__mro__}
        usual = {None, Task.before_start, LockedTask.before_start}
        return type(self).__call__ is not Task.__call__ or not own <= usual

    @functools.cached_property
    def _context(self) -> Context:
        return Context.of(self.app)


class SingletonTask(LockedTask):
    """A job that never overlaps and never piles up, such as a periodic one."""

    lock_conflict = "drop"
    lock_unique = "until_done"

    _singleton = True
