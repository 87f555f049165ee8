"""Widening the worker's prefetch count, so that waiters keep no other task out."""

from typing import TYPE_CHECKING, Any

from celery.utils.quorum_queues import detect_quorum_queues

if TYPE_CHECKING:
    from .delivery import Delivery

#: Past either bound, waiters go round through the broker instead of staying in memory.
MOST_WAITERS = 10_000
MOST_BYTES = 32 * 2**20


class Prefetch:
    """Raises the count by one for each waiter, as Celery does for a task with a countdown."""

    def __init__(self, consumer: Any, transport: str) -> None:
        self._consumer = consumer
        quorum_queues, _ = detect_quorum_queues(consumer.app, transport)
        self._elastic = transport in ("redis", "amqp") and not quorum_queues
        self._ceiling = consumer.app.conf.get("worker_eta_task_limit") or float("inf")
        self.reset()

    def reset(self) -> None:
        """Start again, for a new broker connection and its new count."""
        self._sizes: dict[int, int] = {}
        self._bytes = 0

    def widen(self, delivery: "Delivery") -> bool:
        """Raise the count for the delivery if that is possible. Say whether it is raised."""
        if delivery.serial in self._sizes:
            return True
        qos, size = self._consumer.qos, len(delivery.message.body)
        full = len(self._sizes) >= MOST_WAITERS or self._bytes + size > MOST_BYTES
        if not self._elastic or full or qos.value >= self._ceiling:
            return False
        self._sizes[delivery.serial] = size
        self._bytes += size
        qos.increment_eventually()
        return True

    def narrow(self, delivery: "Delivery") -> None:
        """Lower the count again, if it was raised for the delivery."""
        size = self._sizes.pop(delivery.serial, None)
        if size is not None:
            self._bytes -= size
            self._consumer.qos.decrement_eventually()

    def repair(self) -> None:
        """Raise the count again after Celery has overwritten it, as it does after a reconnect."""
        consumer = self._consumer
        consumer.qos.increment_eventually(
            consumer.initial_prefetch_count + len(self._sizes) - consumer.qos.value
        )
