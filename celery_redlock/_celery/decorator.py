"""`base=LockedTask`, in a form that type checkers can follow."""

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, Literal, Unpack, overload

from celery import Celery, shared_task

from .._base.errors import ConfigurationError
from .task import LockedTask
from .typed import TaskOptions


@overload
def locked_task[**P, R](
    app: Celery[Any] | None = None,
    *,
    base: type[LockedTask] = LockedTask,
    bind: Literal[False] = False,
    **options: Unpack[TaskOptions],
) -> Callable[[Callable[P, R]], LockedTask[P, R]]: ...
@overload
def locked_task[**P, R](
    app: Celery[Any] | None = None,
    *,
    base: type[LockedTask] = LockedTask,
    bind: Literal[True],
    **options: Unpack[TaskOptions],
) -> Callable[[Callable[Concatenate[Any, P], R]], LockedTask[P, R]]: ...
def locked_task(app: Any = None, *, base: Any = LockedTask, **options: Any) -> Any:
    """Declare a task as `app.task(base=LockedTask, ...)` does, or with no app as `shared_task`.

    Type checkers then check its options, and the arguments of its calls.
    """
    if inspect.isfunction(app):
        raise ConfigurationError(f"Write @locked_task() above {app.__name__}, with the parentheses")
    return (shared_task if app is None else app.task)(base=base, **options)
