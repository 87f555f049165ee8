"""Errbacks that Celery calls in place, while the task that failed may still hold its lock."""

import copy
import inspect
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import celery

from ..._base.errors import ConfigurationError, LockLost
from ..._base.threads import caller, log
from ..._lease.reentry import reenter
from ..._lease.watchdog import supervisor
from .. import internals
from ..call import target_of
from ..calls.options import is_locked
from .body import Run, current_run

#: Set while Celery calls or sends errbacks.
in_errback: ContextVar[bool] = ContextVar("in_errback", default=False)


def call(through_celery: Callable[..., None], request: Any, *failure: Any) -> None:
    """Have a request's errbacks called, but none where it would wait for the task that failed."""

    def run(errbacks: list[Any]) -> None:
        with in_errback.set(True), internals.in_follow_up.set(False):
            through_celery(_with_errbacks(request, errbacks), *failure)

    at_once = request.errbacks
    if (failed := current_run.get()) and failed.is_in_hooks:
        if later := [each for each in at_once if _might_wait(failed, each, (request, *failure))]:
            failed.afterwards.append(partial(_logging_errors, run, later))
            at_once = [each for each in at_once if each not in later]
    elif supervisor.folder and not (supervisor.killable_pid or celery.current_task):
        # The worker's main process calls them, and only afterwards kills the child with the lock.
        threading.Thread(
            target=_logging_errors, args=(run, at_once), name="redlock errback"
        ).start()
        return
    run(at_once)


def _might_wait(failed: Run, errback: Any, arguments: tuple[Any, ...]) -> bool:
    """Say whether an errback might want more than it can enter at once."""
    signature = failed.task.app.signature(errback).clone(arguments)
    if not is_locked(task := failed.task.app.tasks.get(signature.task)):  # its keys are unknown
        return not (failed.lease.held and {*failed.lease.target.enterable.values()} <= {1})
    try:
        target = target_of(task, signature.args, signature.kwargs)
        _, left = reenter(task._context.locker.leases(), caller(), target)
    except TypeError:  # it takes only a task id, and is sent as a message
        return False
    except ConfigurationError, LockLost:
        return True
    return bool(left.rules) or inspect.iscoroutinefunction(task.run)  # which is another caller


def _with_errbacks(request: Any, errbacks: list[Any]) -> Any:
    if errbacks != request.errbacks:
        request = copy.copy(request)
        request.errbacks = errbacks
    return request


def _logging_errors(run: Callable[[list[Any]], None], errbacks: list[Any]) -> None:
    try:
        run(errbacks)
    except Exception:  # noqa: BLE001  # Celery only logs an errback's error, too
        log.exception("An errback could not be sent")
