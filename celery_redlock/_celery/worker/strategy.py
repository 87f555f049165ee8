"""The way by which a locked task's messages enter the worker."""

import atexit
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from celery.utils.functional import maybe_list
from kombu.utils.imports import symbol_by_name

from ..._base.errors import RedlockError
from ..._quorum.rules import STEP
from .. import control, events, internals, order
from ..backlog import stores
from ..call import target_of
from ..calls.options import is_locked
from ..context import Context
from ..run import outcomes
from .delivery import Deliveries, withdraw
from .request import LockedRequest

#: How long the end of a connection, or of the process, waits for the background thread.
_FLUSH = 2.0


def start(task: Any, own: Callable[..., Any], app: Any, consumer: Any, **kwargs: Any) -> Any:
    """Start the task's own strategy, with our `Request`.

    Celery calls this for each broker connection, and its strategy reads `Request` only here.
    """
    deliveries = vars(consumer).get("redlock_deliveries") or _attach(consumer)
    own_request = task.Request
    bases = LockedRequest, symbol_by_name(own_request)
    task.Request = type("Request", bases, {"deliveries": deliveries})
    try:
        return own(app, consumer, **kwargs)
    finally:
        task.Request = own_request


def _receive(deliveries: Deliveries, to_pool: Callable[[Any], object], request: Any) -> None:
    """Take in a request that is due."""
    delivery = getattr(request, "delivery", None)  # a user's strategy may make its own kind
    if request.eta and request.revoked():  # if it was ended early, Celery has reserved it again
        withdraw(request)
    elif delivery and delivery.message.header.rejected and "x-death" not in request.message.headers:
        withdraw(request)
        delivery.discard()
        request.reject()
    elif delivery and (wait := _unplaced(request) or _foresee(deliveries, request)):
        withdraw(request)
        events.waiting(request.task, request.id, wait.target.names, None, 0.0)
        delivery.wait(wait)
    else:
        to_pool(request)


def _unplaced(request: Any) -> outcomes.Wait | None:
    """Have an ordered call that its sender gave no place join the order, by way of the backlog."""
    task, has = request.task, request.delivery.places
    if not task._options.ordered:
        return None
    # A retry or a replacement has its predecessor's places, which may be for other keys.
    goes_on = any(map(request.request_dict.get, ("retries", "replaced_task_nesting")))
    if goes_on or all(place.workflow for place in has):
        with suppress(RedlockError, TypeError):  # the pool will say what is wrong with it
            if lacking := order.lacking(task, request.id, request.args, request.kwargs, has):
                target = target_of(task, request.args, request.kwargs, places=[*has, *lacking])
                index = [rule.key for rule in target.rules].index(lacking[0].key)
                return outcomes.Wait(target, index, foreseen=True, lacking=lacking)
    return None


def _foresee(deliveries: Deliveries, request: Any) -> outcomes.Wait | None:
    """Spare the pool an attempt for a key whose backlog is growing."""
    waiting, delivery = deliveries.waiting, request.delivery
    if not waiting.has_backlog(delivery.queue) or delivery.message.header.since:
        return None
    with suppress(RedlockError, TypeError):
        if request.task._options.predictable:
            target = target_of(request.task, request.args, request.kwargs, places=delivery.places)
            for index, rule in enumerate(target.rules):
                if rule.kind != STEP and waiting.has_backlog(delivery.queue, rule.key):
                    return outcomes.Wait(target, index, foreseen=True)
    return None


def _attach(consumer: Any) -> Deliveries:
    deliveries = consumer.redlock_deliveries = Deliveries(consumer)
    consumer.on_task_request = partial(_receive, deliveries, consumer.on_task_request)
    outcomes.announce = deliveries.hear
    internals.spare_rate_limit(consumer, _is_spared)
    tasks = filter(is_locked, consumer.app.tasks.values())
    if Context.has_workflows or any(task._options.ordered for task in tasks):
        deliveries.places.start()
    atexit.register(deliveries.places.leave)
    background = deliveries.background
    background.steps += [deliveries.waiting.step, deliveries.keep_claims]
    background.steps += [deliveries.replacements.step, deliveries.loop.unread.step]
    background.steps.append(deliveries.places.start_if_needed)
    if stores.has_store(consumer.conninfo):
        background.steps.append(deliveries.taking.step)
    background.start()
    atexit.register(background.flush, _FLUSH)  # a warm shutdown's last acknowledgements
    atexit.register(background.submit, deliveries.replacements.leave)  # which comes before that
    internals.hear_dead_children()
    internals.follow_commands(control.REVOKES, _revoking)
    internals.follow_connections(consumer, partial(_open, deliveries), partial(_close, deliveries))
    return deliveries


def _is_spared(request: Any) -> bool:
    return hasattr(request, "delivery") and request.delivery.message.spared


def _open(deliveries: Deliveries) -> None:
    if deliveries.transport == "redis":
        internals.survive_crash(channel := deliveries.consumer.task_consumer.channel)
        internals.note_queues(channel)
    deliveries.loop.open()
    deliveries.background.wake()


def _close(deliveries: Deliveries) -> None:
    loop, background = deliveries.loop, deliveries.background
    if loop.session is None:
        return
    deliveries.connection_ends()
    background.submit(deliveries.waiting.in_memory.give_back)
    background.submit(deliveries.taking.give_back_unstarted)
    background.flush(_FLUSH)


@contextmanager
def _revoking(consumer: Any, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Surround a revoke. Neither waiters nor claims are requests that Celery knows."""
    deliveries = vars(consumer).get("redlock_deliveries")
    if deliveries:
        # First, because any worker stores REVOKED at once, and a new call may follow that.
        control.note_revoke(consumer.app, arguments, wait=False)
    yield
    if deliveries:
        ids = None if "headers" in arguments else list(maybe_list(arguments.get("task_id")) or ())
        deliveries.background.submit(partial(deliveries.waiting.in_memory.revoked, ids))
        deliveries.background.submit(partial(deliveries.taking.revoked, ids))
