"""The way by which a locked task's messages enter the worker."""

from collections.abc import Callable
from typing import Any

from kombu.utils.imports import symbol_by_name

from .delivery import Delivery
from .desk import Desk
from .request import DELIVERY, LockedRequest


def start_strategy(
    task: Any, start: Callable[..., Any], app: Any, consumer: Any, **kwargs: Any
) -> Callable[..., None]:
    """Wrap the task's own strategy. Celery calls this for each broker connection."""
    desk = Desk.of(consumer)
    own_request = task.Request
    task.Request = type("Request", (LockedRequest, symbol_by_name(own_request)), {})
    try:
        handle = start(app, consumer, **kwargs)
    finally:
        task.Request = own_request

    def on_message(message: Any, *args: Any, **more: Any) -> None:
        def dispatch() -> None:
            setattr(message, DELIVERY, delivery)
            try:
                handle(message, *args, **more)
            finally:
                delattr(message, DELIVERY)

        delivery = Delivery(desk, message, dispatch)
        desk.receive(delivery)

    return on_message
