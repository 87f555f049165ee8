"""Reporting the places whose messages are here, and giving up those whose messages are gone."""

import math
import threading
import weakref
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from functools import partial
from typing import Any

from celery import signals
from celery.worker import state
from kombu.utils.functional import LRUCache

from ..._base.chance import dice, new_name
from ..._base.clock import now, wall
from ..._base.errors import RedlockError
from ..._base.threads import log
from ..._quorum.places import Place, Sent, Sighting, Workflow
from ..._quorum.rules import name_of
from .. import events, steps
from ..backlog import deadlocks, stores
from ..backlog.entry import Entry
from ..backlog.whereabouts import QUIET, SILENCE, Whereabouts, locate, locate_closely, queues_of
from ..calls.options import is_locked
from ..carried import Carried
from ..context import Context
from ..run import workflow_keys
from .background import Background
from .loop import Loop, is_here, is_stopping
from .sight import Sight

_INTERVAL, _LONGEST_INTERVAL, _UNSEEN_FOR = 1.0, 10.0, 60.0
_AT_ONCE, _MOST_UNSEEN = 500, 10_000
#: By how much a worker's clock may be behind that of whoever gave a message its `eta`.
_SKEW = 60.0


def _is_requeued(task: Any) -> bool:
    """Say whether the message of a run that is killed may come again."""
    return bool(task.acks_late and not task.acks_on_timeout)


def _for_some(keys: list[str], action: Callable[[str], None]) -> None:
    """Go through as many as leave time for the next report."""
    until = now() + _INTERVAL / 2
    for key in keys:
        action(key)
        if now() > until:
            break


