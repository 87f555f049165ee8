"""Setting a worker up. Importing the task class connects all of this."""

import atexit
import logging
import os
import shutil
import sys
from typing import Any

from celery import bootsteps, signals
from celery.concurrency import get_implementation

from ..._base.errors import ConfigurationError
from ..._lease.watchdog import supervisor
from .. import internals
from ..calls.options import check_task
from ..context import Context
from ..header import Header
from ..run import calling, outcomes
from .pipe import Pipe


class WatchdogStep(bootsteps.Step):  # type: ignore[misc]
    """Refuses to start on a bad set-up, and starts the watchdog process before the pool."""

    name = "celery_redlock.Watchdog"

    def __init__(self, worker: Any, **kwargs: Any) -> None:
        super().__init__(worker, **kwargs)
        prepare(worker)


def prepare(worker: Any) -> None:
    """Check the set-up, and start the watchdog process if the app has come to use locks."""
    for task in worker.app.tasks.values():
        check_task(task)
    if "_redlock_prepared" in vars(worker) or not Context.is_wanted(worker.app):
        return
    internals.check()
    locker = Context.of(worker.app).locker
    locker.quorum.verify()
    if locker.settings.in_memory:
        _refuse_unshared_memory(worker)
    folder = supervisor.make_folder()
    Pipe.of(folder)
    if locker.settings.in_memory:
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    else:
        locker.leases().share_ledger()  # the watchdog stays while this process has a ledger
        supervisor.supervise(folder)
    worker._redlock_prepared = True


def start_strategy(task: Any, app: Any, consumer: Any, **kwargs: Any) -> Any:
    """Stand in for a locked task's method of this name. The task may have come with a reload."""
    from . import strategy  # noqa: PLC0415  # producers need none of Celery's worker

    if "_redlock_prepared" not in vars(consumer.controller):
        prepare(consumer.controller)
    return strategy.start(task, calling.of_class(task, "start_strategy"), app, consumer, **kwargs)


@signals.worker_init.connect(weak=False)  # type: ignore[untyped-decorator]
def _add_steps(sender: Any, **_: Any) -> None:
    # Celery logs a signal handler's errors and goes on. A bootstep's error stops the worker.
    sender.app.steps["worker"].add(WatchdogStep)


@signals.worker_process_init.connect(weak=False)  # type: ignore[untyped-decorator]
def _join_pool(**_: Any) -> None:
    supervisor.join_worker()
    if supervisor.folder is not None and supervisor.killable_pid == os.getpid():
        outcomes.announce_start = Pipe.of(supervisor.folder).write


@signals.task_unknown.connect(weak=False)  # type: ignore[untyped-decorator]
def _end_claim_of_unknown_task(sender: Any, id: str, message: Any, **_: Any) -> None:  # noqa: A002
    context, header = Context.in_use(sender.app), Header.read(message.headers, id)
    if context and header and header.call:
        context.claims.end(header.claim, wait=False)


def _unless_waiting(_record: logging.LogRecord) -> bool:
    """Drop the tracer's line that a task was "ignored" when it only waits."""
    return not isinstance(sys.exc_info()[1], outcomes.Waiting)


logging.getLogger("celery.app.trace").addFilter(_unless_waiting)


def _refuse_unshared_memory(worker: Any) -> None:
    in_process = str(worker.app.conf.broker_read_url).startswith("memory://")
    if not in_process or issubclass(worker.pool_cls, get_implementation("prefork")):
        raise ConfigurationError(
            "redlock_nodes='memory://' locks within one process, so other workers and prefork "
            "children would overlap. Use Redis, or the memory:// broker with the solo or "
            "threads pool."
        )
