"""Where a message goes when it must wait.

It rests in its queue's backlog. Failing that it is published again with a delay, and failing that
it stays in the worker. The original is acknowledged only once the message is somewhere else.
"""

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from ..._base.chance import dice
from ..._base.clock import now, wall
from ..._base.errors import RedlockError
from ..._base.threads import log
from ..._lease.waiters import PASSED_OVER
from ..._quorum.rules import HOLD
from .. import order
from ..backlog import stores
from ..backlog.base import Taken
from ..backlog.entry import Entry
from ..calls.scope import Route
from ..carried import Carried
from ..context import Context
from ..header import Header
from ..run.outcomes import Wait
from .background import Background
from .held import Held
from .in_memory import InMemory, acknowledged
from .loop import Loop
from .taking import Taking, keep_claim

_MOST_IN_MEMORY, _MOST_COUNTED = 100, 10_000
_RETRY = 1.0
#: For how long after a put the key is taken to have a backlog still.
_BACKED_UP = 0.25
#: Without the lock nodes, RabbitMQ's backlog has no timers. A nearer deadline is kept here.
_NEAR = 10.0
_SHORTEST_DELAY, _LONGEST_DELAY = 0.1, 300.0


@dataclass
class Waiter:
    """A message that must wait."""

    #: With the header that it waits with.
    held: Held
    header: Header
    entry: Entry
    wait: Wait
    broadcast: bool


