"""What a producer asks of the broker, beside publishing."""

import itertools
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery import Celery
from celery.exceptions import OperationalError, SoftTimeLimitExceeded

from ..._base.clock import now
from ..._base.threads import log
from .. import internals
from ..backlog import base
from ..backlog.whereabouts import queues_of
from ..calls.scope import Route
from ..context import Context

_LOOK_INTERVAL = 1.0
#: Until when each queue is taken not to be empty.
_looked: weakref.WeakKeyDictionary[Celery, dict[str, float]] = weakref.WeakKeyDictionary()


def is_outage(app: Celery, error: Exception) -> bool:
    """Say whether a publish that raised this may succeed later."""
    passing = (OperationalError, OSError, *getattr(app.backend, "connection_errors", ()))
    if type(error) is RuntimeError:  # how the Redis backend fails to subscribe to the result
        return isinstance(error.__cause__ or error.__context__, passing)
    if isinstance(error, AttributeError):
        return internals.is_from_dead_channel(error)
    return isinstance(error, passing)


def persist(app: Celery, publish: Callable[[], object]) -> None:
    """Call `publish` until the broker takes the message."""
    log.warning("A task's retry could not be published, and will be when the broker is back")
    for failures in itertools.count():
        with suppress(SoftTimeLimitExceeded):  # it is meant for the body, which has ended
            time.sleep(min(0.05 * failures, 1.0))
            try:
                publish()
            except Exception as error:
                if not is_outage(app, error):
                    raise
            else:
                return


def is_empty(app: Celery, route: Route) -> bool:
    """Say whether the route's queue is known to be empty. A full one is asked once a second."""
    exchange, name = route.address
    if exchange:
        queue: Any = route.options.get("queue")
        if not queue or queue.exchange.name != exchange or queue.exchange.type == "fanout":
            return False
        name = queue.name
    looked = _looked.setdefault(app, {})
    if now() < looked.get(name, 0):
        return False
    looked[name] = now() + _LOOK_INTERVAL
    with app.connection_for_write(connect_timeout=_LOOK_INTERVAL) as connection:
        if connection.transport.driver_type not in ("redis", "amqp"):  # others only estimate
            return False
        try:
            connection.connect()
            empty = base.is_empty(connection, name)
        except (OperationalError, *connection.connection_errors):
            return False
    if empty:
        looked.pop(name, None)
    return empty


def has_left(context: Context, address: tuple[str, str]) -> bool:
    """Say whether all queues that a message sent like this may have reached are empty."""
    queues = queues_of(context, address)
    return all(is_empty(context.app, Route(("", name), 0)) for name in queues)
