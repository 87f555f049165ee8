"""One queue's backlog. The index is the same on every broker; an adapter stores the messages."""

import abc
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..._base.clock import wall
from ..._node.script import Argument, Script
from ..context import Context
from .entry import Entry, Line, digest
from .stored import Stored

_ADD, _TAKE, _SETTLE, _SWEEP, _HASTEN, _FIND = (
    Script(__package__, "index", name)
    for name in ("add", "take", "settle", "sweep", "hasten", "find")
)
_PARTS = (
    "waiting",
    "taken",
    "trying",
    "entries",
    "keys",
    "groups",
    "fronts",
    "timers",
    "claims",
    "tasks",
)
_PAGE = 500
#: How long a taken entry keeps its key's others back. A longer way to the lock is a full pool's.
TRYING = 1.0

#: What has become of an entry, as `settle.lua` takes it.
type Outcome = tuple[Argument, ...]


@dataclass(eq=False)
class Taken:
    """A message that is hidden from other workers until it is removed or given back."""

    id: str
    entry: Entry
    stored: Stored
    #: The broker's own delivery, where it has one.
    delivery: Any = None
    #: The key that it was taken for, if it did not come by its timer.
    key: str = ""


class Busy(Exception):
    """Another of the key's entries is on its way to the lock, or its side queue is searched."""


class Store(abc.ABC):
    """A connection to the backlogs of one broker, for one thread. Methods raise what they meet."""

    #: Tells this broker from others that use the same lock nodes.
    identity: str
    #: What the index's keys start with.
    stem: bytes
    #: Whether `unacknowledged` can tell.
    shows_unacknowledged = False

    def __init__(self, context: Context, connection: Any) -> None:
        self.context, self.connection = context, connection

    @abc.abstractmethod
    def backlog(self, queue: str) -> Backlog:
        """Return a queue's backlog."""

    @abc.abstractmethod
    def run(
        self, script: Script, keys: Sequence[bytes], calls: Sequence[Sequence[Argument]]
    ) -> list[Any]:
        """Run a script on the index with each of these lists of arguments, and wait only once."""

    @abc.abstractmethod
    def command(self, *words: Argument) -> Any:
        """Send a command to the index, and return the reply as Redis gives it."""

    def heartbeat(self) -> None:  # noqa: B027
        """Show the broker that the process lives."""

    def check_intake(self) -> None:  # noqa: B027
        """Raise if the broker may be holding back messages that were published to it."""

    def is_empty(self, queue: str) -> bool:
        """Say whether a queue has no message that is ready."""
        return is_empty(self.connection, queue)

    def unacknowledged(self, nonce: str) -> str | None:  # noqa: ARG002
        """Name the message of a place with this nonce, if some worker has fetched it."""
        return None

    def restore(self, tag: str) -> None:  # noqa: B027
        """Put a message that `unacknowledged` has named back in its queue."""

    def queues(self) -> list[str]:
        """Name the queues that have a backlog."""
        return sorted(name.decode() for name in self.command("HKEYS", self.stem + b"queues"))


