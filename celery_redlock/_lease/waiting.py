"""Waiting in line for a lock."""

import math
from threading import get_ident

from .._base.chance import dice
from .._base.clock import now, wall
from .._base.errors import ConfigurationError, LockTimeout
from .._base.operations import Operation, Wait, pause
from .._base.threads import caller
from .._quorum.line import HEAD_START
from .._quorum.locking import Refusal
from .._quorum.owner import Holder
from . import transactions
from .in_workflow import TryOnce, Watch
from .lease import Lease
from .locker import Locker
from .reentry import explain_waiting, refuse_own
from .target import Target
from .waiters import Waiter

_WATCH_INTERVAL = 1.0


def acquire(
    locker: Locker,
    target: Target,
    wait: float | None,
    attempt: TryOnce,
    recheck: float = math.inf,
    watch: Watch | None = None,
    began: float = 0.0,
) -> Operation[Lease]:
    """Wait for the target, from when the caller `began`. Try at least every `recheck` seconds."""
    began = began or now()
    outcome = yield from attempt(target, b"")
    if isinstance(outcome, Lease):
        return outcome
    wait = transactions.patience(locker.settings.ttl) if wait is None else wait
    end, waiters = began + (math.inf if wait is None else wait), locker.waiters()
    # One who holds a lease goes first, as does a step. A waiter for several keys may be keeping
    # this key's turn while it waits for that very lease.
    me = caller()
    entered = locker.leases().entered.copy()
    nested = watch is not None or any(who == me for who, _ in entered)
    if me != get_ident() and any((get_ident(), key) in entered for key in target.keys):
        explain_waiting()  # as under `asyncio.run` inside a block
    waiter, lined_up = Waiter(target, wall() - (now() - began) - nested * HEAD_START), False
    watch = watch if wait is None else None
    recheck = min(recheck, _WATCH_INTERVAL) if watch else recheck
    try:
        # Not `while condition`: its jump back can lie outside the `try`.
        while True:
            if isinstance(outcome, Lease):
                return outcome
            over = now() >= end and not locker.is_brief(outcome)
            if lined_up and (over or outcome.outage):
                yield waiters.leave(waiter)
                lined_up = False
            if over or isinstance(outcome.outage, ConfigurationError):
                raise outcome.outage or timeout_error(target, wait or 0, outcome.holder)
            if outcome.outage:
                locker.report(str(outcome.outage), outcome.guarded_for)
                yield pause(outcome.guarded_for if now() >= end else _backoff(outcome, end))
            else:
                if wait is None and outcome.owner:
                    refuse_own(locker, target.rules[outcome.key_index], outcome.owner)
                if watch and lined_up:
                    watch(target.rules[outcome.key_index])
                turn, lined_up = Wait(min(end, now() + recheck)), True
                waiter.wake = turn.finish
                waiters.enter(waiter, outcome.key_index)
                yield turn
                if not turn.done:
                    yield waiters.step_out(waiter)
            outcome = yield from attempt(target, waiters.place(waiter))
    except BaseException:
        if lined_up:
            waiters.leave(waiter)
        raise


def try_acquire(locker: Locker, target: Target) -> Operation[Lease | None]:
    """Take the target if it is free, sitting out only a short restart guard."""
    while not isinstance(outcome := (yield from locker.attempt(target)), Lease):
        if outcome.outage is None:
            return None
        if not locker.is_brief(outcome):
            raise outcome.outage
        yield pause(outcome.guarded_for)
    return outcome


def timeout_error(target: Target, waited: float, holder: Holder | None) -> LockTimeout:
    """Describe a wait that ran out."""
    held = f"; it is held by {holder}" if holder else ""
    return LockTimeout(f"Gave up on the lock on {target} after {waited:g} s{held}")


def _backoff(refusal: Refusal, end: float) -> float:
    return min(refusal.guarded_for or math.inf, dice.uniform(0.05, 0.25), end - now())
