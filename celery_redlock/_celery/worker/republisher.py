"""Publishing a waiter's message again, byte for byte, without blocking the worker."""

import re
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ..._base.threads import log, spawn
from ..header import Header

# What belongs to one publish or delivery. A FIFO queue would drop a repeated deduplication id.
_SPENT_PROPERTIES = {
    *("delivery_tag", "delivery_info", "body_encoding", "content_type", "content_encoding"),
    *("application_headers", "expiration", "user_id", "MessageDeduplicationId", "DelaySeconds"),
}
# What brokers write about one delivery, and what kombu writes anew.
_SPENT_HEADER = re.compile(r"redelivered|compression|x-delivery-count|x-(first-|last-)?death.*")
_IDLE = 5.0


class Republisher:
    """A thread with a broker connection of its own. It tries until the broker has the message."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._queue: deque[tuple[Any, dict[str, Any], Callable[[], object]]] = deque()
        self._ready = threading.Semaphore(0)
        self._producer: Any = None
        self._started = False
        self._bound = lru_cache(1024)(lambda channel, *address: list(channel._lookup(*address)))

    def send(
        self, message: Any, route: dict[str, str], header: Header, then: Callable[[], object]
    ) -> None:
        """Publish `message` with `header` to the queue it came from, and then call `then`."""
        kept = {k: v for k, v in message.headers.items() if not _SPENT_HEADER.fullmatch(k)}
        info = message.delivery_info
        header = header._replace(
            route=header.route or [info["exchange"] or "", info["routing_key"]]
        )
        options = {
            **{k: v for k, v in message.properties.items() if k not in _SPENT_PROPERTIES},
            **route,
            "headers": header.added_to(kept),
            "content_type": message.content_type,
            "content_encoding": message.content_encoding,
            "compression": message.headers.get("compression"),
        }
        self._queue.append((message.body, options, then))
        self._ready.release()
        if not self._started:
            self._started = True
            spawn(self._run)

    def route(self, message: Any) -> dict[str, str]:
        """Name the queue itself. An exchange may feed several, or be unknown to a producer."""
        info, consumer = message.delivery_info, self._consumer.task_consumer
        consumed = getattr(consumer, "_active_tags", {})
        if tag := info.get("consumer_tag"):
            names = [name for name in consumed if consumed[name] == tag]
        elif len(consumed) == 1:
            names = list(consumed)
        else:
            bound = self._bound(message.channel, info["exchange"], info["routing_key"])
            names = [name for name in bound if name in consumed] or list(bound)
        if names:
            return {"exchange": "", "routing_key": names[0]}
        return {"exchange": info["exchange"], "routing_key": info["routing_key"]}

    def _run(self) -> None:
        while True:
            if not self._ready.acquire(timeout=_IDLE):
                self._disconnect()  # nothing here answers heartbeats
                self._ready.acquire()
            body, options, then = self._queue.popleft()
            failures = 0
            while error := self._publish(body, options):
                if not failures:
                    log.warning("Cannot publish a waiting task again, and will retry: %r", error)
                failures += 1
                time.sleep(min(0.05 * failures, 1.0))
            then()

    def _publish(self, body: Any, options: dict[str, Any]) -> Exception | None:
        app = self._consumer.app
        try:
            if self._producer is None:
                transport = {**app.conf.broker_transport_options, "confirm_publish": True}
                connection = app.connection_for_write(transport_options=transport)
                self._producer = connection.Producer(auto_declare=False)
            self._producer.publish(body, **options)
        except Exception as error:  # noqa: BLE001  # each transport has errors of its own
            self._disconnect()
            return error
        return None

    def _disconnect(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            with suppress(Exception):
                producer.connection.release()
