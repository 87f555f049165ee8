"""The lifecycle of one delivery of a locked task's message, in the worker's main process.

    received ──▶ running ──▶ ended
        ├──────────────────▶ ended     dropped, revoked, or a copy of one that has run
        └──────▶ waiting               it comes again as a new delivery

Only this module acknowledges a message. It also ends the claim and leaves the mark of one whose own
process does not get to do so.
"""

import enum
import itertools
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from celery import signals
from celery.worker import state

from ..._base.clock import now, wall
from ..._base.errors import RedlockError
from ..._base.threads import outlive
from ..._quorum.locking import drift
from ..._quorum.owner import Holder
from .. import exposure, internals, results
from ..backlog.stored import Stored
from ..carried import Carried
from ..context import Context
from ..header import MOMENT, Header, MessageName
from ..message import Message
from ..run.outcomes import Wait
from . import copies
from .background import Background
from .entries import claim_terms, entry_of
from .held import Held, Settlement
from .loop import Loop, is_stopping
from .place_reporter import PlaceReporter
from .rate_limited import is_limited
from .replacements import Replacements
from .taking import Taking, is_transient
from .waiting import Waiter, Waiting

#: A connection may break this long before Celery notices, and swallow acknowledgements.
_DOUBT = 30.0
_serials = itertools.count(1)


class State(enum.Enum):
    """Where a delivery is."""

    RECEIVED = enum.auto()
    WAITING = enum.auto()
    RUNNING = enum.auto()
    ENDED = enum.auto()


class Deliveries:
    """What the deliveries of one consumer share. It outlives the consumer's broker connections."""

    def __init__(self, consumer: Any) -> None:
        self.consumer, self.context = consumer, Context.of(consumer.app)
        self.transport: str = consumer.conninfo.transport.driver_type
        self.loop = Loop(consumer, self.hear)
        self.background = Background(self.context)
        self.taking = Taking(self.context, self.loop, self.background)
        self.waiting = Waiting(self.context, self.loop, self.background, self.taking)
        self.places = PlaceReporter(self.context, self.loop)
        self.replacements = Replacements(self.context, self.background)
        signals.task_received.connect(self._on_any_message, sender=consumer)
        #: The requests that are only received, by serial. Celery may discard them.
        self.received: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        #: When each of the latest messages that will leave no mark was acknowledged.
        self.unmarked: deque[tuple[float, MessageName]] = deque(maxlen=256)
        self._claims_due = 0.0

    def hear(self, serial: int) -> None:
        """Stand for `outcomes.announce`."""
        if request := self.received.get(abs(serial)):
            request.delivery.start() if serial > 0 else request.delivery.granted()

    def keep_claims(self) -> float:
        """Prolong claims briefly and often, so that those of messages held here end with us."""
        if now() >= self._claims_due:
            self._claims_due = now() + 0.2 + len(self.received) * 5e-5
            for delivery in self._unstarted():
                delivery.keep_claim()
        return math.inf

    def connection_ends(self) -> None:
        """Prepare for the copies that the broker will now hand out."""
        # First: a run whose start we do not hear of now will then leave a mark itself.
        exposure.expose_up_to(next(_serials))
        self.loop.hear()
        self.loop.close()
        while self.unmarked:
            moment, name = self.unmarked.pop()
            if now() - moment < (1.0 if is_stopping() else _DOUBT):
                self.context.mark_done(name)

    def _on_any_message(self, request: Any, **_: Any) -> None:
        self.places.received(request)
        self.replacements.received(request)

    def _unstarted(self) -> list[Delivery]:
        requests = (reference() for reference in self.received.valuerefs())
        return [request.delivery for request in requests if request]


