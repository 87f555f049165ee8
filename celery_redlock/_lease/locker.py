"""A program's use of one set of nodes: its links, its leases and its waiters."""

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from .._base.chance import dice
from .._base.clock import now
from .._base.errors import LockUnavailable
from .._base.forks import PerProcess
from .._base.operations import Operation, pause
from .._base.threads import log
from .._node.settings import LOCAL_GUARD, Settings
from .._quorum.locking import Attempt, Grant, Locking, Refusal
from .._quorum.owner import new_owner
from .._quorum.rules import HOLD, RATE, STEP
from .._quorum.votes import Quorum
from . import loss
from .lease import Lease
from .leases import Leases, Lifetime
from .target import Target, named
from .waiters import Waiters

_SPLIT_VOTE_TRIES = 4
_YEARS = 1e8


class Locker:
    """Takes leases. `Locker.of` gives the one for some settings."""

    _all: ClassVar[weakref.WeakValueDictionary[Settings, Locker]] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, settings: Settings) -> Locker:
        """Return the locker for these settings."""
        return cls._all.get(settings) or cls._all.setdefault(settings, cls(settings))

    @classmethod
    def all(cls) -> list[Locker]:
        """List those that are in use."""
        return [locker for reference in cls._all.valuerefs() if (locker := reference())]

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.quorum = Quorum(settings)
        self.locking = Locking(self.quorum)
        self.leases = PerProcess(partial(Leases, self.quorum, self.locking, self))
        self.waiters = PerProcess(partial(Waiters, self.quorum))
        #: From a user's key or keys, and perhaps a limit, to what an attempt takes.
        self.target: Callable[..., Target] = partial(named, self.quorum.root)
        #: A grant that reaches the ledger within this time leaves the watchdog time to put it back.
        self._stale = settings.refill_time / 2
        self._quiet_until = -math.inf

    def attempt(
        self,
        target: Target,
        place: bytes = b"",
        label: bytes = b"",
        max_hold: float | None = None,
        timeout: float = math.inf,
        lifetime: Lifetime | None = None,
        on_loop: bool = False,
        lead: float | None = None,
    ) -> Operation[Lease | Refusal]:
        """Try to take the target, waiting for nobody.

        The lease does not outlast its `lifetime`. One that is `on_loop` comes with its token.
        Its rates count it at once, or with a `lead` only from `Lease._start` on, which is expected
        after that many seconds.
        """
        leases, locking = self.leases(), self.locking
        slots, tries = (0,) * len(target.keys), 1
        while True:
            owner, lease = new_owner(label or leases.label, target.workflows), None
            attempt = Attempt(owner, target.keys, target.limits, slots, now(), b"", target.terms)
            entry = leases.ledger.add(attempt)
            try:
                draw = on_loop and not target.terms and 1 in target.limits
                outcome = yield from locking.acquire(attempt, place, timeout, lead or 0, draw=draw)
                if isinstance(outcome, Grant):
                    rates = None
                    if outcome.slots != slots or target.terms:
                        attempt.place = place
                        if (starts := attempt.part(RATE, outcome.slots)).keys:
                            rates = leases.ledger.add(starts)
                        draft = entry
                        entry = leases.ledger.add(attempt.part(HOLD + STEP, outcome.slots))
                        draft.close(forget=True)
                    entry.attempt.place = place
                    # Renewal starts last, so whatever is renewed has a thread that can end it.
                    lease = Lease(leases, target, entry, lifetime, on_loop)
                    leases.start()
                    if rates:
                        lease._open.starts_at, lease._open.rates = now() + outcome.delay, rates
                        rates.grant(outcome.valid_until, math.inf)
                    # With only rates it holds nothing that could be lost.
                    valid_until = outcome.valid_until + (0 if entry.attempt.keys else _YEARS)
                    entry.grant(valid_until, now() + max_hold if max_hold else math.inf)
                    refusal, drawn = None, outcome.drawn
                    if now() - attempt.began > self._stale:
                        refusal = yield from self._confirm(attempt, outcome, lease, timeout / 2)
                        drawn = ()  # another may have held the keys since
                    if on_loop and refusal is None and not (yield from lease._draw_token(drawn)):
                        refusal = Refusal(outage=LockUnavailable("No quorum for a fencing token"))
                    if refusal is None:
                        if rates and lead is None:
                            yield from lease._start()
                        elif outcome.delay and not lead:
                            yield pause(outcome.delay)
                        return lease
                    entry.close()
                    yield locking.release(attempt)
                    lease._open.discard()
                    return refusal
            except BaseException:  # interrupted or cancelled: the nodes may have granted
                if not leases.inherited:
                    entry.close()
                    leases.transport.post(locking.release(attempt))
                    if lease is not None:
                        lease._open.discard()
                raise
            entry.close()
            leases.start()  # it also sweeps the nodes
            if outcome.retry_slots is None or tries == _SPLIT_VOTE_TRIES:
                return outcome
            yield pause(dice.random() * tries * (now() - attempt.began))
            slots, tries = outcome.retry_slots, tries + 1

    def _confirm(
        self, attempt: Attempt, grant: Grant, lease: Lease, timeout: float
    ) -> Operation[Refusal | None]:
        """Ask again for a grant that was slow to reach the ledger.

        Until it was there nobody would put it back, and a restart guard may have come and gone.
        """
        entry = lease._entry
        again = yield from self.locking.acquire(attempt, entry.attempt.place, timeout)
        if isinstance(again, Refusal):
            return again
        return None if again.slots == grant.slots and now() < entry.valid_until else Refusal()

    def is_brief(self, refusal: Refusal) -> bool:
        """Whether only the short guard of a fresh local Redis is in the way."""
        return 0 < refusal.guarded_for <= LOCAL_GUARD < self.settings.ttl

    def report(self, outage: str, lasts: float) -> None:
        """Log why callers wait, once for each spell of the restart guard or each TTL."""
        if now() > self._quiet_until:
            self._quiet_until = now() + (lasts + 1 if lasts else self.settings.ttl)
            log.warning("Waiting for locks. %s", outage)

    def close(self) -> None:
        """End this process's threads and close its links, unless someone holds or waits."""
        leases, waiters, patience = self.leases.peek(), self.waiters.peek(), self.settings.timeout
        if (leases and leases.open) or (waiters and waiters.is_waited_on):
            self.quorum.transport().drain()
            return
        if waiters:
            waiters.close()
        if leases:
            leases.stop(3 * patience)
        loss.stop_monitors(patience)
        self.quorum.close()
