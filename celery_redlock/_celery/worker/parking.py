"""Waiting tasks. Each is a message that the worker holds unacknowledged, outside the pool."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from celery.worker import state

from ..._base.chance import dice
from ..._base.clock import now, wall
from ..._base.errors import RedlockError
from ..._base.threads import spawn
from ..._lease.room import Room, Waiter
from .. import events
from ..call import target_of
from ..ticket import Waiting
from .delivery import Delivery
from .republisher import Republisher

if TYPE_CHECKING:
    from .desk import Desk

#: RabbitMQ's consumer timeout is 30 minutes by default, and should not be set below 5.
_LONGEST_HOLD = 240.0
#: After an outage a waiter stays out of the line for a moment, lest it be woken in a loop.
_REST = 0.2
_MOST_CROWDED_OUT = 3


class _Spot(NamedTuple):
    delivery: Delivery
    #: When to do what, unless its turn comes first. The earliest is last.
    agenda: list[tuple[float, Callable[[Delivery], None]]]


class Parking:
    """All of it runs at the desk, except `let_go`, `abandon` and the wake-up."""

    def __init__(self, desk: "Desk") -> None:
        self._desk, self._consumer, self._context = desk, desk.consumer, desk.context
        # A room of its own: it pauses keys when the pool is full, and bodies in that pool may
        # be waiting for the same keys.
        self._room = Room(desk.context.locker.quorum, listens=True)
        self._republisher = Republisher(desk.consumer)
        self.route = self._republisher.route
        #: By the name of the message.
        self._spots: dict[str, _Spot] = {}
        #: The serials of the waiters that are woken and not yet handed to the pool.
        self._woken: set[int] = set()

    def __len__(self) -> int:
        return len(self._spots)

    def foresee(self, delivery: Delivery) -> Waiting | None:
        """Spare the pool an attempt for a key that others wait for here already."""
        request = delivery.request
        options = request.task._options
        if not options.predictable or self._room.cut_off_for() > 0:
            return None
        try:
            target = target_of(request.task, request.args, request.kwargs)
        except (RedlockError, TypeError):
            return None
        if not self._room.has_queue(target.keys[0]):
            return None
        events.waiting(request.task, request.id, target.names, None, 0.0)
        return Waiting(target, 0, "", 0.0, recheck=False)

    def park(self, delivery: Delivery, waiting: Waiting) -> None:
        """Keep a message until its turn, or until something else is due for it."""
        if delivery.request is None:  # it was revoked on its way here
            return
        if waiting.also:
            delivery.header = delivery.header._replace(also=waiting.also)
        age_from = delivery.header.since
        if not age_from:
            delivery.header = delivery.header._replace(since=wall())
            # By arrival, since attempts end in any order and some messages make none.
            age_from = wall() if delivery.request.eta else delivery.arrival
        delivery.exposed_at = 0.0
        waiter = delivery.waiter
        if waiter is None:
            waiter = Waiter(waiting.target, age_from, partial(self._wake, delivery))
            delivery.waiter, delivery.place = waiter, self._room.place(waiter)
        if delivery.session is not self._desk.session:
            self._orphan(delivery, republish=self._desk.transport != "amqp")
        elif not (self._is_second_copy(delivery) or delivery.request.revoked()):
            agenda = self._plan(delivery, waiting)
            self._spots[delivery.name] = _Spot(delivery, agenda)
            if waiting.outage:
                self._context.locker.report(waiting.outage, waiting.guarded_for)
                self._room.leave(waiter)
            self._room.resume(waiter)
            if waiter.target.names != waiting.target.names:  # a key callable that wavers
                self._room.leave(waiter)
            waiter.target = waiting.target
            if not waiting.outage:
                self._room.enter(waiter, waiting.key_index)
            self._attend(self._spots[delivery.name], now())

    def review(self) -> None:
        """Do what has come due."""
        moment = now()
        if self._room.cut_off_for() > self._context.locker.settings.renew_interval:
            for spot in list(self._spots.values()):
                if not spot.delivery.broadcast:
                    self._rotate(spot.delivery)
        for spot in [spot for spot in self._spots.copy().values() if spot.agenda[-1][0] <= moment]:
            self._attend(spot, moment)

    def let_go(self, delivery: Delivery, *, ran: bool) -> None:
        """Let go of a waiter. One that `ran` has used its turn; any other passes it on."""
        self._vacate(delivery)
        if (waiter := delivery.waiter) is not None:
            delivery.waiter = None
            if not ran:
                self._room.leave(waiter)
            self._room.resume(waiter)

    def abandon(self, *, republish: bool) -> None:
        """Let go of every waiter, because their broker connection is gone."""
        for spot in list(self._spots.values()):
            self._orphan(spot.delivery, republish=republish)
        self._room.resume_all()

    def give_back(self) -> None:
        """Return every waiter to the broker now, not when the pool has drained."""
        for spot in list(self._spots.values()):
            self.let_go(spot.delivery, ran=False)
            spot.delivery.message.requeue()

    def _plan(
        self, delivery: Delivery, waiting: Waiting
    ) -> list[tuple[float, Callable[[Delivery], None]]]:
        moment, request, header = now(), delivery.request, delivery.header
        waited = max(wall() - header.since, 0)
        back_off = min(0.05 + waited / 4, 1.0) * dice.uniform(0.5, 1)
        agenda: list[tuple[float, Callable[[Delivery], None]]] = []
        # Another worker may have a free pool, or reach the nodes that this one cannot.
        cut_off = waiting.outage and not waiting.guarded_for
        better_elsewhere = cut_off or delivery.crowded_out >= _MOST_CROWDED_OUT
        if delivery.broadcast:  # published again, it would reach every worker again
            self._desk.prefetch.widen(delivery)
            leave_at = math.inf
        elif better_elsewhere or not self._desk.prefetch.widen(delivery):
            # Timed from its last publish, and queues are in order: so whatever is queued behind
            # any number of such waiters is held up by one back-off at most.
            leave_at = moment + min(header.rotated + back_off - wall(), back_off)
        else:
            hold = min(self._context.visibility_timeout / 2, _LONGEST_HOLD)
            leave_at = delivery.received_at + hold * dice.uniform(0.8, 1)
        agenda.append((leave_at, self._rotate))
        if waiting.outage:
            agenda.append((moment + _REST, lambda d: self._room.enter(d.waiter, 0)))  # type: ignore[arg-type]
        if waiting.recheck:  # a holder may yet show, and no turn would tell us
            agenda.append((moment + back_off, self._attempt))
        if (limit := request.task._options.max_wait) is not None:
            # Past its limit and back here, it is a copy that waits for its original.
            agenda.append((moment + (limit - waited if waited < limit else 1.0), self._attempt))
        if request.expires:
            agenda.append((moment + request.expires.timestamp() - wall() + 0.01, self._attempt))
        return sorted(agenda, key=lambda item: -item[0])

    def _attend(self, spot: _Spot, moment: float) -> None:
        while self._spots.get(spot.delivery.name) is spot and spot.agenda[-1][0] <= moment:
            spot.agenda.pop()[1](spot.delivery)

    def _wake(self, delivery: Delivery) -> bool:
        """Say, from the room's thread, whether the waiter can use its turn at once."""
        pool = self._consumer.pool
        concurrency = pool.limit if pool.is_green else pool.num_processes
        free = len(state.reserved_requests) + len(self._woken) < concurrency
        bucket = delivery.request and delivery.bucket
        ready = free and not (bucket and bucket.expected_time(1))
        # One that is not ready still queues for the pool, and takes its chance when it gets there.
        delivery.crowded_out += not free
        self._woken.add(delivery.serial)
        self._desk.post(partial(self._attempt, delivery))
        return ready

    def _attempt(self, delivery: Delivery) -> None:
        def dispatch() -> None:
            try:
                delivery.dispatch()
            finally:
                self._woken.discard(delivery.serial)

        # A stopping worker leaves it parked, to be given back.
        if state.should_stop is not None or not self._vacate(delivery):
            self._woken.discard(delivery.serial)
        elif self._consumer.pool.is_green:  # a full green pool blocks its caller
            spawn(dispatch)
        else:
            dispatch()

    def _vacate(self, delivery: Delivery) -> bool:
        spot = self._spots.get(delivery.name)
        if spot is None or spot.delivery is not delivery:
            return False
        self._spots.pop(delivery.name, None)
        if delivery.waiter is not None:
            self._room.step_out(delivery.waiter)
        return True

    def _rotate(self, *copies: Delivery) -> None:
        """Publish the message again, once, and only then acknowledge these copies of it."""

        def retire() -> None:
            for copy in copies:
                self._desk.post(partial(self._retire, copy))

        for copy in copies:
            self.let_go(copy, ran=False)
        self._republish(copies[0], retire)

    def _orphan(self, delivery: Delivery, *, republish: bool) -> None:
        # RabbitMQ redelivers at once. Redis takes a visibility timeout, if it kept its data.
        self.let_go(delivery, ran=False)
        if republish and not delivery.broadcast:
            self._republish(delivery, lambda: None)
        delivery.forget()

    def _republish(self, delivery: Delivery, then: Callable[[], object]) -> None:
        header = delivery.header._replace(rotated=wall())
        delivery.claim_due = math.inf
        delivery.keep_claim(self._context.unique_ttl)
        self._republisher.send(delivery.message, delivery.route, header, then)

    def _retire(self, delivery: Delivery) -> None:
        self._desk.prefetch.narrow(delivery)
        if delivery.session is self._desk.session and delivery.request:
            delivery.request.acknowledge()
        delivery.forget()

    def _is_second_copy(self, delivery: Delivery) -> bool:
        """Let go of a copy of a message that waits here already."""
        spot = self._spots.get(delivery.name)
        if spot is None:
            return False
        if delivery.header.ambiguous or spot.delivery.header.ambiguous:
            delivery.name += f":{delivery.serial}"  # it may be a new message, so both stay
            return False
        self.let_go(delivery, ran=False)
        if spot.delivery.message.delivery_tag == delivery.message.delivery_tag:
            self._desk.prefetch.narrow(delivery)  # on Redis the two share one acknowledgement
            delivery.forget()
        else:
            # Neither is sure to be in the broker: on Redis, a copy with the same tag in another
            # worker may have been acknowledged. So no acknowledgement goes without a publish.
            self._rotate(spot.delivery, delivery)
        return True
