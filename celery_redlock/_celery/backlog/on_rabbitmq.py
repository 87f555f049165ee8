"""Backlogs in RabbitMQ: messages lie in side queues, and a lock node has the index.

A queue has up to `_SIDES` side queues with well-known names, which are lent to keys and never
deleted. Each message carries its entry, so the index can be rebuilt from them. An entry is added
before its message and removed after it: a side queue with more messages than entries has lost some.
"""

import dataclasses
import functools
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import Any

from amqp import NotFound
from kombu.messaging import Producer

from ..._base.clock import now, wall
from ..._base.errors import LockUnavailable
from ..._node.request import Request
from ..._node.script import Argument, Script, pack
from ..._node.settings import Settings
from ..._quorum.votes import Quorum
from ..context import Context
from ..header import Header
from .base import Backlog, Store, Taken
from .entry import RUN, Entry, Line
from .stored import Stored

_SIDES = 64
_HEADER = "redlock_entry"
#: Workers append in nearly the order of the index. A message is rarely this far from its place.
_DISORDER = 200
#: Another worker's search, or a requeue that is under way, hides a message for a moment.
_PAUSES = (0.0, 0.01, 0.05, 0.25)
# Each message that a search passes counts as delivered, and RabbitMQ 4 drops one after 20.
_QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}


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

    def run(self, script: Script, keys: Sequence[bytes], *args: Argument) -> Any:
        """Run a script on the index."""
        return self._ask(script(keys, *args))

    def command(self, *words: Argument) -> Any:
        """Send a command to the index."""
        return self._ask(pack(words))

    def tell_stand_ins(self, *words: Argument) -> None:
        """Send a command to the nodes after the one that last had the index, and do not wait."""
        for node in self._nodes[self._keeper + 1 :]:
            node.transport().post(Request(pack(words), awaited=False))

    def _ask(self, command: bytes) -> Any:
        for number, node in enumerate(self._nodes):
            if not isinstance(reply := node.ask(command)[0], Exception):
                self._keeper = number
                return reply
        raise LockUnavailable(f"No lock node can keep the backlog's index: {reply}")


@functools.cache
def _each_node(settings: Settings) -> list[Quorum]:
    return [Quorum(dataclasses.replace(settings, nodes=(node,))) for node in settings.nodes]


