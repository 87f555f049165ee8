"""Where a worker's main process keeps track of locked tasks' messages.

Pools, the room and the republisher all run in threads of their own. They `post` to the desk,
and what they post runs one thing at a time, where Celery allows tasks to be dispatched.
"""

import os
import select
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery.worker import state

from ..._base.clock import now
from ..._base.threads import outlive, spawn
from ..._lease.watchdog import supervisor
from ..._node.fanout import Fanout
from ..context import Context
from ..ticket import Waiting
from . import redis_broker
from .acknowledger import Acknowledger
from .bell import Bell
from .delivery import Delivery
from .parking import Parking
from .prefetch import Prefetch

_ROUND = 0.05
#: A connection may break this long before Celery notices, and swallow acknowledgements.
_DOUBT = 30.0


class Desk:
    """One for each consumer. It outlives the consumer's broker connections."""

    def __init__(self, consumer: Any) -> None:
        self.consumer = consumer
        self.context = Context.of(consumer.app)
        self.transport: str = consumer.conninfo.transport.driver_type
        self.broadcasts = {
            each.exchange.name
            for each in consumer.app.amqp.queues.values()
            if each.exchange and each.exchange.type == "fanout"
        }
        #: Stands for the current broker connection; None while there is none.
        self.session: object = None
        #: The requests whose bodies have not started, by serial. Celery may discard them.
        self.pending: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.prefetch = Prefetch(consumer, self.transport)
        self.parking = Parking(self)
        self.acknowledger: Acknowledger | None = None
        # Not the lock's: Celery shuts down inside a signal handler, which may land in a write.
        self._ack_fanout = Fanout(self.context.locker.settings)
        self._bell = Bell.of(supervisor.make_folder())
        self._posted: deque[Callable[[], object]] = deque()
        self._acknowledged: deque[tuple[float, str]] = deque(maxlen=256)
        self._pid = os.getpid()
        self._rung = False
        spawn(self._make_rounds)
        if consumer.hub is None:
            spawn(self._serve)

    def open(self) -> None:
        """Begin a broker connection."""
        self.session = object()
        self.prefetch.reset()
        if self.transport == "redis":
            redis_broker.survive_crash(self.consumer.task_consumer.channel)
            self.acknowledger = Acknowledger.for_consumer(self.consumer, self._ack_fanout)
        if self.consumer.hub is not None:
            self.consumer.hub.add_reader(self._bell.fileno, self._work)

    def close(self) -> None:
        """End a broker connection. Its unacknowledged messages go back to their queues."""
        if self.session is None:
            return
        self.hear()
        self.session = None
        if self.consumer.hub is not None:
            self.consumer.hub.remove(self._bell.fileno)
        if acknowledger := self.acknowledger:
            self.acknowledger = None
            # kombu may have taken the channel apart. The marks below cover for what is left.
            with suppress(Exception):
                acknowledger.close()
        stopping = state.should_stop is not None or state.should_terminate is not None
        while self._acknowledged:
            moment, message = self._acknowledged.pop()
            if now() - moment < (1.0 if stopping else _DOUBT):
                self.context.mark_done(message)
        if stopping and len(self.parking):
            outlive(self._give_back)
        for request in self._unstarted():  # some pools will still run these
            request.delivery.expose()
        self.parking.abandon(republish=self.transport != "amqp" and not stopping)

    def post(self, action: Callable[[], object]) -> None:
        """Have `action` run at the desk. Safe from any thread."""
        self._posted.append(action)
        if not self._rung:  # so the pipe always has room for the children's notes
            self._rung = True
            self._bell.ring()

    def receive(self, to_pool: Callable[[Any], object], request: Any) -> None:
        """Take in a new request that is due."""
        delivery = getattr(request, "delivery", None)  # a user's strategy may make its own kind
        if delivery and self.consumer.pool.is_green:
            # This loop applies a new prefetch count only between messages, so it is raised
            # before we know that the task will wait. A full green pool blocks the loop.
            self.prefetch.widen(delivery)
        if delivery and len(self.parking) and (waiting := self.parking.foresee(delivery)):
            request.withdraw()
            self.park(delivery, waiting)
        else:
            to_pool(request)

    def started(self, serial: int) -> None:
        """Hear that a body is about to start."""
        if request := self.pending.get(serial):
            request.start()

    def hear(self) -> None:
        """Read the children's reports."""
        for serial in self._bell.hear():
            self.started(serial)
        if self._rung:  # that ring was for the desk, which must still hear it
            self._bell.ring()

    def discard_revoked(self) -> None:
        """Let Celery end the revoked among the waiters and the messages with a countdown."""
        for request in self._unstarted():
            if request not in state.reserved_requests:
                request.revoked()

    def park(self, delivery: Delivery, waiting: Waiting) -> None:
        """Keep a message whose task must wait."""
        self.post(partial(self.parking.park, delivery, waiting))

    def dismiss(self, delivery: Delivery, *, ran: bool) -> None:
        """Forget a message that will not wait any more."""
        self.prefetch.narrow(delivery)
        if delivery.waiter is not None:
            self.parking.let_go(delivery, ran=ran)
        if ran and not delivery.request.task.acks_late and delivery.exposed_at > now():
            # The run will leave no mark. If its acknowledgement is in doubt, we leave one.
            if delivery.session is self.session:
                self._acknowledged.append((now(), delivery.name))
            else:
                self.context.mark_done(delivery.name)
        delivery.forget()

    def _work(self) -> None:
        serials = self._bell.hear()
        self._rung = False
        for serial in serials:
            self.started(serial)
        # On the solo pool a dispatch runs a whole task, and the loop has its own work to do.
        pause_at = now() + _ROUND
        while self._posted and now() < pause_at:
            outlive(self._posted.popleft())
        if self._posted:
            self._bell.ring()

    def _give_back(self) -> None:
        # Stop fetching first, or they would come straight back.
        consumer = self.consumer.task_consumer
        consumer.cancel()
        if self.transport == "redis":
            redis_broker.finish_fetch(consumer.channel)
        self.parking.give_back()

    def _unstarted(self) -> list[Any]:
        requests = (reference() for reference in self.pending.valuerefs())
        return [request for request in requests if request and request.delivery.request]

    def _review(self) -> None:
        self.parking.review()
        if self.session is not None:
            self.prefetch.repair()

    def _keep_claims(self) -> None:
        # Briefly and often, so that the claim of a message held here ends with this worker.
        moment, lasts = now(), self.context.locker.settings.ttl
        for request in self._unstarted():
            if request.delivery.claim_due <= moment:
                request.delivery.claim_due = moment + lasts / 3
                request.delivery.keep_claim(lasts)

    def _serve(self) -> None:
        while self._pid == os.getpid():
            select.select([self._bell.fileno], [], [], 1.0)
            self._work()

    def _make_rounds(self) -> None:
        while self._pid == os.getpid():
            # Looking costs time for each waiter, so many are looked at less often.
            time.sleep((_ROUND if len(self.parking) else 0.2) + len(self.pending) * 5e-5)
            outlive(self._keep_claims)
            if self._posted:  # asked once, or the first chore would crowd out the second
                continue
            if (acknowledger := self.acknowledger) and acknowledger.is_due():
                self.post(acknowledger.confirm)
            if len(self.parking) or self.consumer.restart_count > 0:
                self.post(self._review)
