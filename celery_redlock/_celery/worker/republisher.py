"""Publishing a waiter's message again, byte for byte, without blocking the worker."""

import re
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..._base.threads import log, spawn
from ..header import Header

_PROPERTIES = ("correlation_id", "reply_to", "priority", "delivery_mode", "message_id", "app_id")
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

    def send(self, message: Any, header: Header, then: Callable[[], object]) -> None:
        """Publish `message` with `header` to the queue it came from, and then call `then`."""
        kept = {k: v for k, v in message.headers.items() if not _SPENT_HEADER.fullmatch(k)}
        options = {
            **{k: v for k in _PROPERTIES if (v := message.properties.get(k)) is not None},
            **self._route(message),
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

    def _route(self, message: Any) -> dict[str, str]:
        info = message.delivery_info
        # An exchange may feed several queues, so AMQP's consumer tag is the better guide.
        tags = getattr(self._consumer.task_consumer, "_active_tags", {})
        for queue, tag in tags.items():
            if tag == info.get("consumer_tag"):
                return {"exchange": "", "routing_key": queue}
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
