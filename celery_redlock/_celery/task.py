"""The task base classes."""

import functools
from typing import TYPE_CHECKING, Any

from celery import Celery, Task

from . import app_class, control, delegation, internals
from .calls.options import Options
from .declared import Conflict, Unique
from .run import calling, errbacks, hooks, workflow_entry
from .send.sending import Sending
from .typed import P, R, TypedTask
from .worker import startup

if TYPE_CHECKING:
    from .typed import Result

control.follow()
internals.follow_eager_workflows()
internals.follow_errbacks(errbacks.call)


@internals.with_tracer_inside(hooks.trace)
class LockedTask(TypedTask[P, R]):
    """A task whose bodies never overlap on one key. Use it as `base=LockedTask`.

    Durations are seconds or `timedelta`. Hooks and `__call__` may be overridden, with or without
    `super()`: the lock is taken before `before_start` and released after `after_return`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.run is not Task.run:
            Options.of(cls)

    def __new__(cls, *_args: Any, **_kwargs: Any) -> LockedTask:
        app_class.adopt(cls, LockedTask)
        self: LockedTask = super().__new__(cls)
        hooks.install(self)
        self.start_strategy = functools.partial(startup.start_strategy, self)
        return self

    @classmethod
    def bind(cls, app: Celery) -> Any:
        """Bind to an app, as Celery does, and take `track_started` over from its tracer."""
        bound = super().bind(app)
        # The tracer would store STARTED for a task that then waits, and over a copy's result.
        if cls.track_started and cls.run is not Task.run:
            cls._tracks_started, cls.track_started = True, False
        if cls.run is not Task.run:
            calling.guard_call(cls)
        return bound

    def apply_async(
        self,
        args: Any = None,
        kwargs: Any = None,
        task_id: str | None = None,
        *more: Any,
        **options: Any,
    ) -> "Result[R]":
        """Send the call. The result's `deduplicated` says if it is an equal, earlier call's."""
        if more:
            options.update(zip(("producer", "link", "link_error", "shadow"), more, strict=False))
        if task_id is not None:
            options["task_id"] = task_id
        if self.app.conf.task_always_eager:
            result = super().apply_async(args, kwargs, **options)
            result.deduplicated = False
            return result  # type: ignore[no-any-return]
        sending = Sending(self, args or (), kwargs or {}, options, super().apply_async)
        return sending.send()  # type: ignore[no-any-return]

    def retry(self, *args: Any, **kwargs: Any) -> Any:
        """Retry, as Celery does. The lock is free between attempts."""
        hooks.spare_autoretry(self)
        try:
            return super().retry(*args, **kwargs)
        finally:
            if (run := hooks.own_run(self)) and run.body_ended:
                run.send_retry()
                run.finish()

    def replace(self, sig: Any) -> Any:
        """Replace this task, as Celery does. An `"until_done"` claim passes to the replacement."""
        if self._options.unique == "until_done" and not self.request.is_eager:
            delegation.delegate(self)
        return super().replace(delegation.stamped(self, sig))


class SingletonTask(LockedTask[P, R]):
    """A job that never overlaps and never piles up, such as a periodic one."""

    lock_conflict: Conflict = "drop"
    lock_unique: Unique | None = "until_done"

    _singleton = True


def workflow_task(app: Celery) -> Any:
    """Return the app's task that starts a locked workflow."""
    if workflow_entry.NAME not in app.tasks:
        options = {"base": LockedTask, "lock_keys": workflow_entry.keys_of, "typing": False}
        app.task(workflow_entry.enter, name=workflow_entry.NAME, bind=True, shared=False, **options)
    return app.tasks[workflow_entry.NAME]


startup.built_in_tasks.append(workflow_task)
