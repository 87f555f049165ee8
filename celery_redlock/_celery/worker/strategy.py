"""The way by which a locked task's messages enter the worker."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kombu.utils.imports import symbol_by_name

from .desk import Desk
from .request import LockedRequest


def start_strategy(
    task: Any, start: Callable[..., Any], app: Any, consumer: Any, **kwargs: Any
) -> Any:
    """Start the task's own strategy, with our `Request` and with the desk before the pool.

    Celery calls this for each broker connection, and its strategy reads both only here.
    """
    desk = Desk.of(consumer)
    own_request, to_pool = task.Request, consumer.on_task_request
    task.Request = type("Request", (LockedRequest, symbol_by_name(own_request)), {"desk": desk})
    consumer.on_task_request = partial(desk.receive, to_pool)
    try:
        return start(app, consumer, **kwargs)
    finally:
        task.Request, consumer.on_task_request = own_request, to_pool
