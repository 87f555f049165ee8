"""Places: what a queued message keeps, be it its turn in a key's order or its workflow's lock.

A place has no time limit. It ends with its message, or when workers find that the message is gone.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from itertools import batched, repeat
from typing import Any, NamedTuple

from .._base.clock import wall
from .._base.errors import LockLost
from .._base.operations import Operation
from .._node.request import ALWAYS, Request
from .._node.script import Argument, pack
from .claims import PATIENCE
from .locking import RELEASE, Attempt
from .rules import Rule
from .votes import Quorum, blocking, script

_TAKE, _PUT, _END, _KEEP, _CHECKS, _LOOK, _COMPARE, _JUDGE = (
    script("records", "rates", "turns", "places", f"place_{name}")
    for name in ("take", "put", "end", "keep", "checks", "look", "compare", "judge")
)
_PARTS = ("sequences", "places", "checks", "ended", "workers")
_BATCH, _PAGE, _DAY = 200, 1000, 86_400
#: The nonce of a workflow's own place. It sorts before those of its steps.
OWN = "!"


class Sent(NamedTuple):
    """Which message keeps a place, and where it went."""

    task: str
    task_id: str
    exchange: str
    routing_key: str
    priority: int
    #: Digests of its sender's app name and broker. A worker looks only for its own messages.
    origin: list[str]

    @property
    def address(self) -> tuple[str, str]:
        """Its exchange and routing key."""
        return self.exchange, self.routing_key

    @property
    def route(self) -> str:
        """What it shares with the messages that cannot overtake it."""
        return json.dumps(self[2:5])


class Workflow(NamedTuple):
    """The lock of a workflow."""

    owner: str
    token: int
    #: The `Rule` of each key that it holds.
    rules: list[Any]


class Place(NamedTuple):
    """It is a stored format: messages carry theirs."""

    #: The sequence's key, less the prefix: `order:<key>` or `workflow:<id>`.
    key: str
    ticket: int
    nonce: str
    #: The task id of the call or workflow. What follows its end has no share in the place.
    last: str
    #: Whether it ends as soon as the body starts.
    brief: bool = False
    #: The place before it, as the nodes gave it.
    before: str = ""
    workflow: Workflow | None = None


class Sighting(NamedTuple):
    """A place as some node has it. Durations are seconds."""

    ticket: int
    nonce: str
    due_for: float
    unseen_for: float
    #: A `Sent`, or for a workflow's own place its `Workflow`.
    fields: list[Any]

    @property
    def quiet_for(self) -> float:
        """For how long it has been due with no sign of its message."""
        return min(self.due_for, self.unseen_for)

    @property
    def sent(self) -> Sent:
        """Its message."""
        return Sent._make(self.fields[: len(Sent._fields)])


class Report(NamedTuple):
    """What a worker has last said of itself. Durations are seconds."""

    queues: list[str]
    #: How long ago it had read all that they had sent it.
    behind: float
    #: If it is not above 0, the worker has gone, and its messages went back so long ago.
    remembered_for: float


class Look(NamedTuple):
    """The first places of a sequence, and the workers' reports. Durations are seconds."""

    places: list[Sighting]
    #: By route, how long ago the latest message that has come by it was sent.
    routes: dict[str, float]
    workers: list[Report]
    departed: list[Report]

    @property
    def own(self) -> Sighting | None:
        """A workflow's own place."""
        return next((place for place in self.places if place.nonce == OWN), None)

    @property
    def workflow(self) -> Workflow | None:
        """What that place says."""
        if (own := self.own) is None:
            return None
        owner, token, rules = own.fields[:3]
        return Workflow(owner, token, [*map(Rule.loads, rules)])

    @property
    def messages(self) -> list[Sighting]:
        """The places, less a workflow's own."""
        return [place for place in self.places if place.nonce != OWN]


