"""Errbacks that Celery calls in place, while the task that failed may still hold its lock."""

import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from ..._base.errors import ConfigurationError, LockLost
from ..._base.threads import caller, log
from ..._lease.reentry import reenter
from ..._lease.watchdog import supervisor
from ..call import target_of
from ..declared import DeclaredTask
from .arguments import Arguments
from .body import current_run

_was_put_off: ContextVar[bool] = ContextVar("was_put_off", default=False)


def put_off(task: DeclaredTask, arguments: Arguments, call: Callable[..., Any]) -> bool:
    """Put an errback off if it might wait for the task that failed."""
    if _was_put_off.get():
        return False
    later = partial(_call_later, task, arguments, call)
    if (failed := current_run.get()) and failed.is_in_hooks:
        if not _is_held(task, arguments):
            failed.afterwards.append(later)
            return True
    elif supervisor.folder and not (supervisor.killable_pid or task.app.current_worker_task):
        # The worker's main process calls it, and only afterwards kills the child that has the lock.
        threading.Thread(target=later, name="redlock errback").start()
        return True
    return False


def _call_later(task: DeclaredTask, arguments: Arguments, call: Callable[..., Any]) -> None:
    with _was_put_off.set(True):
        try:
            call(*arguments.args, **arguments.kwargs)
        except Exception:  # noqa: BLE001  # Celery only logs an errback's error, too
            log.exception("The errback %s failed", task.name)


def _is_held(task: DeclaredTask, arguments: Arguments) -> bool:
    """Say whether the call could enter all its keys at once. A coroutine is another caller."""
    with suppress(ConfigurationError, LockLost):
        _, left = reenter(task._context.locker.leases(), caller(), target_of(task, *arguments))
        return not (left.rules or inspect.iscoroutinefunction(task.run))
    return False