class Waiting:
    """Runs in the background thread, but for `has_backlog`."""

    def __init__(
        self, context: Context, loop: Loop, background: Background, taking: Taking
    ) -> None:
        self._context, self._background, self._taking = context, background, taking
        self._transport = loop.consumer.conninfo.transport.driver_type
        self._has_store = stores.has_store(loop.consumer.conninfo)
        self.in_memory = InMemory(context, loop, background)
        self._unstored: defaultdict[str, list[Waiter]] = defaultdict(list)
        self._unplaced: deque[Waiter] = deque()
        #: By entry, how often its turn for one key was of no use for lack of another.
        self._moves: Counter[str] = Counter()
        #: Until then the broker is taken to hold back all publishes, as RabbitMQ does in an alarm.
        self._blocked_until = 0.0
        self._backed_up: dict[tuple[str, str], float] = {}
        self._producer: Any = None
        self._quiet_until = 0.0

    def has_backlog(self, queue: str, key: str | None = None) -> bool:
        """Say whether this key, or any, has had a backlog just now."""
        return (
            bool(self._backed_up) if key is None else now() < self._backed_up.get((queue, key), 0)
        )

    def add(self, waiter: Waiter) -> None:
        """Find the message a place."""
        held, entry, wait = waiter.held, waiter.entry, waiter.wait
        keep_claim(self._context, entry)
        if wait.outage:
            self._context.locker.report(wait.outage, wait.guarded_for)
            self._taking.pause(min(wait.guarded_for or math.inf, _RETRY / 2))
        roomy = len(self.in_memory) < _MOST_IN_MEMORY
        timed = self._transport == "amqp" and wait.outage and 0 < entry.due < wall() + _NEAR
        if waiter.broadcast:  # published again, it would reach every worker again
            held.settle("acknowledge")
            self.in_memory.add(replace(held, settle=acknowledged), entry, wait)
        elif wait.lacking:
            self._unplaced.append(waiter)
        elif timed and roomy:
            self._keep(waiter)
        elif held.taken is None:
            self._unstored[held.queue].append(waiter)
        else:
            self._add_again(waiter, held.taken, roomy=roomy)

    def _add_again(self, waiter: Waiter, taken: Taken, *, roomy: bool) -> None:
        """Deal with a message that has come from the backlog, and was refused all the same."""
        held, entry, wait = waiter.held, waiter.entry, waiter.wait
        if entry.group != taken.entry.group:  # it has turned out to need other keys
            self._unstored[held.queue].append(waiter)
            return
        if len(self._moves) > _MOST_COUNTED:
            self._moves.clear()
        refused = not (wait.outage or wait.for_token)
        moved = refused and (entry.key != taken.key or held.leave_line is not None)
        self._moves[taken.id] += moved
        # Two busy keys could pass it to and fro for ever, so it keeps their turns from here.
        starving = moved and self._moves[taken.id] > PASSED_OVER
        if starving and roomy and wait.target.rules[wait.key_index].kind == HOLD:
            self._keep(waiter)
        else:
            key, limit = (taken.entry if wait.outage else entry)[:2]
            taken.entry = taken.entry._replace(key=key, limit=limit, due=entry.due)
            self._taking.settle(taken, "requeue")

    def _place(self, waiter: Waiter) -> None:
        """Give a call its places in the order, and then let it wait for them."""
        held, entry, wait, route = waiter.held, waiter.entry, waiter.wait, waiter.header.route
        had = Carried.read(held.stored.headers, entry.task_id)
        has = had.places if had else []

        def store(carried: Carried) -> None:
            headers = carried._replace(places=has + carried.places).added_to(held.stored.headers)
            held.stored = held.stored._replace(headers=headers)
            nonces = [place.nonce for place in has + carried.places]
            waiter.entry = entry._replace(since=carried.places[0].ticket / 1e6, places=nonces)
            self._unstored[held.queue].append(waiter)

        assert route  # noqa: S101
        sent_by = Route((route[0], route[1]), held.stored.properties.get("priority") or 0)
        task = self._context.app.tasks[entry.task]
        order.take(task, entry.task_id, sent_by, wait.lacking or [], has, store, queued=False)

    def step(self) -> float:
        """Store what has been added, and say in how many seconds there is more to do."""
        try:
            while self._unplaced:
                self._place(self._unplaced[0])
                self._unplaced.popleft()
        except RedlockError as error:  # they stay here, in their order, until the nodes are back
            self._context.locker.report(str(error), 0.0)
        while self._unstored:
            self._store(*self._unstored.popitem())
        moment = now()
        self._backed_up = {turn: end for turn, end in self._backed_up.items() if end > moment}
        return self.in_memory.step()

    def _store(self, queue: str, waiters: list[Waiter]) -> None:
        if not self._has_store:
            return self._postpone(waiters)
        if (began := now()) < self._blocked_until:
            for waiter in waiters:
                self._keep_for_now(waiter)
            return None
        try:
            backlog = self._background.backlog(queue)
            backlog.put(
                [
                    (each.entry._replace(rank=backlog.rank(each.entry.rank)), each.held.stored)
                    for each in waiters
                ]
            )
        except Exception as error:  # noqa: BLE001  # each transport has errors of its own
            self._background.fail(error)
            if now() - began > stores.TIMEOUT / 2:  # each further try would hold up all hand-offs
                self._blocked_until = now() + self._context.locker.settings.ttl
                return self._store(queue, waiters)
            if len(waiters) == 1:
                return self._postpone(waiters)
            for waiter in waiters:  # one that cannot be stored must hold up no other
                self._store(queue, [waiter])
            return None
        for waiter in waiters:
            waiter.held.settle("acknowledge")
            in_burst = waiter.wait.foreseen and self.has_backlog(queue, waiter.entry.key)
            self._taking.stored(queue, waiter.entry, in_burst=in_burst)
            if not (waiter.wait.outage or waiter.wait.foreseen):
                self._backed_up[queue, waiter.entry.key] = now() + _BACKED_UP
        return None

    def _postpone(self, waiters: list[Waiter]) -> None:
        for waiter in waiters:
            try:
                self._publish(waiter)
            except Exception as error:  # noqa: BLE001
                producer, self._producer = self._producer, None
                if producer is not None:
                    stores.disconnect(producer.connection)
                if now() > self._quiet_until:
                    self._quiet_until = now() + self._context.locker.settings.ttl
                    log.warning(
                        "A waiting task cannot be published again, and stays here: %r", error
                    )
                self._keep_for_now(waiter)
            else:
                waiter.held.settle("acknowledge")

    def _publish(self, waiter: Waiter) -> None:
        entry, queue, stored = waiter.entry, waiter.held.queue, waiter.held.stored
        longest = min(_LONGEST_DELAY, self._context.visibility_timeout / 2)
        delay = min(max(wall() - waiter.header.since, _SHORTEST_DELAY), longest) * dice.uniform(
            0.75, 1.25
        )
        delay = max(min(delay, (entry.due or math.inf) - wall()), 0)
        if self._producer is None:
            app = self._context.app
            options = {**stores.options(app), "confirm_publish": True}
            connection = app.connection_for_write(heartbeat=0, transport_options=options)
            self._producer = connection.Producer(auto_declare=False)
            connection.connect()
        if self._transport == "sqs" and not queue.endswith(".fifo"):
            stored.publish(self._producer, queue, DelaySeconds=math.ceil(delay))
        else:
            eta = datetime.fromtimestamp(wall() + delay, UTC).isoformat()
            stored.publish(self._producer, queue, headers={**stored.headers, "eta": eta})

    def _keep_for_now(self, waiter: Waiter) -> None:
        """Keep it until its next try. It takes up a prefetch that an earlier call may need."""
        again = wall() + self._context.locker.settings.ttl / 3
        waiter.entry = waiter.entry._replace(due=min(waiter.entry.due or again, again))
        self._keep(waiter)

    def _keep(self, waiter: Waiter) -> None:
        self.in_memory.add(waiter.held, waiter.entry, waiter.wait)
        waiter.held.settle("keep")