class _RabbitBacklog(Backlog):
    def __init__(self, store: RabbitStore, queue: str) -> None:
        super().__init__(store, queue)
        self._rabbit = store
        #: How many side queues are known to exist. They are made in order.
        self._known = 0
        self._hasty_until = 0.0
        self._missed: deque[str] = deque(maxlen=1000)
        #: Whether the first side queue has messages of ours that the index lacks.
        self._unindexed = False
        self._taken_before: set[bytes] = set()

    def put(self, waiters: Sequence[tuple[Entry, Stored]]) -> None:
        ids = []
        for entry, _ in waiters:
            try:
                ids.append(self._add(entry, sides=_SIDES, taken=True))
            except LockUnavailable:  # `repair` will find it
                ids.append(entry.id() + "000")
                self._unindexed = True
        taken = [Taken(id_, *waiter) for id_, waiter in zip(ids, waiters, strict=True)]
        try:
            self._declare(max(int(id_[-3:]) for id_ in ids))
            for each in taken:
                headers = {**each.stored.headers, _HEADER: f"{each.id} {each.entry.dumps()}"}
                side = self._side(int(each.id[-3:]))
                each.stored.publish(self._rabbit.producer, side, headers=headers, mandatory=True)
            self._rabbit.producer.channel.tx_commit()
        except Exception:
            with suppress(LockUnavailable):
                for each in taken:
                    super().remove(each)
            raise
        with suppress(LockUnavailable):  # else they lapse, and so come to rest
            for each in taken:
                super().give_back(each)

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

    def repair(self) -> None:
        before, ready = self._indexed(), list(self._lengths())
        after = self._indexed()
        if ready and not (after or any(ready)):  # what a stand-in has indexed is all over
            *parts, queues = self._keys
            self._rabbit.tell_stand_ins("DEL", *parts)
            self._rabbit.tell_stand_ins("HDEL", queues, self.queue)
        # A message that has been taken since the last repair is not ready, and would hide another.
        taken = set(self._store.command("ZRANGE", self._stem + b"taken", 0, -1))
        running = Counter(int(id_[-3:]) for id_ in taken & self._taken_before)
        for side, length in enumerate(ready):
            resting = max(before[side], after[side]) - running[side]
            if length > resting or (self._unindexed and not side):
                with self._search(side) as messages:
                    for message in messages:
                        id_, _, described = str(message.headers.get(_HEADER, "")).partition(" ")
                        if described:
                            self._add(Entry.loads(described), id_=id_)
        self._unindexed, self._taken_before = False, taken

    def _fetch(self, id_: str, entry: Entry, _data: bytes) -> Taken | None:
        if self._is_deep(id_):  # it is due, but far down its side queue: it ends at its turn
            self._settle(id_, "", "back", "")
            return None
        # One that `repair` has found since a miss is there, but far from its place.
        most_passed = math.inf if id_ in self._missed else _DISORDER
        # One miss is rarely alone: the index is stale, or the side queue has been purged.
        for pause in _PAUSES[: 1 if now() < self._hasty_until else None]:
            time.sleep(pause)
            if message := self._get(id_, most_passed):
                return Taken(id_, entry, Stored.of(message), message)
        self._hasty_until = now() + _PAUSES[-1]
        self._missed.append(id_)
        self._forget(id_, "", entry)  # if wrongly, `repair` finds it
        return None

    def _has(self, taken: Taken) -> bool:
        """Say whether it came by this connection. RabbitMQ has requeued those of an earlier one."""
        return taken.delivery.channel is self._rabbit.channel

    def _is_deep(self, id_: str) -> bool:
        bounds = f"[{id_[:RUN]}", f"({id_}"
        return bool(self._store.command("ZLEXCOUNT", self._keys[0], *bounds) >= _DISORDER)

    def _get(self, id_: str, most_passed: float) -> Any:
        self._declare(int(id_[-3:]))  # someone may have deleted it, or one below it
        with self._search(int(id_[-3:])) as messages:
            same = 0
            for message in messages:
                found = str(message.headers.get(_HEADER, ""))
                if found.startswith(id_):
                    messages.keep(message)
                    return message
                if (same := same + found.startswith(id_[:RUN])) > most_passed:
                    break
        return None

    @contextmanager
    def _search(self, side: int) -> Iterator[_Search]:
        search = _Search(self._rabbit.channel, self._side(side))
        yield search
        search.close()  # after an error the connection is closed, which does the same

    def _indexed(self) -> Counter[int]:
        rows = self._store.command("HGETALL", self._stem + b"sides")
        pairs = zip(rows[::2], rows[1::2], strict=True)
        return Counter({int(side): int(row.split()[0]) for side, row in pairs})

    def _lengths(self) -> Iterator[int]:
        channel = self._store.connection.channel()
        try:
            for side in range(_SIDES):
                yield channel.queue_declare(self._side(side), passive=True).message_count
                self._known = max(self._known, side + 1)
        except NotFound:
            self._known = side
        channel.close()

    def _declare(self, last: int) -> None:
        if last < self._known:
            return
        own = self._store.context.app.amqp.queues.get(self.queue)
        quorum = own and (own.queue_arguments or {}).get("x-queue-type") == "quorum"
        arguments = _QUORUM if quorum else {"x-queue-type": "classic"}
        for side in range(len(list(self._lengths())), last + 1):
            self._rabbit.channel.queue_declare(
                self._side(side), durable=True, auto_delete=False, arguments=arguments
            )
        self._known = max(self._known, last + 1)

    def _side(self, number: int) -> str:
        return f"{self.queue}.redlock.{number}"


class _Search:
    """Gets a queue's messages one by one. Those that are not kept go back to their places."""

    def __init__(self, channel: Any, queue: str) -> None:
        self._channel, self._queue = channel, queue
        self._passed: list[int] = []

    def __iter__(self) -> Iterator[Any]:
        for raw in itertools.takewhile(
            bool, map(self._channel.basic_get, itertools.repeat(self._queue))
        ):
            self._passed.append(raw.delivery_tag)
            yield self._channel.message_to_python(raw)

    def keep(self, message: Any) -> None:
        self._passed.remove(message.delivery_tag)

    def close(self) -> None:
        for tag in self._passed:
            self._channel.basic_reject(tag, requeue=True)
