"""Choosing the store for an app's broker, and emptying backlogs."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from celery.app.task import Context as Request
from celery.exceptions import TaskRevokedError
from kombu.exceptions import KombuError
from kombu.serialization import loads, prepare_accept_content

from ..._base.errors import LockUnavailable, RedlockError
from .. import delegation, steps
from ..carried import Carried
from ..context import Context
from ..header import Header
from .base import Backlog, Busy, Store, Taken
from .entry import Line
from .on_rabbitmq import RabbitStore
from .on_redis import RedisStore

_STORES: dict[str, type[Store]] = {"redis": RedisStore, "amqp": RabbitStore}
TIMEOUT, _HEARTBEAT, _BUSY_PAUSE = 10.0, 120, 0.05


def has_store(connection: Any) -> bool:
    """Say whether waiters can rest in this kind of broker."""
    return connection.transport.driver_type in _STORES


def options(app: Any) -> dict[str, Any]:
    """Return the transport options for a connection on which nothing waits for ever."""
    given = {"socket_timeout": TIMEOUT, **app.conf.broker_transport_options}
    return given | {"read_timeout": TIMEOUT, "write_timeout": TIMEOUT}


def connect(context: Context) -> Store:
    """Open a connection of its own."""
    app, terms = context.app, {**options(context.app), "confirm_publish": False}
    connection = app.connection_for_write(heartbeat=_HEARTBEAT, transport_options=terms)
    try:
        connection.ensure_connection(max_retries=len(connection.alt or ()), interval_start=0)
        return _STORES[connection.transport.driver_type](context, connection)
    except BaseException:
        disconnect(connection)
        raise


def disconnect(connection: Any) -> None:
    """Close a connection that may be broken."""
    with suppress(Exception):
        connection.release()


@contextmanager
def backlogs(context: Context, queues: Collection[str] | None = None) -> Iterator[list[Backlog]]:
    """Give these queues' backlogs, or all."""
    with opened(context) as store:
        if store is None:
            yield []
        else:
            names = {*store.queues(), *context.app.amqp.queues} if queues is None else queues
            yield [store.backlog(name) for name in sorted(names)]


@contextmanager
def opened(context: Context) -> Iterator[Store | None]:
    """Give the store, if this broker has one. The broker's errors become `LockUnavailable`."""
    kind = context.app.connection_for_write()
    if not has_store(kind):
        yield None
        return
    try:
        store = connect(context)
        try:
            yield store
        finally:
            disconnect(store.connection)
    except (KombuError, *kind.connection_errors, *kind.channel_errors) as error:
        raise LockUnavailable(f"The backlog in {kind.as_uri()} cannot be read: {error}") from None


def lines(backlog: Backlog) -> dict[str, Line]:
    """Describe a backlog's lines, by key."""
    backlog.repair()
    return {line.key: line for page in backlog.survey() for line in page}


def drain(
    backlog: Backlog, matches: Callable[[str], object], end: Callable[[str, Taken], object]
) -> int:
    """Remove the present waiters for the matching keys, each after its `end`, and count them."""
    count = 0
    for line in lines(backlog).values():
        for _ in range(line.length if matches(line.key) else 0):
            if not (taken := _take(backlog, line.key)):
                break
            end(backlog.queue, taken)
            backlog.remove(taken)
            count += 1
    return count


def _take(backlog: Backlog, key: str) -> Taken | None:
    while True:
        with suppress(Busy):
            return backlog.take(key, alone=False)
        time.sleep(_BUSY_PAUSE)


def revoke(context: Context, queue: str, taken: Taken) -> None:
    """End a purged call: its claim, its result, and those of the workflow that waits for it."""
    app, stored, entry = context.app, taken.stored, taken.entry
    header = Header.read(stored.headers, entry.task_id) or Header(entry.task_id, "")
    fed = queue if header.route and header.route[0] else ""
    name = header.name(stored.headers.get("retries") or 0, queue=fed)
    with suppress(RedlockError):
        if context.progress(name, header.spare):  # a copy, which must leave its original alone
            return
        if header.stamp:  # so that it supersedes no earlier call
            context.cancellations.revoke([entry.task_id], wait=True)
        if claim := entry.claimed:
            context.claims.end(claim, wait=True)
    request = Request({**stored.properties, **stored.headers}, id=entry.task_id)
    with suppress(KombuError, LookupError, TypeError):  # the first protocol embeds no workflow
        accept = prepare_accept_content(app.conf.accept_content)
        request.update(loads(stored.body, stored.content_type, stored.content_encoding, accept)[2])
    with suppress(RedlockError):
        delegation.end(app, request, succeeded=False, wait=True)
    steps.end(context, Carried.read(stored.headers, entry.task_id))
    task = app.tasks.get(entry.task)
    (task or app).backend.mark_as_failure(
        entry.task_id,
        TaskRevokedError("purged"),
        request=request,
        store_result=not request.ignore_result,
        call_errbacks=False,
        state="REVOKED",
    )
