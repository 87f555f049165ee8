"""Marks: short-lived facts, such as "this message has run" or "this call is the latest"."""

import math
from typing import NamedTuple

from .._base.operations import Operation
from .._node.request import ALWAYS, Request
from .votes import Quorum, blocking, script, votes

_MARK = script("records", "mark")


class Reading(NamedTuple):
    """What a majority of nodes says of a mark."""

    #: Each node's stamp and note, the latest first. Nodes without the mark are left out.
    marks: list[tuple[int, str]]
    #: Later than any stamp that a majority had, by the nodes' clocks.
    fresh_stamp: int
    #: Whether any of them shows a holder on the lock key that was asked about.
    held: bool


class Marks:
    """Reads and writes marks. Reading waits for a majority, or raises `LockUnavailable`."""

    def __init__(self, quorum: Quorum) -> None:
        self._quorum = quorum

    @blocking
    def read(
        self,
        key: bytes,
        *lock_key: bytes,
        timeout: float = math.inf,
        lasts: float = 0.0,
        spare: float = math.inf,
    ) -> Operation[Reading]:
        """Read a mark, and perhaps look at a lock key in the same step.

        A node that has restarted within the time that the mark `lasts` may have forgotten it. If
        the majority needed such a node, the others are waited for until they count as down, or
        for as long as the caller can `spare`.
        """
        quorum, command = self._quorum, _MARK((self._quorum.state_key, key, *lock_key))
        answers = yield from quorum.poll(command, timeout)
        sure = sum(age >= lasts * 1000 for *_, age in answers) >= quorum.majority
        if not (sure or len(answers) == quorum.size or any(mark for mark, *_ in answers)):
            yield (request := Request(command, None, min(timeout, spare)))
            answers += votes(request.replies)
        pairs = [mark.decode().split(" ", 1) for mark, *_ in answers if mark]
        return Reading(
            sorted(((int(stamp), note) for stamp, note in pairs), reverse=True),
            max(answer[1] for answer in answers),
            any(answer[2] for answer in answers),
        )

    @blocking
    def write(
        self, key: bytes, note: str, lasts: float, stamp: int | None = None, *, wait: bool = False
    ) -> Operation[None]:
        """Set a mark to `stamp`, or each node's time, ahead of this process's later commands.

        A node that misses it is told again. With `wait`, a majority is given time to answer.
        """
        keys = (self._quorum.state_key, key)
        command = _MARK(keys, stamp or "now", note, math.ceil(lasts * 1000))
        yield Request(command, self._quorum.answered, awaited=wait, owed_since=ALWAYS)
