"""Telling the nodes which places have their messages in this worker."""

import math
import threading
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

from celery import signals
from celery.worker import state

from ..._base.chance import new_name
from ..._base.clock import now, wall
from ..._base.errors import RedlockError
from ..._quorum.places import Place, Sent
from .. import steps
from ..backlog.whereabouts import QUIET, SILENCE
from ..carried import Carried
from ..context import Context
from .background import Background
from .copier import Copier
from .loop import Loop, is_here, is_stopping
from .place_checker import INTERVAL, PlaceChecker
from .sight import Sight

#: By how much a worker's clock may be behind that of whoever gave a message its `eta`.
_SKEW = 60.0


def _is_requeued(task: Any) -> bool:
    """Say whether the message of a run that is killed may come again."""
    return bool(task.acks_late and not task.acks_on_timeout)


class PlaceReporter:
    """Has a thread of its own, so that looking for a message delays no hand-off."""

    def __init__(self, context: Context, loop: Loop) -> None:
        self._context, self._loop, self._consumer = context, loop, loop.consumer
        self._name, self._due, self._sight = new_name(), 0.0, Sight(context)
        #: RabbitMQ takes a worker's messages back after three heartbeats' silence at the latest.
        heartbeat = context.transport == "amqp" and self._consumer.amqheartbeat
        self._silence = min(3 * (heartbeat or SILENCE) + 2 * QUIET, SILENCE)
        # From the first report on, which comes before the connection and may be the last.
        self._queues: list[str] = list(context.app.amqp.queues.consume_from)
        self._connected_at, self._reports, self._look_due = now(), 0, 0.0
        self._reported_session: object = None
        #: It has a new name for each connection. The nodes are still to hear that these have left.
        self._departed: list[str] = []
        #: The places of the messages that it had when it was last connected.
        self._fetched: list[tuple[Place, Sent]] = []
        self._background, self._started = Background(context, "places"), threading.Lock()
        self._background.steps.append(self._step)
        self._checker = PlaceChecker(context, self._consumer, self._background, self._sight)
        self._copier = Copier(context)
        #: The requests with places, each with when it came.
        self._held: weakref.WeakKeyDictionary[Any, tuple[Carried, float]]
        self._held = weakref.WeakKeyDictionary()
        signals.task_revoked.connect(self._revoked)
        signals.task_failure.connect(self._failed)

    def start(self) -> Background:
        """Begin to report, which a worker need not while there are no places."""
        if self._started.acquire(blocking=False):
            self._background.start()
        return self._background

    def start_if_needed(self) -> float:
        """Start once the nodes have any place, as those who met it may have gone."""
        if not self._started.locked() and now() >= self._look_due:
            self._look_due = now() + self._context.locker.settings.ttl / 3
            with suppress(RedlockError):
                if self._context.places.exist():
                    self.start()
        return math.inf

    def leave(self) -> None:
        """Say that nobody need wait for this worker's reports."""
        if self._started.locked():
            self._due = math.inf
            with suppress(RedlockError):
                for name in (*self._departed, self._name):
                    self._context.places.report(name, 0, 0, self._queues)

    def received(self, request: Any) -> None:
        """Hear of any task's message."""
        if carried := Carried.read(request.message.headers, request.id):
            self._held[request] = carried, now()
            self._sight.received(carried.sent)
            self.start()

    def _revoked(self, request: Any, **_: Any) -> None:
        if carried := steps.carried_by(request):
            self.start().submit(partial(steps.end, self._context, carried))

    def _failed(self, task_id: str, **_: Any) -> None:
        """End the places of a task whose process has died. Any other ends its own."""
        for request, carried, _came in self._requests() if steps.current.get() is None else ():
            if request.id == task_id and request.time_start and not _is_requeued(request.task):
                self.start().submit(partial(steps.end, self._context, carried))

    def _requests(self) -> list[tuple[Any, Carried, float]]:
        requests = [reference() for reference in self._held.keyrefs()]
        return [(each, *self._held[each]) for each in requests if each is not None]

    def _step(self) -> float:
        if now() >= self._due:
            self._due = now() + INTERVAL
            self._copier.add(keys := self._report())
            self._checker.check(keys)
        return self._due - now()

    def _report(self) -> list[str]:
        behind, held, delays, fetched = self._loop.unread.seconds, [], [], []
        if self._held:
            self._loop.post(self._end_revoked)
        self._reports += 1
        for request, carried, came in self._requests():
            if is_here(request):
                fetched += carried.pairs
                # One that is not due needs a report only on a node that has forgotten it.
                delay = request.eta.timestamp() - wall() if request.eta else 0.0
                if (delay < _SKEW or self._reports % 2) and now() - came > INTERVAL / 4:
                    held += carried.pairs
                    delays += [delay] * len(carried.places)
        if (session := self._loop.session) is not None:
            self._fetched = fetched
        elif is_stopping():
            held += self._fetched
        self._context.places.note("held", held, delays)
        # Through a warm shutdown Celery forgets what it has fetched, and RabbitMQ does not.
        if consumer := session and self._consumer.task_consumer:
            self._queues, self._connected_at = [queue.name for queue in consumer.queues], now()
        behind = max(behind, now() - self._connected_at)
        if session is not None and session is not self._reported_session:
            if self._reported_session is not None:  # the last connection's messages have gone back
                self._departed.append(self._name)
                self._name = new_name()
            self._reported_session = session
        places = self._context.places
        keys = places.report(
            self._name, self._silence, behind, [*self._queues, self._sight.broker_tag]
        )
        while self._departed:
            places.report(self._departed[-1], 0, 0, self._queues)
            self._departed.pop()
        return keys

    def _end_revoked(self) -> None:
        """Celery looks at a revoke or an expiry only when the countdown is over."""
        for request, *_ in self._requests():
            if request in state.scheduled_requests and request.eta.timestamp() > wall() + INTERVAL:
                request.revoked()
