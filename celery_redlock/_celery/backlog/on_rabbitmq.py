"""Backlogs in RabbitMQ: messages lie in side queues, and a lock node has the index.

Side queues are lent to keys. Each message carries its entry, so the index can be rebuilt from them.
An entry is added before its message and removed after it: a side queue with more messages than
entries has lost some.
"""

import dataclasses
import functools
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import Any

from kombu.messaging import Producer

from ..._base.chance import new_name
from ..._base.clock import now, wall
from ..._base.errors import LockUnavailable
from ..._node.request import Request
from ..._node.script import Argument, Script, pack
from ..._node.settings import Settings
from ..._quorum.votes import Quorum, ask_each, votes
from ..context import Context
from ..header import Header
from .base import Backlog, Busy, Store, Taken
from .entry import RUN, Entry, Line
from .side_queues import SIDES, SideQueues
from .stored import Stored

_SEARCH = Script(__package__, "index", "search")
_HEADER = "redlock_entry"
#: Workers append in nearly the order of the index. A message is mostly as near its place as the
#: first, and rarely as far from it as the second.
_NEAR, _DISORDER = 32, 200
#: Another worker's search, or a requeue that is under way, hides a message for a moment.
_PAUSES = (0.0, 0.01, 0.05, 0.25)
#: How long a search keeps others out if its worker dies.
_SEARCHING = 2.0
#: A side queue is in use for this many times as long as its repair took, before the next.
_REST = 4
_BATCH = 200
_PATIENCE = 0.25


class RabbitStore(Store):
    """Keeps the index on the first lock node that answers."""

    def __init__(self, context: Context, connection: Any) -> None:
        super().__init__(context, connection)
        self.channel = connection.default_channel
        cluster = connection.connection.server_properties.get("cluster_name")
        self.identity = sha256(f"{cluster} {connection.virtual_host}".encode()).hexdigest()[:16]
        self.stem = context.key("backlog", f"{self.identity}:")
        self._nodes = _each_node(context.locker.settings)
        self._keeper = 0

    @functools.cached_property
    def producer(self) -> Any:
        """Publishes in a transaction, so that one commit confirms many messages."""
        channel = self.connection.channel()
        channel.tx_select()
        return Producer(channel, auto_declare=False)

    def backlog(self, queue: str) -> Backlog:
        """Return a queue's backlog."""
        return _RabbitBacklog(self, queue)

    def check_intake(self) -> None:
        """Raise under a memory or disk alarm, by publishing a message that goes to no queue."""
        self.producer.publish(b"", exchange="", routing_key="", content_type="text/plain")
        self.producer.channel.tx_commit()

    def heartbeat(self) -> None:
        """Show the broker that the process lives. Without that it takes back what we have taken."""
        self.connection.connection.send_heartbeat()

    def run(
        self, script: Script, keys: Sequence[bytes], calls: Sequence[Sequence[Argument]]
    ) -> list[Any]:
        """Run a script on the index."""
        return self._ask([script(keys, *args) for args in calls])

    def command(self, *words: Argument) -> Any:
        """Send a command to the index."""
        return self._ask([pack(words)])[0]

    def tell_stand_ins(self, *words: Argument) -> None:
        """Send a command to the nodes after the one that last had the index, and do not wait."""
        for node in self._nodes[self._keeper + 1 :]:
            node.transport().post(Request(pack(words), awaited=False))

    def ask_stand_ins(self, *words: Argument) -> list[Any]:
        """Return the answers of those of them that give one soon."""
        asked = ((node, pack(words)) for node in self._nodes[self._keeper + 1 :])
        return votes(ask_each(asked, _PATIENCE))

    def _ask(self, commands: Sequence[bytes]) -> list[Any]:
        for number, node in enumerate(self._nodes):
            replies = [each[0] for each in node.ask_all(commands)]
            if not (errors := [each for each in replies if isinstance(each, Exception)]):
                self._keeper = number
                return replies
        raise LockUnavailable(f"No lock node can keep the backlog's index: {errors[0]}")


@functools.cache
def _each_node(settings: Settings) -> list[Quorum]:
    return [Quorum(dataclasses.replace(settings, nodes=(node,))) for node in settings.nodes]


