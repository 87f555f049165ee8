"""Claims: which of several equal calls is the one in the broker.

A claim fails open. When the nodes cannot agree the call is sent, and its lock does the rest.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._base.chance import dice
from .._base.operations import Operation, pause
from .._node.request import ALWAYS, Request
from .._node.script import pack
from .owner import Holder
from .votes import Quorum, blocking, commonest, script, votes

_CLAIM = script("records", "cancellations", "claim")
_SETTLE = script("settle")
_ATTEND = script("records", "cancellations", "attend")
_EXPECT = script("expect")

#: How long a producer has to publish. If it dies, an equal call waits this long at most.
_UNCONFIRMED = 2.0
_UNCONFIRMED_MS = b"%d" % (_UNCONFIRMED * 1000)
#: How long a producer waits for nodes that do not answer.
PATIENCE = 1.0
_LONGEST_OUTAGE = 3600.0
#: An empty queue shows that a message is gone only if it is this old, and its worker has had this
#: long to say that it has fetched it.
FETCHED_WITHIN, IN_TRANSIT = 2.0, 0.05

#: Not yet confirmed; in the broker; there, but may expire unrun; replaced by another task.
PUBLISHING, QUEUED, EXPIRING, DELEGATED = "p", "q", "e", "d"


def join_call(task: str, scope: str, key: str) -> str:
    """Name a call."""
    return f"{task}@{scope} {key}" if scope else f"{task} {key}"


def split_call(call: str) -> tuple[str, str, str]:
    """Undo `join_call`."""
    named, _, key = call.partition(" ")
    scoped = re.fullmatch(r"(.*)@([0-9a-f]{16,24})", named)
    return (scoped[1], scoped[2], key) if scoped else (named, "", key)


@dataclass(slots=True)
class Claim:
    """One message's hold on a call."""

    #: The task's name and what makes its calls equal.
    call: str
    nonce: str
    task_id: str


@dataclass(slots=True)
class Rival:
    """The equal call that came first."""

    task_id: str
    #: `QUEUED`, `EXPIRING` or `DELEGATED`, with the claim's nonce; or "h" if it is running.
    kind: str = "h"
    nonce: str = ""
    #: In how many seconds the claim lapses, if the nodes say.
    left: float = 0.0


