"""The way by which a locked task's messages enter the worker."""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery.worker.consumer import Tasks
from celery.worker.consumer.consumer import Evloop
from kombu.utils.imports import symbol_by_name

from .. import ticket
from . import patches, startup
from .desk import Desk
from .request import LockedRequest


def start_strategy(
    task: Any, start: Callable[..., Any], app: Any, consumer: Any, **kwargs: Any
) -> Any:
    """Start the task's own strategy, with our `Request` and with the desk before the pool.

    Celery calls this for each broker connection, and its strategy reads both only here.
    """
    desk = vars(consumer).get("_redlock_desk") or _attach(consumer)
    own_request, to_pool = task.Request, consumer.on_task_request
    task.Request = type("Request", (LockedRequest, symbol_by_name(own_request)), {"desk": desk})
    consumer.on_task_request = partial(desk.receive, to_pool)
    try:
        return start(app, consumer, **kwargs)
    finally:
        task.Request, consumer.on_task_request = own_request, to_pool


def _attach(consumer: Any) -> Desk:
    """Give the consumer a desk that follows its broker connections.

    No bootstep does this, because the first locked task may come with a reload, when all have run.
    """
    startup.prepare(consumer.controller)
    desk = consumer._redlock_desk = Desk(consumer)
    ticket.announce_start = desk.started
    patches.follow_revokes()
    patches.hear_dead_children()
    for step in consumer.steps:
        if isinstance(step, Evloop):
            step.start = _after(desk.open, step.start)
        elif isinstance(step, Tasks):
            step.stop, step.shutdown = (
                _after(desk.close, step.stop),
                _after(desk.close, step.shutdown),
            )
    if consumer.task_consumer is not None:
        desk.open()
    return desk


def _after(first: Callable[[], object], method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def both(consumer: Any) -> Any:
        first()
        return method(consumer)

    return both
