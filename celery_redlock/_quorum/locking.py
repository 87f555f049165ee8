"""Redlock itself: acquire, renew, fence and release, each decided by a majority."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, Protocol

from .._base import clock
from .._base.errors import LockUnavailable, RedlockError
from .._base.operations import Operation
from .._node.request import Request
from .._node.script import Argument
from .owner import Holder
from .rules import HOLD, RATE
from .votes import Quorum, commonest, script, votes

_ACQUIRE = script("records", "rates", "acquire")
RELEASE = script("records", "rates", "turns", "release")
_START = script("records", "rates", "turns", "start")
_RENEW = script("records", "renew")
_FINISH = script("records", "finish")
_FENCE = script("records", "fence")
_SWEEP = script("records", "sweep")
_IS_GUARDED = script("records", "guarded")

_REFUSED, _GRANTED, _GUARDED = 0, 1, 2
_RUNNING, _LOST = 1, 2
_KEPT, _REFILLED = b"kr"


@dataclass(slots=True)
class Attempt:
    """One try for some keys; once granted, what the nodes know of the lease."""

    #: New for every attempt, so that the late clean-up of one cannot undo the next.
    owner: bytes
    keys: tuple[bytes, ...]
    limits: tuple[int, ...]
    slots: tuple[int, ...]
    began: float
    #: The place in line that it was won from, if any. Its release gives that up too.
    place: bytes = b""
    #: For each key, its rule's kind and term. Empty if all are simply held.
    terms: tuple[str, ...] = ()

    @property
    def is_start(self) -> bool:
        """Whether it is only for rates."""
        return bool(self.terms) and all(term[0] == RATE for term in self.terms)

    def part(self, kinds: str, slots: tuple[int, ...]) -> Attempt:
        """Keep the keys of these kinds of rule, with the slots that were won."""
        terms = self.terms or (HOLD,) * len(self.keys)
        kept = [term[0] in kinds for term in terms]
        keys, limits = tuple(compress(self.keys, kept)), tuple(compress(self.limits, kept))
        slots, terms = tuple(compress(slots, kept)), tuple(compress(terms, kept))
        return Attempt(self.owner, keys, limits, slots, self.began, self.place, terms)


@dataclass(slots=True)
class Grant:
    """A won attempt."""

    slots: tuple[int, ...]
    #: Until then, nobody else can be granted these slots.
    valid_until: float
    #: In how many seconds its rates allow it to start.
    delay: float = 0.0
    #: The tokens that the nodes drew as they granted, if they were asked to.
    drawn: Sequence[int] = ()


class Refusal(NamedTuple):
    """A failed attempt."""

    #: The index of the key that was refused.
    key_index: int = 0
    #: Set only on evidence: a majority shows this same running holder.
    holder: Holder | None = None
    #: Set if too few nodes voted.
    outage: RedlockError | None = None
    #: Seconds until the restart guard lets a majority vote, if that is the whole trouble.
    guarded_for: float = 0.0
    #: Slots worth trying at once, if rivals split the vote.
    retry_slots: tuple[int, ...] | None = None
    #: Set if a majority shows that the step's workflow holds that key no more.
    lost: bool = False
    #: Set if a majority shows this same owner in the way, running or not.
    owner: bytes = b""


class Renewable(Protocol):
    """A lease, as renewal sees it."""

    attempt: Attempt
    valid_until: float

    @property
    def live(self) -> bool:
        """False from just before the holder sends its release."""

    @property
    def finished(self) -> bool:
        """True from just before the holder sends its `finish`."""


def _tokens(replies: list[Any]) -> list[int]:
    return [vote for vote in votes(replies) if vote]


def _without_delays(replies: list[Any]) -> list[Any]:
    """Leave out of each grant the one part on which nodes need not agree."""
    return [r[:-1] if type(r) is list and r[0] == _GRANTED else r for r in replies]


def drift(duration: float) -> float:
    """Say how much a node's clock may gain on a client's in this many seconds."""
    return duration * 0.01 + 0.002


class Locking:
    """The lock's protocol. It holds no state between calls, and does no I/O."""

    def __init__(self, quorum: Quorum, now: Callable[[], float] = clock.now) -> None:
        self._quorum, self.settings = quorum, quorum.settings
        self._majority = quorum.majority
        self._state = quorum.state_key
        self._now = now
        ttl = quorum.settings.ttl
        self._ttl_ms = quorum.ttl_ms
        #: The TTL, less what the nodes' clocks may gain on ours and the holder's time to stop.
        self.validity = ttl - drift(ttl) - quorum.settings.grace

    def acquire(
        self,
        attempt: Attempt,
        place: bytes = b"",
        timeout: float = math.inf,
        lead: float = 0.0,
        *,
        draw: bool = False,
    ) -> Operation[Grant | Refusal]:
        """Ask for the keys once. `place` is the caller's in the line. `draw` begins a `fence`.

        A backlog is granted its rates early by its `lead`, the seconds from a grant to its start.
        """
        keys = attempt.keys
        terms: list[Argument] = []
        for index, limit in enumerate(attempt.limits):
            kind = attempt.terms[index] if attempt.terms else HOLD
            terms += b"%d" % limit, b"%d" % attempt.slots[index], kind
        if lead:
            terms.append(int(lead * 1e6))
        command = _ACQUIRE((self._state, *keys), attempt.owner, place, self._ttl_ms, *terms)
        request = last = Request(command, self._decided, timeout)
        if draw:

            def settled(got: list[Any]) -> bool:
                refused = request.done and request.replies.count(_GRANTED) < self._majority
                return refused or (request.done and len(_tokens(got)) >= self._majority)

            last = Request(self._fencing(attempt, 0), settled, timeout, ahead=request)
        yield last
        replies, valid_until = request.replies, request.since + self.validity
        won: tuple[int, ...] | None = (0,) * len(keys)
        delay = 0
        if replies.count(_GRANTED) < self._majority:
            delay = max((r[-1] for r in replies if type(r) is list and r[0] == _GRANTED), default=0)
            won = self._won(replies := _without_delays(replies))
        if won is not None and self._now() < valid_until:
            return Grant(won, valid_until, delay / 1e6, _tokens(last.replies) if draw else ())
        # A node that was silent may have granted, and one that refused may hold an earlier key.
        if len(keys) > 1 or any(type(r) is not list or r[0] == _GRANTED for r in replies):
            yield self.release(attempt)
        if won is not None:
            return Refusal(outage=LockUnavailable("The lock nodes took longer than the TTL"))
        return self._refusal(replies, len(keys))

    def start(self, rates: Attempt) -> Request:
        """Have the granted starts counted from now. A release before this refunds them."""
        each = zip(rates.slots, rates.terms, rates.limits, strict=True)
        terms = (part for number, term, limit in each for part in (number, term[1:], limit))
        command = _START((self._state, *rates.keys), rates.owner, *terms)
        return Request(command, awaited=False, owed_since=rates.began)

    def release(self, attempt: Attempt, awaited: bool = False) -> Request:
        """Give the keys up on every node. A node that misses this is told again."""
        names = (attempt.owner, attempt.place) if attempt.place else (attempt.owner,)
        command = RELEASE((self._state, *attempt.keys), *names)
        return Request(command, self._quorum.answered, awaited=awaited, owed_since=attempt.began)

    def finish(self, attempt: Attempt, awaited: bool = True) -> Request:
        """Make sure that no majority shows this holder as running."""
        command = _FINISH((self._state, *attempt.keys), attempt.owner)
        return Request(command, self._quorum.answered, awaited=awaited, owed_since=attempt.began)

    def renew(self, leases: Sequence[Renewable], timeout: float = math.inf) -> Operation[bool]:
        """Extend leases, or end those that are lost. Say whether the nodes decided them all."""
        lacking, undecided = yield from self._renew(leases, timeout, refill=False)
        # A lease may be missing because its holder has just released it. So it is put back
        # only if it was still live after the nodes had said that it was missing.
        if lacking := [lease for lease in lacking if lease.live]:
            undecided += (yield from self._renew(lacking, timeout, refill=True))[1]
        return not undecided

    def refill(self, lease: Renewable) -> Request:
        """Put a lease on the nodes that lack it. Only for its holder, whose release follows."""
        return Request(self._renewal([lease], refill=True), awaited=False)

    def fence(self, attempt: Attempt, drawn: Sequence[int] = ()) -> Operation[int | None]:
        """Return a token above that of every earlier holder, or None without a majority."""
        if len(drawn) < self._majority:
            drawn = yield from self._fence(attempt, 0)
        if len(drawn) < self._majority:
            return None
        token = max(drawn)
        # The next holder's majority must meet a node that knows this token.
        if drawn.count(token) < self._majority:
            if len((yield from self._fence(attempt, token))) < self._majority:
                return None
        return token

    def sweep(self, timeout: float) -> Operation[bool]:
        """Remove one page of dead records. Say whether there were any."""
        yield (request := Request(_SWEEP([self._state]), self._quorum.answered, timeout))
        return any(votes(request.replies))

    def is_guarded(self, timeout: float) -> Operation[bool]:
        """Say whether any node has forgotten leases, and lets their holders put them back."""
        yield (request := Request(_IS_GUARDED([self._state]), lambda got: 1 in got, timeout))
        return 1 in request.replies

    def _fencing(self, attempt: Attempt, token: int) -> bytes:
        keys, size = (self._state, *attempt.keys), self._quorum.size
        return _FENCE(keys, attempt.owner, b"%d" % token, b"%d" % size)

    def _fence(self, attempt: Attempt, token: int) -> Operation[list[int]]:
        command = self._fencing(attempt, token)
        yield (request := Request(command, lambda got: len(_tokens(got)) >= self._majority))
        return _tokens(request.replies)

    def _renewal(self, leases: Sequence[Renewable], *, refill: bool) -> bytes:
        keys, items, moment = [self._state], [], self._now()
        for lease in leases:
            attempt = lease.attempt
            age = math.ceil((moment - lease.valid_until + self.validity) * 1000) if refill else -1
            keys += attempt.keys
            kind = b"f" if lease.finished else b"h"
            if attempt.is_start:
                kind, age = b"p", math.ceil((moment - attempt.began) * 1000)
            for index, slot in enumerate(attempt.slots):
                items.append(
                    b"%b %d %d %d %b" % (kind, slot, attempt.limits[index], age, attempt.owner)
                )
        return _RENEW(keys, self._ttl_ms, *items)

    def _renew(
        self, leases: Sequence[Renewable], timeout: float, *, refill: bool
    ) -> Operation[tuple[list[Renewable], int]]:
        """Return the leases that some node lacks, and how many of the rest are undecided."""
        command = self._renewal(leases, refill=refill)
        all_kept = b"k" * sum(len(lease.attempt.keys) for lease in leases)

        def agreed(replies: list[Any]) -> bool:
            return replies.count(all_kept) >= self._majority

        # What a node lacks is asked for again, and a hung one must not delay that past a guard.
        yield (request := Request(command, agreed if refill else self._quorum.answered, timeout))
        answers, moment = votes(request.replies), self._now()
        # A late renewal counts for nothing: it would hide a time in which another may have run.
        valid_until = request.since + self.validity
        if answers.count(all_kept) == len(answers) >= self._majority:
            for lease in leases:
                if moment < lease.valid_until:
                    lease.valid_until = valid_until
            return [], 0
        lacking, undecided, end = [], 0, 0
        for lease in leases:
            start, end = end, end + len(lease.attempt.keys)
            if moment >= lease.valid_until:
                continue
            verdicts = {self._renewed(answers, item) for item in range(start, end)}
            if verdicts <= {True}:
                lease.valid_until = valid_until
            if not refill and any(b"m" in answer[start:end] for answer in answers):
                lacking.append(lease)
            elif False in verdicts:
                lease.valid_until = moment
            else:
                undecided += None in verdicts
        return lacking, undecided

    def _renewed(self, answers: list[bytes], item: int) -> bool | None:
        said = [answer[item] for answer in answers]
        kept, refilled = said.count(_KEPT), said.count(_REFILLED)
        # Refills alone prove nothing: the keys may have been deleted and used by another.
        if kept and kept + refilled >= self._majority:
            return True
        unknown = self._quorum.size - len(answers)
        return None if unknown and kept + refilled + unknown >= self._majority else False

    def _decided(self, replies: list[Any]) -> bool:
        if replies.count(_GRANTED) >= self._majority:
            return True
        out = replies.count(None)
        if out >= self._majority:
            return False
        answers = votes(_without_delays(replies))
        most = commonest(answers)
        if most >= self._majority:
            return True
        # No agreement is possible any more. Go on only to tell a split vote from an outage.
        return most + out < self._majority and not 0 < self._majority - len(answers) <= out

    def _won(self, replies: list[Any]) -> tuple[int, ...] | None:
        """Return the slots that a majority has named in its grants, if any."""
        for reply in replies:
            if type(reply) is list and reply[0] == _GRANTED:
                if replies.count(reply) >= self._majority:
                    return tuple(reply[1:])
        return None

    def _refusal(self, replies: list[Any], keys: int) -> Refusal:
        answers: list[Any] = [
            [_GRANTED] + [0] * keys if a == _GRANTED else a for a in votes(replies)
        ]
        refused = [answer for answer in answers if answer[0] == _REFUSED]
        granted = [tuple(answer[1:]) for answer in answers if answer[0] == _GRANTED]
        guards = sorted(answer[1] / 1000 for answer in answers if answer[0] == _GUARDED)
        lacking = self._majority - len(refused) - len(granted)
        if lacking > len(guards):
            return Refusal(outage=self._quorum.outage(replies))
        if lacking > 0:
            left = guards[lacking - 1]
            message = (
                f"The restart guard holds new locks back for {left:.1f} s: {len(guards)} of "
                f"{self._quorum.size} lock nodes restarted, failed over or lost their data, "
                "and may have forgotten a holder"
            )
            return Refusal(outage=LockUnavailable(message), guarded_for=left)
        if not refused:
            return Refusal(retry_slots=max(granted))
        _, index, firm, owner = usual = max(refused, key=refused.count)
        if refused.count(usual) >= self._majority:
            holder = Holder.of(owner) if firm == _RUNNING else None
            return Refusal(index, holder, lost=firm == _LOST, owner=owner)
        if firm == _LOST:
            return Refusal(outage=LockUnavailable("No majority knows of the workflow's lock"))
        return Refusal(index, retry_slots=max(granted, default=None))
