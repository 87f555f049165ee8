"""Ticks: when each periodic entry last ran, and which beat may send it now.

A beat reserves an entry on a majority, which also tells it the last run. It publishes, and only
then records the new run. If it dies in between, the next beat finds the same tick still due.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from .._base.chance import new_name
from .._base.clock import now
from .._base.errors import LockUnavailable
from .._base.operations import Operation
from .._node.request import ALWAYS, Request
from .._node.settings import LOCAL_GUARD
from .votes import Quorum, blocking, commonest, script, votes

_RESERVE = script("reserve_entries")
_RECORD = script("record_runs")

#: The most entries in one command. A node serves nobody else while it runs one.
BATCH = 500
_REFRESH = 3600.0


class Reservation(NamedTuple):
    """The outcome of one attempt on some entries."""

    owner: bytes
    #: The entries that a majority gave to this attempt.
    won: frozenset[bytes]
    #: A publish that begins by then has half the reservation left in which to end.
    start_by: float

    def allows(self, key: bytes) -> bool:
        """Whether this entry's tick may be sent at this very moment."""
        return key in self.won and now() < self.start_by


class Ticks:
    """One beat's side of the protocol. An entry is forgotten `lasts` seconds after its last use."""

    def __init__(self, quorum: Quorum, lasts: float) -> None:
        self._quorum = quorum
        self._lasts = math.ceil(lasts * 1000)
        #: For how many seconds a beat that has died or frozen can keep an entry from the others.
        self.reserves_for = max(LOCAL_GUARD, quorum.settings.timeout)
        #: Reserve this often, if only nothing, to refill a wiped node within its restart guard.
        self.pulse = min(LOCAL_GUARD, quorum.settings.ttl) / 4
        #: Each entry's last run in µs since 1970, as far as this beat knows; 0 if it has none.
        self.last: dict[bytes, int] = {}
        self._births: list[bytes | None] = [None] * quorum.size
        self._refreshed_at = now()

    def follow(self, keys: Collection[bytes]) -> None:
        """Keep track of these entries and of no others."""
        self.last = {key: self.last.get(key, 0) for key in keys}

    @blocking
    def reserve(self, keys: Sequence[bytes]) -> Operation[Reservation]:
        """Try for these entries, and bring `last` up to date. Each must then be `record`ed.

        Raises:
            RedlockError: No majority can vote.
        """
        quorum, owner, began = self._quorum, new_name().encode(), now()
        command = _RESERVE(
            (quorum.state_key, *keys), owner, int(self.reserves_for * 1000), self._lasts
        )
        yield (request := Request(command, self._agreed))
        replies = request.replies
        answers = votes(replies)
        for _, _, _, runs in answers:
            for key, run in zip(keys, runs.split(), strict=True):
                self.last[key] = max(self.last[key], int(run))
        yield from self._refill(replies)
        verdicts = _verdicts(replies)
        if len(verdicts) < quorum.majority:
            yield from self._record(keys, owner)
            if len(answers) < quorum.majority:
                raise quorum.outage(replies)
            raise LockUnavailable("Lock nodes have just started, failed over or lost their data")
        tallies = zip(keys, *verdicts, strict=True)
        won = frozenset(key for key, *said in tallies if said.count(ord("y")) >= quorum.majority)
        return Reservation(owner, won, began + self.reserves_for / 2)

    @blocking
    def record(self, keys: Sequence[bytes], owner: bytes = b"") -> Operation[None]:
        """Write `last` and give the entries up, ahead of this process's later commands.

        This does not wait. A node that misses it is told again.
        """
        return self._record(keys, owner)

    def _record(self, keys: Sequence[bytes], owner: bytes = b"") -> Operation[None]:
        for start in range(0, len(keys), BATCH):
            batch = keys[start : start + BATCH]
            command = _RECORD(batch, owner, self._lasts, *map(self.last.__getitem__, batch))
            yield Request(command, awaited=False, owed_since=ALWAYS)

    def _agreed(self, replies: list[Any]) -> bool:
        return commonest(_verdicts(replies)) >= self._quorum.majority

    def _refill(self, replies: list[Any]) -> Operation[None]:
        """Tell a node that has forgotten all we know, before a beat that knows less asks it."""
        births = [
            reply[0] if type(reply) is list else known
            for reply, known in zip(replies, self._births, strict=True)
        ]
        if births != self._births or now() - self._refreshed_at > _REFRESH:
            self._births, self._refreshed_at = births, now()
            yield from self._record([key for key, run in self.last.items() if run])


def _verdicts(replies: list[Any]) -> list[bytes]:
    """Keep the verdicts of the nodes that are past their restart guard."""
    return [verdicts for _, guard, verdicts, _ in votes(replies) if not guard]