class Backlog(abc.ABC):
    """The waiters of one queue."""

    def __init__(self, store: Store, queue: str) -> None:
        self.queue, self._store = queue, store
        self._stem = stem = b"%b%b:" % (store.stem, queue.encode())
        parts = [stem + part.encode() for part in (*_PARTS, "messages", "sides", "searches")]
        self._keys = [*parts, store.stem + b"queues"]
        # Sooner than a dead host's lease ends, so that its message is first when the key opens.
        self._taken_ms = _ms(store.context.locker.settings.ttl / 2)
        self._claim_ms = _ms(store.context.unique_ttl / 2)

    @abc.abstractmethod
    def put(self, waiters: Sequence[tuple[Entry, Stored]]) -> None:
        """Store messages. They are as durable as the queue when this returns."""

    @abc.abstractmethod
    def rank(self, priority: int) -> int:
        """Turn the broker's kind of priority into an `Entry.rank`."""

    @abc.abstractmethod
    def _fetch(self, id_: str, entry: Entry, data: bytes, *, due: bool) -> Taken | None:
        """Get the message of an entry that has just been taken, or settle the entry."""

    def take(self, key: str | None, *, alone: bool = True) -> Taken | None:
        """Take a key's first waiter, or with None one that is due. Or raise `Busy`."""
        trying = _ms(TRYING) if key and alone else 0
        while True:
            id_, *found = self._run(_TAKE, digest(key) if key else "", self._taken_ms, trying)
            if id_ == b"busy":
                raise Busy
            if not found:
                return None
            if taken := self._fetch(id_.decode(), Entry.loads(found[0]), found[1], due=not key):
                taken.key = key or ""
                return taken

    def keep(self, taken: Taken) -> Line | None:
        """Let the key's next waiter be taken. This and the next two return what is left."""
        return self._settle(taken.id, taken.key, ("kept",))

    def give_back(self, taken: Taken) -> Line | None:
        """Let it rest again, in its old place. Its entry may have a new key and a new `due`."""
        return self._settle(taken.id, taken.key, self._back(taken.entry))

    def remove(self, taken: Taken) -> Line | None:
        """End it."""
        return self._settle(taken.id, taken.key, self._gone(taken.entry))

    def reject(self, taken: Taken) -> Line | None:
        """End it as the queue would end a rejected message."""
        return self.remove(taken)

    def line(self, key: str) -> Line | None:
        """Describe the waiters for a key."""
        return self.lines([key])[0]

    def lines(self, keys: Sequence[str]) -> list[Line | None]:
        """Do so for several."""
        rows = self._store.command("HMGET", self._stem + b"keys", *map(digest, keys))
        return [Line.loads(row) if row else None for row in rows]

    def survey(self) -> Iterator[list[Line]]:
        """Go through the keys that have waiters, a page at a time."""
        return ([*map(Line.loads, page)] for page in self._scan(b"keys"))

    def repair(self) -> bool:
        """Add to the index whatever messages it lacks. Say whether it is known to have all."""
        return True

    def sweep(self, renewed: Sequence[Taken]) -> tuple[float, list[Entry], list[Line]]:
        """Renew what this worker has taken, and give back what dead ones have.

        Return seconds until an entry is due, the entries whose claims are to be prolonged, and
        the lines that have grown.
        """
        ids = (taken.id for taken in renewed)
        due, claimed, rows = self._run(_SWEEP, self._taken_ms, self._claim_ms, *ids)
        left = math.inf if due < 0 else due / 1000
        return left, [*map(Entry.loads, claimed)], [*map(Line.loads, rows)]

    def hasten(self, task_ids: Sequence[str]) -> None:
        """Make these tasks due, if they rest here."""
        for start in range(0, len(task_ids), _PAGE):
            self._run(_HASTEN, *map(_encoded, task_ids[start : start + _PAGE]))

    def entries(self) -> Iterator[Entry]:
        """Go through all entries."""
        for page in self._scan(b"entries"):
            yield from map(Entry.of_row, page)

    def find(self, task_id: str) -> tuple[Entry, int] | None:
        """Return a task's entry and how many are ahead of it, or -1 if a worker has taken it."""
        if not (found := self._run(_FIND, _encoded(task_id))):
            return None
        key = found[2].decode(errors="surrogatepass")
        return Entry.loads(found[0])._replace(key=key), found[1]

    def keeper(self, nonce: str) -> Entry | None:
        """Return the entry of the message that keeps the place with this nonce, if it is here."""
        found = self.find(f"\n{nonce}")
        return found[0] if found else None

    def _add(
        self, entries: Iterable[tuple[Entry, str, bytes]], *, sides: int = 0, taken: bool = False
    ) -> list[str]:
        """Add entries, each with its id or "", and its message if the index keeps that.

        A new id gets one of the `sides`, if there are any.
        """
        calls = [
            (
                *(self.queue, id_ or entry.id() + ("" if sides else "000"), _described(entry)),
                *(
                    _encoded(entry.task_id),
                    _ms_until(entry.due),
                    self._claim_ms if entry.claim else "",
                ),
                *(data, self._taken_ms if taken else "", sides, entry.nonces),
            )
            for entry, id_, data in entries
        ]
        return [id_.decode() for id_ in self._store.run(_ADD, self._keys, calls)]

    def _gone(self, entry: Entry) -> Outcome:
        return "gone", _encoded(entry.task_id), self.queue, entry.nonces

    def _back(self, entry: Entry) -> Outcome:
        return "back", _ms_until(entry.due), _described(entry)

    def _settle(self, id_: str, key: str, outcome: Outcome) -> Line | None:
        row = self._run(_SETTLE, id_, digest(key), *outcome)
        return Line.loads(row) if row else None

    def _settle_all(self, outcomes: Iterable[tuple[str, Outcome]]) -> None:
        self._store.run(_SETTLE, self._keys, [(id_, "", *outcome) for id_, outcome in outcomes])

    def _scan(self, part: bytes) -> Iterator[list[bytes]]:
        cursor = b"0"
        while True:
            cursor, page = self._store.command("HSCAN", self._stem + part, cursor, "COUNT", _PAGE)
            yield page[1::2]
            if cursor == b"0":
                return

    def _run(self, script: Script, *args: Argument) -> Any:
        return self._store.run(script, self._keys, [args])[0]


def is_empty(connection: Any, queue: str) -> bool:
    """Say whether a queue in Redis or RabbitMQ has no message that is ready."""
    if connection.transport.driver_type != "amqp":
        # Not passively: kombu would look for the list without its `global_keyprefix`.
        return not connection.default_channel.queue_declare(queue, auto_delete=False)[1]
    channel = connection.channel()  # one of its own, as RabbitMQ closes it for a missing queue
    try:
        return not channel.queue_declare(queue, passive=True)[1]
    except connection.channel_errors as error:
        return "NOT_FOUND" in str(error)
    finally:
        channel.close()


def _described(entry: Entry) -> bytes:
    return _encoded(f"{entry.limit} {entry.dumps()}\n{digest(entry.key)}{entry.key}")


def _ms(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def _ms_until(moment: float) -> int | str:
    """Give a moment as a duration, so that the index's clock need not agree with ours."""
    return _ms(max(moment - wall(), 0)) if moment else ""


def _encoded(text: object) -> bytes:
    return str(text).encode(errors="surrogatepass")