class _RabbitBacklog(Backlog):
    def __init__(self, store: RabbitStore, queue: str) -> None:
        super().__init__(store, queue)
        self._rabbit = store
        own = store.context.app.amqp.queues.get(queue)
        quorum = bool(own and (own.queue_arguments or {}).get("x-queue-type") == "quorum")
        self._sides = SideQueues(store.connection, queue, quorum=quorum)
        self._hasty_until = 0.0
        self._missed: deque[str] = deque(maxlen=1000)
        #: Whether the first side queue has messages of ours that the index lacks.
        self._unindexed = False
        self._taken_before: set[bytes] = set()

    def put(self, waiters: Sequence[tuple[Entry, Stored]]) -> None:
        try:
            ids = self._add(((entry, "", b"") for entry, _ in waiters), sides=SIDES, taken=True)
        except LockUnavailable:  # `repair` will find them
            ids, self._unindexed = [entry.id() + "000" for entry, _ in waiters], True
        taken = [Taken(id_, *waiter) for id_, waiter in zip(ids, waiters, strict=True)]
        try:
            self._sides.declare(max(int(id_[-3:]) for id_ in ids))
            for each in taken:
                headers = {**each.stored.headers, _HEADER: f"{each.id} {each.entry.dumps()}"}
                side = self._sides.name(int(each.id[-3:]))
                each.stored.publish(self._rabbit.producer, side, headers=headers, mandatory=True)
            self._rabbit.producer.channel.tx_commit()
        except Exception:
            with suppress(LockUnavailable):
                self._settle_all((each.id, self._gone(each.entry)) for each in taken)
            raise
        with suppress(LockUnavailable):  # else they lapse, and so come to rest
            self._settle_all((each.id, self._back(each.entry)) for each in taken)

    def rank(self, priority: int) -> int:
        return 255 - priority

    def give_back(self, taken: Taken) -> Line | None:
        if self._has(taken):
            taken.delivery.requeue()
        return super().give_back(taken)

    def remove(self, taken: Taken) -> Line | None:
        if not self._has(taken):  # it will come again, and its mark will end it
            taken.entry = taken.entry._replace(due=wall())
            return self.give_back(taken)
        taken.delivery.ack()
        return super().remove(taken)

    def reject(self, taken: Taken) -> Line | None:
        """Have a worker reject it from its own queue, which alone knows where dead letters go."""
        if self._has(taken) and (header := Header.read(taken.stored.headers, taken.entry.task_id)):
            headers = header._replace(rejected=True).added_to(taken.stored.headers)
            taken.stored.publish(self._rabbit.producer, self.queue, headers=headers)
            self._rabbit.producer.channel.tx_commit()
        return self.remove(taken)

    def repair(self) -> bool:
        before, ready = self._indexed(), self._sides.lengths()
        searched = any(map(bytes.isdigit, self._store.command("HKEYS", self._stem + b"searches")))
        after = self._indexed()
        # An index that has been stood in for has stale entries, so its counts prove nothing.
        elsewhere = self._indexed_by_stand_ins()
        # A message that has been taken since the last repair is not ready, and would hide another.
        taken = set(self._store.command("ZRANGE", self._stem + b"taken", 0, -1))
        running = Counter(int(id_[-3:]) for id_ in taken & self._taken_before)
        self._taken_before, whole = taken, not searched
        for side, length in enumerate(ready):
            resting = max(before[side], after[side]) - running[side]
            if length > (0 if elsewhere else resting) or (self._unindexed and not side):
                try:
                    self._index(side)
                except Busy:
                    whole = False
        if whole and elsewhere and (whole := elsewhere == self._indexed_by_stand_ins()):
            *parts, queues = self._keys
            self._rabbit.tell_stand_ins("DEL", *parts)
            self._rabbit.tell_stand_ins("HDEL", queues, self.queue)
        self._unindexed &= not whole
        return whole

    def _indexed_by_stand_ins(self) -> list[Any]:
        return [*filter(None, self._rabbit.ask_stand_ins("HGETALL", self._stem + b"sides"))]

    def _index(self, side: int) -> None:
        with self._alone_in(side, repairing=True) as go_on, self._sides.search(side) as messages:
            for batch in itertools.batched(messages, _BATCH, strict=False):
                found = (str(each.headers.get(_HEADER, "")).partition(" ") for each in batch)
                self._add((Entry.loads(text), id_, b"") for id_, _, text in found if text)
                go_on()

    def _fetch(self, id_: str, entry: Entry, _data: bytes, *, due: bool) -> Taken | None:
        if due and self._is_deep(id_):  # far down its side queue: it ends at its turn
            self._settle(id_, "", ("back", ""))
            return None
        try:
            message = self._get(id_, _NEAR, set()) or self._search_for(id_, entry)
        except Busy:
            self._settle(id_, "", self._back(entry))
            raise
        return message and Taken(id_, entry, Stored.of(message), message)

    def _search_for(self, id_: str, entry: Entry) -> Any:
        """Return a message that is not where it should be, or forget all that are missing."""
        # One that `repair` has found since a miss is there, but far from its place.
        most_passed, seen = math.inf if id_ in self._missed else _DISORDER, set[str]()
        with self._alone_in(int(id_[-3:])) as go_on:
            for pause in _PAUSES[: 1 if now() < self._hasty_until else None]:
                time.sleep(pause)
                if message := self._get(id_, most_passed, seen, go_on):
                    return message
            self._missed.append(id_)
            self._settle(id_, "", self._gone(entry))  # if wrongly, `repair` finds it
            # One miss is rarely alone: the index is stale, or the side queue has been purged.
            last = max(seen) if len(seen) > most_passed else f"{id_[:RUN]}~"
            ids = self._store.command("ZRANGEBYLEX", self._keys[0], f"({id_}", f"({last}")
            unseen = (i for i in map(bytes.decode, ids) if i[-3:] == id_[-3:] and i not in seen)
            for batch in itertools.batched(unseen, _BATCH, strict=False):
                rows = self._store.command("HMGET", self._stem + b"entries", *batch)
                pairs = zip(batch, rows, strict=True)
                self._settle_all((i, self._gone(Entry.of_row(row))) for i, row in pairs if row)
                go_on()
        self._hasty_until = now() + _PAUSES[-1]
        return None

    @contextmanager
    def _alone_in(self, side: int, *, repairing: bool = False) -> Iterator[Callable[[], None]]:
        """Keep others out of a side queue, or raise `Busy`. Call what it gives, to go on."""
        name, began, renewed = new_name(), now(), 0.0

        def ask(lasts: float, rest: float = 0.0) -> bool:
            terms = int(lasts * 1000), int(rest * 1000) if repairing else ""
            return bool(self._run(_SEARCH, f"{side:03d}", name, *terms))

        def go_on() -> None:
            nonlocal renewed
            if now() > renewed + _SEARCHING / 4:
                renewed = now()
                ask(_SEARCHING)

        if not ask(_SEARCHING):
            raise Busy
        renewed = began
        yield go_on
        with suppress(LockUnavailable):  # it lapses, and what was found must not be dropped
            ask(0, (now() - began) * _REST)

    def _has(self, taken: Taken) -> bool:
        """Say whether it came by this connection. RabbitMQ has requeued those of an earlier one."""
        return taken.delivery.channel is self._rabbit.channel

    def _is_deep(self, id_: str) -> bool:
        bounds = f"[{id_[:RUN]}", f"({id_}"
        return bool(self._store.command("ZLEXCOUNT", self._keys[0], *bounds) >= _DISORDER)

    def _get(
        self, id_: str, most_passed: float, seen: set[str], go_on: Callable[[], None] = lambda: None
    ) -> Any:
        """Look for a message, and add those of its group and priority that it passes to `seen`."""
        with self._sides.search(int(id_[-3:])) as messages:
            same = 0
            for message in messages:
                found = str(message.headers.get(_HEADER, "")).partition(" ")[0]
                if found == id_:
                    messages.keep(message)
                    return message
                if found.startswith(id_[:RUN]):
                    seen.add(found)
                    if (same := same + 1) > most_passed:
                        break
                go_on()
        return None

    def _indexed(self) -> Counter[int]:
        rows = self._store.command("HGETALL", self._stem + b"sides")
        pairs = zip(rows[::2], rows[1::2], strict=True)
        return Counter({int(side): int(row.split()[0]) for side, row in pairs})