class Delivery:
    """Follows one request. A step that does not apply in its state does nothing."""

    def __init__(self, shared: Deliveries, request: Any) -> None:
        self._shared, self._context, self._session = shared, shared.context, shared.loop.session
        self._reference = weakref.ref(request)  # a cycle would keep the message in memory
        self.state, self._arrival = State.RECEIVED, wall()
        raw = request.message
        self._held = raw.channel if isinstance(raw.channel, Held) else None
        self.queue = (
            self._held.queue
            if self._held
            else internals.queue_of(shared.consumer, raw.delivery_info)
        )
        declared = shared.consumer.app.amqp.queues.get(self.queue)
        self._broadcast = bool(declared and is_transient(declared, shared.transport))

        carried = Carried.read(raw.headers, request.id)
        self.places = carried.places if carried else []
        unread = shared.loop.unread.seconds
        header = Header.read(raw.headers, request.id) or copies.missing_header(
            request, shared.transport, self.queue, unread, broadcast=self._broadcast
        )
        if request.delivery_info["redelivered"]:
            header = header._replace(redelivered=True)
        if header.route:
            request.delivery_info["exchange"], request.delivery_info["routing_key"] = header.route
        place = self._held.place if self._held else shared.taking.place(self.queue)
        hard, soft = request.time_limits
        task, worker = request.task, shared.consumer.controller
        hard = _seconds(hard or task.time_limit or worker.time_limit)
        soft = _seconds(soft or task.soft_time_limit or worker.soft_time_limit)
        name = copies.name_of(request, header, self.queue, broadcast=self._broadcast)
        exposed_at = copies.exposed_at(
            request,
            header,
            shared.transport,
            shared.context.visibility_timeout,
            unread,
            placed=bool(self.places),
        )
        # One that has come for a deadline would hold up other waiters if it waited for a token.
        spared = bool(self._held and self._held.is_due) and is_limited(
            shared.consumer, request.type
        )
        self.message = Message(next(_serials), name, header, exposed_at, place, hard, soft, spared)
        fields = request.request_dict
        fields["properties"] = self.message.added_to(fields["properties"])
        # A producer's own confirmation of the claim may come just after ours.
        self._claim_due = math.inf if self._held else 0.0
        self.keep_claim(again_in=0.5)

    def granted(self) -> None:
        """Let the key's next waiter be taken, while this one's hooks run."""
        if self._held and self._held.taken:
            self._held.settle("keep")

    def start(self) -> None:
        """Do what Celery does when a task starts."""
        if not self._leave(State.RUNNING):
            return
        request = self._request
        if not request.task.acks_late:
            # After a reconnect it may raise, and must not fail the task.
            outlive(request.acknowledge)
            if now() < self.message.exposed_at:
                # The run will leave no mark. If its acknowledgement is in doubt, we leave one.
                if self._session is self._shared.loop.session:
                    self._shared.unmarked.append((now(), self.message.name))
                else:
                    self._context.mark_done(self.message.name)
        elif self._held:
            self._held.settle("keep")
        request.send_event("task-started")

    def wait(self, wait: Wait) -> None:
        """Hand the message to the background thread, which acknowledges it once it is stored."""
        request, shared = self._request, self._shared
        if not self._leave(State.WAITING):
            return
        if not self.message.spared:
            internals.refund(shared.consumer, request.type)
        if (
            shared.transport == "amqp"
            and not self._held
            and self._session is not shared.loop.session
        ):
            return  # RabbitMQ has taken it back
        header, info = self.message.header, request.delivery_info
        header = header._replace(
            # By arrival, since attempts end in any order and some messages make none.
            since=header.since or (wall() if request.eta else self._arrival),
            route=[info["exchange"] or "", info["routing_key"] or ""],
            also=wait.also or header.also,
            rejected=False,
        )
        stored = Stored.of(request.message, header)
        held = (
            replace(self._held, stored=stored)
            if self._held
            else Held(self.queue, stored, partial(self._settle_original, request))
        )
        entry = entry_of(request, header, wait, self.places)
        waiter = Waiter(held, header, entry, wait, self._broadcast)
        if request.stamps:
            shared.background.submit(partial(shared.replacements.rests, request))
        shared.background.submit(partial(shared.waiting.add, waiter))

    def end(self, *, ran: bool = False, final: bool = False) -> None:
        """End it for a process that will not. Celery may then store a result.

        Args:
            ran: Whether a child may hold its lock, which must stop counting as a running holder.
            final: Whether no copy of the message may run either.
        """
        if ran and (self._request.task._options.rivalled or self.message.header.call):
            locker = self._context.locker
            for attempt in locker.leases().attempts_of(self._request.worker_pid or 0):
                if Holder.of(attempt.owner).task_id == self._request.id:
                    locker.quorum.transport().wait(locker.locking.finish(attempt))
        with suppress(RedlockError):
            self.message.end_claim(self._context, wait=True)
        if final and self.message.exposed:
            self._context.mark_done(self.message.name)

    def fail(self, store: Callable[[], object]) -> None:
        """Have the failure of a killed run stored, but not while a call could be dropped for it.

        Other workers look for that result before they drop a call. On `rpc://` they cannot. So if
        the nodes are out of reach from here, the result waits until the lease has run out there.
        """
        task, quorum = self._request.task, self._context.locker.quorum
        if task._options.rivalled and results.are_private(task) and not quorum.is_reachable():
            ttl = quorum.settings.ttl
            threading.Timer(ttl + drift(ttl), outlive, [store]).start()
        else:
            store()

    def discard(self) -> None:
        """Note that it ends without starting, and leave its acknowledgement to Celery."""
        self._leave(State.ENDED)

    def give_back(self) -> None:
        """Return a cancelled task's message, where no broken connection will do that."""
        if self._held:
            self._held.settle("requeue")

    def acknowledge(self, through_celery: Any) -> None:
        """Acknowledge a message that is not waiting."""
        if self.state is State.WAITING:
            return
        if self._held is None:
            through_celery()
        elif not self._request.acknowledged:  # at once: the loop stops before a warm shutdown ends
            self._request.acknowledged = True
            self._held.settle("acknowledge")

    def has_run_elsewhere(self) -> bool:
        """Say whether a copy of the message has run, or is running."""
        with suppress(RedlockError):
            if self.message.exposed and not self.message.header.ambiguous:
                # No longer, even for a redelivery: this holds up the worker's loop.
                return bool(self._context.progress(self.message.name, MOMENT))
        return False

    @property
    def is_connected(self) -> bool:
        """Whether the connection that it came by is still there."""
        return self._session is self._shared.loop.session

    def keep_claim(self, again_in: float | None = None) -> None:
        """Prolong its claim for one TTL, if that is due."""
        if self.message.header.call and now() >= self._claim_due and self.state is State.RECEIVED:
            ttl, (kind, ends) = self._context.locker.settings.ttl, claim_terms(self._request)
            self._claim_due = now() + (again_in or ttl / 3)
            self._context.claims.keep(self.message.header.claim, min(ttl, ends - wall()), kind)

    @property
    def _request(self) -> Any:
        return self._reference()

    def _leave(self, new: State) -> bool:
        """Go from `RECEIVED` to a new state. Of two threads that try, one wins."""
        if self._shared.received.pop(self.message.serial, None) is None:
            return False
        self.state = new
        if self._held and self._held.leave_line:
            self._held.leave_line()
        return True

    def _settle_original(self, request: Any, how: Settlement) -> None:
        def settle() -> None:
            if self.is_connected:
                self.state = State.ENDED
                request.acknowledge() if how == "acknowledge" else request.reject(how == "requeue")

        if how != "keep":
            self._shared.loop.post(settle)


def _seconds(limit: object) -> float:
    """Read a time limit. Celery passes on whatever the sender wrote."""
    return limit if isinstance(limit, int | float) and limit > 0 else math.inf


def withdraw(request: Any) -> None:
    """Take an attempt that ran nothing off the worker's books."""
    state.task_ready(request)
    for other in tuple(state.active_requests):
        if other.id == request.id:  # the original of this copy: `terminate` must still find it
            state.requests[other.id] = other