class Places:
    """The places' protocol. What waits for nodes raises `LockUnavailable` without a majority."""

    def __init__(self, quorum: Quorum, idle: float) -> None:
        """A place that holds nobody back is looked for after `idle` seconds, or ten minutes."""
        self._idle_ms = math.ceil(min(idle, 600) * 1000)
        self._quorum = quorum
        self._keys = [quorum.state_key, *(quorum.key("places", part) for part in _PARTS)]
        self._buried_ms = 2 * int(quorum.ttl_ms)
        self._compare_ms = int(quorum.ttl_ms) // 3 if quorum.size > 1 else 0

    @blocking
    def take(self, wanted: Sequence[Place], sent: Sent, *, queued: bool) -> Operation[list[Place]]:
        """Return the places with their ticket. On a quorum, `confirm` must follow."""
        names = (name for place in wanted for name in self._names(place))
        answers = yield from self._quorum.poll(
            _TAKE(self._keys, json.dumps(sent), int(queued), *names)
        )
        ticket, *before = max(answers)
        pairs = zip(wanted, before, strict=True)
        return [place._replace(ticket=ticket, before=text.decode()) for place, text in pairs]

    def confirm(self, places: Iterable[Place], sent: Sent) -> Request:
        """Tell every node the ticket. Once a majority has it, any later call gets a higher one."""
        command = self._put("known", [(place, sent) for place in places], repeat(0))
        return Request(command, self._quorum.answered, owed_since=ALWAYS)

    @blocking
    def note(
        self, event: str, places: Sequence[tuple[Place, Sent]], delays: Iterable[float] = ()
    ) -> Operation[None]:
        """Say that messages are being "sent", are "known", have "arrived" or are still "held".

        Places that are "copied" go only to the nodes that lack them. `delays` has the seconds until
        each is due.
        """
        delays = iter(delays)
        for batch in batched(places, _BATCH, strict=False):
            command = self._put(event, batch, delays)
            owed_since = ALWAYS if event in ("sent", "known") else math.inf
            yield Request(command, awaited=False, owed_since=owed_since)

    @blocking
    def end(self, places: Sequence[Place]) -> Operation[None]:
        """End places, and release each workflow whose last step this was."""
        workflows = [place for place in places if place.workflow]
        yield (request := self._end(places, awaited=bool(workflows)))
        for place in workflows:
            index = places.index(place)
            left = [answer[index] for answer in self._quorum.answers(request.replies)]
            if min(left) < 2 <= max(left):  # two steps have ended, in different orders on the nodes
                yield (again := self._end([place], awaited=True))
                left = [answer[0] for answer in self._quorum.answers(again.replies)]
            if place.workflow and sum(count < 2 for count in left) >= self._quorum.majority:
                yield from self._release(place.key, place.workflow)

    @blocking
    def skip(self, key: str, ticket: int) -> Operation[None]:
        """End a call's places in one sequence, and let its retries take none."""
        yield (request := self._end([Place(key, ticket, "", "")], awaited=True))
        self._quorum.answers(request.replies)

    @blocking
    def keep(self, lease: Attempt, place: Place, *, again: bool = False) -> Operation[None]:
        """Have a workflow hold what its lease holds; `again`, without waiting for that."""
        assert place.workflow  # noqa: S101
        own = self._names(place._replace(nonce=OWN))
        keys, slots = self._held(place.workflow), dict(zip(lease.keys, lease.slots, strict=True))
        command = _KEEP(
            [*self._keys, *keys],
            *(lease.owner, place.workflow.owner),
            *(*own, place.ticket, json.dumps(place.workflow)),
            *(slots.get(key, -1) for key in keys),
        )
        majority = self._quorum.majority
        yield (request := Request(command, lambda got: got.count(1) >= majority, awaited=not again))
        if not again and request.replies.count(1) < majority:
            raise LockLost("Too few lock nodes could hand the lock to the workflow")

    @blocking
    def release(self, key: str, workflow: Workflow) -> Operation[None]:
        """Free the keys of a workflow that has no step left."""
        return self._release(key, workflow)

    @blocking
    def report(
        self, worker: str, lasts: float, behind: float, queues: Sequence[str]
    ) -> Operation[list[str]]:
        """Report on a worker, and return the keys of the sequences that it should look at.

        A report that `lasts` no time says that its messages have gone back to their queues.
        """
        terms = math.ceil(lasts * 1000), math.ceil(behind * 1000), json.dumps(queues)
        command = _CHECKS(self._keys, worker, *terms, self._compare_ms, self._idle_ms)
        yield (request := Request(command, owed_since=math.inf if lasts else ALWAYS))
        keys = {key for answer in self._quorum.answers(request.replies) for key in answer}
        return [key[len(self._quorum.root) :].decode(errors="surrogatepass") for key in keys]

    @blocking
    def look(self, key: str, count: int, *bounds: bytes, agreed: bool = False) -> Operation[Look]:
        """Read the first places that any node has, or with `agreed` those that hold others back."""
        yield (request := Request(_LOOK(self._keys, _digest(key), count, *bounds)))
        answers = self._quorum.answers(request.replies)
        look, seen = Look([], {}, [], []), dict[bytes, list[Sighting]]()
        for places, reports in answers:
            for nonce, ticket, due, unseen, text in places:
                facts = int(ticket), nonce.decode(), due / 1000, unseen / 1000, json.loads(text)
                seen.setdefault(nonce, []).append(Sighting(*facts))
            for field, age, left, queues in reports:
                if queues:
                    report = Report(json.loads(queues), age / 1000, left / 1000)
                    (look.workers if left > 0 else look.departed).append(report)
                else:
                    look.routes[field.decode().removeprefix("route ")] = age / 1000
        least = len(answers) - self._quorum.majority + 1 if agreed else 1
        look.places.extend(sorted(_latest(each) for each in seen.values() if each[least - 1 :]))
        return look

    def differences(self, key: str, workflow: Workflow) -> Iterator[list[Sighting]]:
        """Go through a workflow's steps by pages, and give those on which the nodes disagree.

        The first page stands for its keys too. Steps that hold nobody back are left out.
        """
        after, keys = b"", self._held(workflow)
        while after != b"~":
            command = _COMPARE([*self._keys, *keys], _digest(key), _PAGE, after, workflow.owner)
            digests, lasts = zip(*self._quorum.answers(self._quorum.ask(command)), strict=True)
            if len(set(digests)) > 1:
                yield self.look(key, -1, after, min(lasts), agreed=True).messages
            after, keys = min(lasts), []

    @blocking
    def exist(self) -> Operation[bool]:
        """Say whether there are any. It needs no command that plain locks do not."""
        return any((yield from self._quorum.poll(pack((b"EXISTS", self._keys[1])), PATIENCE)))

    @blocking
    def are_complete(self, ticket: int, settled: float) -> Operation[bool]:
        """Say whether a majority has all places of a ticket, or has forgotten none for so long."""
        command = pack((b"HMGET", self._quorum.state_key, b"born"))
        yield (request := Request(command))
        births = self._quorum.answers(request.replies)
        latest = max(ticket / 1e6, wall() - settled)
        return (
            sum(int(born or 2**53) / 1e3 <= latest for (born,) in births) >= self._quorum.majority
        )

    @blocking
    def judge(
        self, key: str, verdicts: dict[str, float | str], returned: float, again_in: float
    ) -> Operation[list[str]]:
        """Give, by nonce, how long each missing message must stay so, or else "" or "fetched".

        It counts from `returned` seconds ago at the earliest. Return the nonces that a majority has
        now given up.
        """
        terms: list[Argument] = []
        for nonce, patience in verdicts.items():
            terms += nonce, patience if isinstance(patience, str) else math.ceil(patience * 1000)
        times = int(again_in * 1000), int(min(returned, _DAY) * 1000)
        command = _JUDGE(self._keys, self._full(key), _digest(key), *times, *terms)
        yield (request := Request(command))
        gone = [nonce.decode() for each in self._quorum.answers(request.replies) for nonce in each]
        return [nonce for nonce in verdicts if gone.count(nonce) >= self._quorum.majority]

    def _release(self, key: str, workflow: Workflow) -> Operation[None]:
        # The keys go first: while its own place is there, some worker will try again.
        command = RELEASE((self._quorum.state_key, *self._held(workflow)), workflow.owner)
        yield Request(command, awaited=False, owed_since=ALWAYS)
        yield self._end([Place(key, workflow.token, OWN, "")], awaited=False)
        # Until then a worker could still copy them back to this node.
        yield Request(command, awaited=False, owed_since=ALWAYS)

    def _put(
        self, event: str, places: Iterable[tuple[Place, Sent]], delays: Iterator[float]
    ) -> bytes:
        terms: list[Argument] = []
        for place, sent in places:
            terms += *self._names(place), place.ticket, json.dumps(sent)
            terms += math.ceil(max(next(delays, 0), 0) * 1000), sent.route, place.before
        return _PUT(self._keys, event, *terms)

    def _end(self, places: Iterable[Place], *, awaited: bool) -> Request:
        terms = (term for place in places for term in (*self._names(place), place.ticket))
        command = _END(self._keys, self._buried_ms, *terms)
        return Request(command, self._quorum.answered, awaited=awaited, owed_since=ALWAYS)

    def _names(self, place: Place) -> tuple[bytes, str]:
        return self._full(place.key), _digest(place.key) + place.nonce

    def _held(self, workflow: Workflow) -> list[bytes]:
        return [self._full(rule[0]) for rule in workflow.rules]

    def _full(self, key: str) -> bytes:
        return self._quorum.root + key.encode(errors="surrogatepass")


def _latest(copies: list[Sighting]) -> Sighting:
    """Merge the nodes' copies of a place. One that was put back may have lost its countdown."""
    due_for = min(copy.due_for for copy in copies)
    return min(copies, key=lambda copy: copy.unseen_for)._replace(due_for=due_for)


def _digest(key: str) -> str:
    return sha256(key.encode(errors="surrogatepass")).hexdigest()[:16]
