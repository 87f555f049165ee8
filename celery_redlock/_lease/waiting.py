"""Waiting for a lock in the caller's own thread."""

import math
import time
from collections.abc import Callable
from functools import partial

from .._base.chance import dice
from .._base.clock import now, wall
from .._base.errors import ConfigurationError, LockTimeout
from .._base.threads import caller
from .._quorum.locking import Refusal
from .._quorum.owner import Holder
from .hold import Lifetime
from .lease import Lease
from .locker import Locker
from .room import Waiter
from .target import Target

#: A caller that is back this soon for keys that it waited for lines up without an attempt. Now
#: and then it makes one all the same, to find out if the rush is over.
_BUSY, _LONGEST_STREAK = 0.005, 15

#: Makes one attempt, from a place in the line or from none.
Attempt = Callable[[bytes], Lease | Refusal]


def acquire(
    locker: Locker,
    target: Target,
    wait: float | None,
    attempt: Attempt | None = None,
    recheck: float = math.inf,
    lifetime: Lifetime | None = None,
) -> Lease:
    """Wait in this thread for the target. Attempt again at least every `recheck` seconds."""
    began, (keys, busy_until, streak) = now(), locker.busy
    outcome: Lease | Refusal
    if began < busy_until and keys == target.keys and not attempt and (wait is None or wait > 1):
        outcome = Refusal()  # an attempt would only keep the nodes from the next in line
    else:
        outcome, streak = attempt(b"") if attempt else locker.attempt(target, lifetime=lifetime), 0
        if isinstance(outcome, Lease):
            return outcome
    attempt = attempt or partial(locker.attempt, target, b"", lifetime=lifetime)
    end = began + (math.inf if wait is None else wait)
    room = locker.room
    room.refuse_reentry()
    # One who holds a lease goes first. A waiter for several keys may be keeping this key's
    # turn while it waits for that very lease.
    me = caller()
    nested = any(who == me for who, _ in locker.holds.entered.copy())
    waiter = Waiter(target, 0 if nested else wall() - (now() - began))
    try:
        while True:  # in this shape for the reason given in `Fanout.wait`
            if isinstance(outcome, Lease):
                break
            if isinstance(outcome.outage, ConfigurationError):
                raise outcome.outage
            if now() >= end and not locker.is_brief(outcome):
                raise outcome.outage or timeout_error(target, wait or 0, outcome.holder)
            if outcome.outage:
                locker.report(str(outcome.outage), outcome.guarded_for)
                room.leave(waiter)
                time.sleep(outcome.guarded_for if now() >= end else _pause(outcome, end))
            else:
                room.wait(waiter, outcome.key_index, min(end, now() + min(recheck, 3600)))
            outcome = attempt(room.place(waiter))
    except BaseException:
        room.leave(waiter)
        raise
    lasts = _BUSY if waiter.announced and streak < _LONGEST_STREAK else 0
    locker.busy = target.keys, now() + lasts, streak + 1
    return outcome


def timeout_error(target: Target, waited: float, holder: Holder | None) -> LockTimeout:
    """Describe a wait that ran out."""
    held = f"; it is held by {holder}" if holder else ""
    return LockTimeout(f"Gave up on the lock on {target} after {waited:g} s{held}")


def _pause(refusal: Refusal, end: float) -> float:
    pause = min(refusal.guarded_for or math.inf, dice.uniform(0.05, 0.25))
    return max(min(pause, end - now()), 0)
