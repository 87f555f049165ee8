"""Setting a worker up. Importing the task class connects all of this."""

import atexit
import logging
import os
import shutil
import sys
import warnings
from collections.abc import Callable
from typing import Any

from celery import bootsteps, current_app, signals
from celery.app.task import Context as Request
from celery.concurrency import get_implementation

from ..._base.errors import ConfigurationError
from ..._lease.watchdog import supervisor
from .. import delegation, exposure, internals, order
from ..calls.options import check_task, is_locked
from ..context import Context
from ..header import Header
from ..run import calling, outcomes, step_guard
from .pipe import Pipe
lazy from . import strategy  # producers need none of Celery's worker

_FORK_WARNING = "This process .* is multi-threaded"
#: Each adds a task of the library's own to an app.
built_in_tasks: list[Callable[[Any], object]] = []


class WatchdogStep(bootsteps.Step):  # type: ignore[misc]
    """Refuses to start on a bad set-up, and starts the watchdog process before the pool."""

    name = "celery_redlock.Watchdog"

    def __init__(self, worker: Any, **kwargs: Any) -> None:
        super().__init__(worker, **kwargs)
        prepare(worker, starting=True)


def prepare(worker: Any, *, starting: bool = False) -> None:
    """Check the set-up, and start the watchdog process if the app has come to use locks."""
    for task in worker.app.tasks.values():
        check_task(task)
    if "_redlock_prepared" in vars(worker) or not Context.is_wanted(worker.app):
        return
    if starting:  # a reload is going through the tasks, and none may be added
        _equip(worker.app)
    internals.check()
    if not _is_prefork(worker):
        internals.hear_base_exceptions(worker.pool_cls)
    # The library's threads are safe across a fork, and the warning may have been made an error.
    warnings.filterwarnings("ignore", _FORK_WARNING, DeprecationWarning, "billiard|gevent|eventlet")
    locker = Context.of(worker.app).locker
    locker.quorum.verify()
    if locker.settings.in_memory:
        _refuse_unshared_memory(worker)
    folder = supervisor.make_folder()
    Pipe.of(folder)
    exposure.highest(folder)
    if locker.settings.in_memory:
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    else:
        locker.leases().share_ledger()  # the watchdog stays while this process has a ledger
        supervisor.supervise(folder)
    worker._redlock_prepared = True


def _equip(app: Any) -> list[Any]:
    """Make every task fit to be a step of a locked workflow. Return those that were not."""
    for register in built_in_tasks:
        register(app)
    for task in app.tasks.values():
        if is_locked(task) and task._options.ordered:
            order.refuse_transport(task)
    return [task for task in app.tasks.values() if step_guard.install(task)]


def start_strategy(task: Any, app: Any, consumer: Any, **kwargs: Any) -> Any:
    """Stand in for a locked task's method of this name. The task may have come with a reload."""
    if "_redlock_prepared" not in vars(consumer.controller):
        prepare(consumer.controller)
    step_guard.install(task)
    return strategy.start(task, calling.of_class(task, "start_strategy"), app, consumer, **kwargs)


@signals.worker_init.connect(weak=False)  # type: ignore[untyped-decorator]
def _add_steps(sender: Any, **_: Any) -> None:
    # Celery logs a signal handler's errors and goes on. A bootstep's error stops the worker.
    sender.app.steps["worker"].add(WatchdogStep)


@signals.worker_process_init.connect(weak=False)  # type: ignore[untyped-decorator]
def _join_pool(**_: Any) -> None:
    supervisor.join_worker()
    if supervisor.folder is not None and supervisor.killable_pid == os.getpid():
        outcomes.announce = Pipe.of(supervisor.folder).write
        for task in _equip(current_app._get_current_object()):  # a spawned child has its own
            internals.rebuild_tracer(task)


@signals.task_unknown.connect(weak=False)  # type: ignore[untyped-decorator]
def _end_claim_of_unknown_task(sender: Any, id: str, message: Any, **_: Any) -> None:  # noqa: A002
    context, header = Context.in_use(sender.app), Header.read(message.headers, id)
    if context and header and header.call:
        context.claims.end(header.claim, wait=False)
    if context:
        delegation.end(sender.app, Request(message.headers, id=id), succeeded=False)


def _unless_waiting(_record: logging.LogRecord) -> bool:
    """Drop the tracer's line that a task was "ignored" when it only waits."""
    return not isinstance(sys.exc_info()[1], outcomes.Waiting)


logging.getLogger("celery.app.trace").addFilter(_unless_waiting)


def _is_prefork(worker: Any) -> bool:
    return issubclass(worker.pool_cls, get_implementation("prefork"))


def _refuse_unshared_memory(worker: Any) -> None:
    in_process = str(worker.app.conf.broker_read_url).startswith("memory://")
    if not in_process or _is_prefork(worker):
        raise ConfigurationError(
            "redlock_nodes='memory://' locks within one process, so other workers and prefork "
            "children would overlap. Use Redis, or the memory:// broker with the solo or "
            "threads pool."
        )