class PlaceChecker:
    """Has a thread of its own, so that looking for a message delays no hand-off."""

    def __init__(self, context: Context, loop: Loop) -> None:
        self._context, self._loop, self._consumer = context, loop, loop.consumer
        self._name, self._due, self._sight = new_name(), 0.0, Sight(context)
        #: RabbitMQ takes a worker's messages back after three heartbeats' silence at the latest.
        heartbeat = context.transport == "amqp" and self._consumer.amqheartbeat
        self._silence = min(3 * (heartbeat or SILENCE) + 2 * QUIET, SILENCE)
        # From the first report on, which comes before the connection and may be the last.
        self._queues: list[str] = list(context.app.amqp.queues.consume_from)
        #: By nonce, when each first place's message was first found out of its queue.
        self._found_fetched: dict[str, float] = {}
        #: Until when each sequence goes last, as this worker could not look for its first message.
        self._unseen: MutableMapping[str, float] = LRUCache(_MOST_UNSEEN)
        self._connected_at, self._reports, self._look_due = now(), 0, 0.0
        self._reported_session: object = None
        #: The places of the messages that it had when it was last connected.
        self._fetched: list[tuple[Place, Sent]] = []
        self._background, self._started = Background(context, "places"), threading.Lock()
        self._background.steps.append(self._step)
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
                self._context.places.report(self._name, 0, 0, [], returned=True)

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
            self._due = now() + _INTERVAL
            dice.shuffle(keys := self._report())  # so that none is left out every time
            if self._context.locker.quorum.size > 1:  # first, as it needs no broker
                workflows = [key for key in keys if key.startswith("workflow:")]
                _for_some(workflows, partial(workflow_keys.copy, self._context))
            keys.sort(key=lambda key: self._unseen.get(key, 0.0) > now())
            _for_some(keys, self._check)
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
                if (delay < _SKEW or self._reports % 2) and now() - came > _INTERVAL / 4:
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
        read = [*self._queues, self._sight.broker_tag]
        returned = session is not None and self._reported_session not in (None, session)
        keys = self._context.places.report(
            self._name, self._silence, behind, read, returned=returned
        )
        self._reported_session = session or self._reported_session
        return keys

    def _end_revoked(self) -> None:
        """Celery looks at a revoke or an expiry only when the countdown is over."""
        for request, *_ in self._requests():
            if request in state.scheduled_requests and request.eta.timestamp() > wall() + _INTERVAL:
                request.revoked()

    def _check(self, key: str) -> None:
        context, places = self._context, self._context.places
        look = places.look(key, 2)
        own, messages = look.own, look.messages[:1]
        if own and not messages:  # its last step was given up, or died before it could release
            self._release(key, own)
        store = self._background.store if stores.has_store(self._consumer.conninfo) else None
        if store:
            self._sight.learn(store, look)
        if not messages:
            return
        if not self._sight.covers(messages[0], look):
            self._unseen[key] = now() + _UNSEEN_FOR
            return
        names = tuple(rule[2] for rule in own.fields[2]) if own else (name_of(key) or "",)
        found = [locate(context, store, look, messages[0])]
        if own and store and (step := found[0].entry):
            if deadlocks.Search(context, store, key).must_yield(step.key, step.limit, own.ticket):
                self._break_deadlock(key, own, step)
                for queue in queues_of(context, messages[0].sent.address, look):
                    store.backlog(queue).hasten([step.task_id])
                return
        again_in = min(max(messages[0].due_for / 10, _INTERVAL), _LONGEST_INTERVAL)
        if own:  # the nodes' copies are compared as often
            again_in = min(again_in, context.locker.settings.ttl / 3)
        stranded = self._is_stranded(messages[0], found[0])
        if found[0].missing is not None or stranded:  # the same may have hit many
            look, again_in = places.look(key, _AT_ONCE), _INTERVAL
            messages = [each for each in look.messages if self._sight.covers(each, look)]
            found = locate_closely(context, store, look, messages, names)
        pairs = list(zip(messages, found, strict=False))
        for place, where in reversed(pairs) if stranded else ():  # each goes to its queue's front
            # Only a locked task is safe from running twice, should that worker be merely paused.
            if store and where.stranded and is_locked(context.app.tasks.get(place.sent.task)):
                store.restore(where.stranded)
        gone = places.judge(key, self._verdicts(key, pairs), again_in)
        for sent in (place.sent for place in messages if place.nonce in gone):
            events.vanished(context.app.tasks.get(sent.task), sent.task, sent.task_id, names)

    def _break_deadlock(self, key: str, own: Sighting, step: Entry) -> None:
        """Take the workflow's lock from it. Its step then fails, and finds the reason in a mark."""
        context, reason = self._context, deadlocks.reason(step.task, step.task_id, step.key)
        log.warning("A workflow loses its lock: %s", reason)
        context.marks.write(context.key("deadlock", key), reason, context.unique_ttl, wait=True)
        self._release(key, own)

    def _is_stranded(self, place: Sighting, where: Whereabouts) -> bool:
        """Say whether a message's worker has died. A live one reports it soon after the fetch."""
        since = self._found_fetched
        while since and next(iter(since.values())) < now() - SILENCE:
            del since[next(iter(since))]
        if not where.fetched:
            since.pop(place.nonce, None)
            return False
        return since.setdefault(place.nonce, now()) < now() - QUIET and bool(where.stranded)

    def _verdicts(
        self, key: str, pairs: list[tuple[Sighting, Whereabouts]]
    ) -> dict[str, float | str]:
        verdicts = {place.nonce: where.verdict for place, where in pairs}
        doubted = {place.nonce for place, where in pairs if where.missing}
        if doubted and key.startswith("order:"):
            # A restarted node may bring back a call that has ended. What a majority lacks keeps no
            # order, but such places on different nodes stop the key. So they wait for no worker.
            # Each node's first places are enough: any of the first of all is among them.
            agreed = self._context.places.look(key, _AT_ONCE, agreed=True).places
            known = {place.nonce for place, _ in pairs[:_AT_ONCE]}
            verdicts |= dict.fromkeys(doubted & known - {place.nonce for place in agreed}, 0.0)
        return verdicts

    def _release(self, key: str, own: Sighting) -> None:
        self._context.places.release(key, own.ticket, Workflow(*own.fields[:3]))