class Claims:
    """The claims' protocol."""

    def __init__(self, quorum: Quorum) -> None:
        self._quorum = quorum
        self._key, self._ttl_ms = quorum.key, quorum.ttl_ms
        self._claim_stem, self._run_stem = quorum.key("claim", ""), quorum.key("run", "")
        self._revoked = quorum.key("revoked", "")

    @blocking
    def take(
        self, claim: Claim, due: float, sender: str, overrule: str = "", *, wait: bool = True
    ) -> Operation[int | Rival | None]:
        """Return the nodes' time in µs if claimed, the rival, or None if there is no telling.

        Args:
            claim: What to claim.
            due: When the call is to run, in seconds since 1970, or 0 for at once.
            sender: The id of the running task that sends the call, or "-".
            overrule: The nonce of a claim that is known to be over.
            wait: Whether to wait for the outcome of a rival's publish.
        """
        quorum, due_ms, delay, paused = self._quorum, b"%d" % (due * 1000), 0.001, 0.0
        call = claim.call.encode("utf-8", "surrogatepass")
        keys = (quorum.state_key, self._revoked, self._claim_stem + call, self._run_stem + call)
        terms = (claim.nonce, claim.task_id, due_ms, _UNCONFIRMED_MS, sender)
        while True:
            command = _CLAIM(keys, *terms, overrule, self._ttl_ms)
            yield (request := Request(command, self._agreed, PATIENCE))
            answers = request.replies
            replies = [answer[0] if type(answer) is list else answer for answer in answers]
            if type(agreed := replies[0]) is not bytes or replies.count(agreed) < quorum.size:
                stamps = [reply for reply in replies if type(reply) is int]
                if len(stamps) >= quorum.majority:
                    return max(stamps)
                others = [reply for reply in replies if type(reply) is bytes]
                if len(others) < quorum.size:
                    yield from deliver(quorum, [self._settle(claim, "", 0)], None)
                if len(stamps) + len(others) < quorum.majority:
                    return None
                agreed = max(others, key=others.count)
            kind, nonce, task_id = agreed.decode().split(" ", 2)
            if kind != PUBLISHING and replies.count(agreed) >= quorum.majority:
                if kind == "h":
                    return Rival(Holder.of(agreed[2:]).task_id or "")
                return Rival(task_id, kind, nonce, answers[replies.index(agreed)][1] / 1000)
            if not wait or paused > 2 * _UNCONFIRMED:
                return None
            if delay > 0.01 and not any(map(_is_publishing, replies)):
                # Nobody is publishing and still no majority agrees: these are leftovers.
                if overrule == nonce or kind == "h":
                    return None
                overrule = nonce
            yield pause(delay * (0.5 + dice.random()))
            paused, delay = paused + delay, min(delay * 2, 0.02)

    @blocking
    def keep(self, claim: Claim, lasts: float, kind: str = QUEUED) -> Operation[None]:
        """Confirm that the call is in the broker, for this many seconds more."""
        yield Request(self._settle(claim, kind, math.ceil(max(lasts, 0.001) * 1000)), awaited=False)

    @blocking
    def end(self, claim: Claim, *, wait: bool, timeout: float = math.inf) -> Operation[None]:
        """End a claim. With `wait`, raise `LockUnavailable` unless a majority has."""
        command = self._settle(claim, "", 0)
        replies = yield from deliver(self._quorum, [command], timeout if wait else None)
        if wait:
            self._quorum.answers(replies)

    @blocking
    def clear(self, call: str) -> Operation[None]:
        """End the claim on a call, whoever has it."""
        yield Request(pack((b"DEL", self._key("claim", call))), awaited=False)

    @blocking
    def attend(
        self,
        nonce: str,
        message: str,
        where: str,
        again_in: float,
        lasts: float,
        *,
        wait: bool = False,
    ) -> Operation[None]:
        """Say where a message of a claim's replacement is, or with 0 that it has ended there.

        With `wait` a majority has time to answer, and no node hears of it late.
        """
        command = _ATTEND(
            self._attended(nonce),
            message,
            where,
            math.ceil(again_in * 1000),
            math.ceil(lasts * 1000),
        )
        owed_since = math.inf if wait else ALWAYS
        yield Request(command, self._quorum.answered, PATIENCE, awaited=wait, owed_since=owed_since)

    @blocking
    def expect(self, nonce: str, task_ids: Sequence[str], lasts: float) -> Operation[None]:
        """Name the tasks that a claim's replacement is going to send."""
        command = _EXPECT([self._key("unsent", nonce)], math.ceil(lasts * 1000), *task_ids)
        yield Request(command, awaited=False, owed_since=ALWAYS)

    @blocking
    def unfetched(self, nonce: str, within: float) -> Operation[set[bytes] | None]:
        """Say where a replacement's messages are that are to be fetched `within` that time.

        Return None if none is left, one is overdue, or a worker may have died with one.
        """
        command, majority = (
            _ATTEND(self._attended(nonce), int(within * 1000)),
            self._quorum.majority,
        )

        def sound(replies: list[Any]) -> list[list[bytes]]:
            return [reply for reply in replies if type(reply) is list]

        yield (request := Request(command, lambda got: len(sound(got)) >= majority, PATIENCE))
        answers = sound(request.replies)
        named = Counter(name for answer in answers for name in answer)
        return (
            {name for name, nodes in named.items() if nodes >= majority}
            if len(answers) >= majority
            else None
        )

    def _attended(self, nonce: str) -> tuple[bytes, ...]:
        own = self._key("replacement", nonce), self._key("unsent", nonce)
        return self._quorum.state_key, self._revoked, *own

    def _settle(self, claim: Claim, kind: str, ms: int) -> bytes:
        return _SETTLE([self._key("claim", claim.call)], claim.nonce, kind, ms)

    def _agreed(self, replies: list[Any]) -> bool:
        answers = [1 if type(answer) is int else answer[0] for answer in votes(replies)]
        return commonest(answers) >= self._quorum.majority


def deliver(
    quorum: Quorum, commands: Sequence[bytes], timeout: float | None
) -> Operation[list[Any]]:
    """Send commands that every node must get, even after a long outage.

    With a `timeout`, return the replies to the last: nodes answer in order, so that one tells.
    """
    for number, command in enumerate(commands, 1):
        request = Request(
            command,
            quorum.answered,
            math.inf if timeout is None else timeout,
            awaited=timeout is not None and number == len(commands),
            owed_since=ALWAYS,
            owed_for=_LONGEST_OUTAGE,  # unlike a lease, a claim outlasts the TTL
        )
        yield request
        if request.awaited:
            return request.replies
    return []


def _is_publishing(reply: Any) -> bool:
    return type(reply) is bytes and reply.decode().startswith(PUBLISHING)
