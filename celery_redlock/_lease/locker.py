"""A process's use of one set of nodes: its links, its ledger and its waiters."""

import math
import os
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from typing import ClassVar, NamedTuple

from .._base.clock import now, wall
from .._base.errors import ConfigurationError, LockTimeout
from .._base.threads import log, outlive, spawn
from .._node.fanout import Fanout
from .._node.settings import LOCAL_GUARD, Settings
from .._quorum.locking import Bid, Grant, Holder, Locking, Refusal, dice, new_owner
from .._quorum.votes import Quorum
from . import supervisor
from .lease import Lease
from .ledger import Entry, Ledger
from .room import Room, Waiter
from .watchdog import Watchdog

LONGEST_KEY = 1024
MOST_KEYS = 100
MOST_HOLDERS = 1000
_SPLIT_VOTE_TRIES = 4


class Target(NamedTuple):
    """What to lock."""

    #: The user's keys.
    names: tuple[str, ...]
    #: Their Redis keys, then any that the library takes with them.
    keys: tuple[bytes, ...]
    limits: tuple[int, ...]
    #: If set, the last key is neither renewed nor released, and lasts this many seconds.
    linger: float = 0.0

    def __str__(self) -> str:
        return ", ".join(map(repr, self.names))

    def also(self, key: bytes, limit: int = 1, linger: float = 0.0) -> "Target":
        """Add a key of the library's own."""
        return Target(self.names, (*self.keys, key), (*self.limits, limit), linger)


class Locker:
    """Takes and releases leases. `Locker.of` gives the one for some settings."""

    _all: ClassVar["weakref.WeakValueDictionary[Settings, Locker]"] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, settings: Settings) -> "Locker":
        """Return the process's locker for these settings."""
        return cls._all.get(settings) or cls._all.setdefault(settings, cls(settings))

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.quorum = Quorum(Fanout(settings))
        self.locking = Locking(self.quorum)
        self._lock_prefix = settings.root + b"lock:"
        self._reset()

    def _reset(self) -> None:
        self.__dict__.pop("room", None)
        self._mutex = threading.Lock()
        self._ledger: Ledger | None = None
        self._label = Holder.label()
        self._used_at = self._quiet_until = -math.inf
        self._watching = False
        #: The leases that `lock()` may enter again, by `caller()` and Redis key.
        self.entered: dict[tuple[Hashable, bytes], Lease] = {}

    @cached_property
    def room(self) -> Room:
        """Where this process's waiters wait."""
        return Room(self.quorum)

    def target(self, names: str | Iterable[str], limit: int = 1) -> Target:
        """Check the user's keys, and name them as the nodes do."""
        if isinstance(names, str):
            return Target((names,), (self._key(names),), (limit,))
        if not isinstance(names, list | tuple | set | frozenset):
            raise ConfigurationError(f"A lock key must be a string, not {type(names).__name__}")
        if not 0 < len(names) <= MOST_KEYS:
            raise ConfigurationError(f"A lock takes 1 to {MOST_KEYS} keys, not {len(names)}")
        named = {self._key(name): name for name in names}
        return Target(tuple(named.values()), tuple(named), (limit,) * len(named))

    def attempt(
        self, target: Target, label: bytes = b"", place: bytes = b"", max_hold: float | None = None
    ) -> Lease | Refusal:
        """Try to take the target, waiting for nobody."""
        ledger = self._ledger or self.ledger()
        slots = (0,) * len(target.keys)
        tries = 0
        while True:
            tries += 1
            self._used_at = began = now()
            bid = Bid(new_owner(label or self._label), target.keys, target.limits, slots, began)
            entry = ledger.enter(bid)
            try:
                outcome = self.locking.acquire(bid, place, target.linger)
                if isinstance(outcome, Grant):
                    if outcome.slots != slots or target.linger:
                        entry = self._amend(entry, outcome.slots, bool(target.linger))
                    entry.grant(outcome.valid_until, max_hold)
                    return Lease(self, target, entry)
            except BaseException:  # a time limit or Ctrl-C: the nodes may have granted
                self.release(entry, wait=False)
                raise
            finally:
                if not self._watching:
                    self._watch()
            ledger.strike(entry)
            if outcome.retry_slots is None or tries == _SPLIT_VOTE_TRIES:
                return outcome
            slots = outcome.retry_slots
            time.sleep(dice.random() * tries * (now() - began))

    def acquire(
        self,
        target: Target,
        wait: float | None,
        attempt: Callable[[bytes], Lease | Refusal] | None = None,
        recheck: float = math.inf,
    ) -> Lease:
        """Wait in this thread for the target. Attempt again at least every `recheck` seconds."""
        began = now()
        outcome = attempt(b"") if attempt else self.attempt(target)
        if isinstance(outcome, Lease):
            return outcome
        attempt = attempt or partial(self.attempt, target, b"")
        end = began + (math.inf if wait is None else wait)
        room, gate = self.room, threading.Lock()
        # One who holds a lease goes first. A waiter for several keys may be keeping this key's
        # turn while it waits for that very lease.
        me = caller()
        nested = any(who == me for who, _ in self.entered.copy())
        waiter = Waiter(target, 0 if nested else wall() - (now() - began), gate.release)
        try:
            while isinstance(outcome, Refusal):
                if isinstance(outcome.outage, ConfigurationError):
                    raise outcome.outage
                if now() >= end and not self.is_brief(outcome):
                    raise outcome.outage or timeout_error(target, wait or 0, outcome.holder)
                if outcome.outage:
                    self.report(str(outcome.outage), outcome.guarded_for)
                    room.leave(waiter)
                    time.sleep(outcome.guarded_for if now() >= end else self._pause(outcome, end))
                else:
                    gate.acquire(blocking=False)
                    room.enter(waiter, outcome.key_index)
                    if not gate.acquire(timeout=max(min(end - now(), recheck, 3600), 0)):
                        room.step_out(waiter)
                outcome = attempt(room.place(waiter))
        except BaseException:
            room.leave(waiter)
            raise
        return outcome

    def release(self, entry: Entry, *, wait: bool) -> None:
        """Stop renewing a lease, then give it up."""
        (self._ledger or self.ledger()).strike(entry)
        self.locking.release(entry.bid, wait=wait)

    def bids_of(self, pid: int) -> list[Bid]:
        """List the live leases of this process, or of another of the same worker."""
        if pid == os.getpid():  # closing a second handle on our own file would drop its lock
            return [entry.bid for entry in self.ledger().live()]
        bids = []
        for path in supervisor.folder.glob(f"{pid}-*.ledger") if supervisor.folder else ():
            with suppress(FileNotFoundError):
                bids += [entry.bid for entry in Ledger.attach(path).live()]
        return bids

    def is_brief(self, refusal: Refusal) -> bool:
        """Whether only the short guard of a fresh local Redis is in the way."""
        return 0 < refusal.guarded_for <= LOCAL_GUARD < self.settings.ttl

    def report(self, outage: str, lasts: float) -> None:
        """Log why callers wait, once for each spell of the restart guard or each TTL."""
        if now() > self._quiet_until:
            self._quiet_until = now() + (lasts + 1 if lasts else self.settings.ttl)
            log.warning("Waiting for locks. %s", outage)

    def ledger(self) -> Ledger:
        """Return this process's ledger, made at first use."""
        if self._ledger is None:
            with self._mutex:
                self._ledger = self._ledger or self._new_ledger()
        return self._ledger

    def join_watchdog(self) -> None:
        """Make sure of a ledger in the worker's folder, even if locks were used earlier."""
        ledger = self.ledger()
        if ledger.unattended_for() == math.inf:
            self._retainer = self._new_ledger()
            if not any(ledger.live()):
                self._ledger, self._watching = self._retainer, False

    def _new_ledger(self) -> Ledger:
        if supervisor.folder is not None and not self.settings.in_memory:
            try:
                return Ledger.create(supervisor.folder, self.settings)
            except (OSError, pickle.PicklingError, AttributeError, TypeError) as error:
                log.warning("The worker's watchdog is out of reach; using a thread: %s", error)
        return Ledger.private()

    def _key(self, name: object) -> bytes:
        if not isinstance(name, str) or not name:
            what = "empty" if name == "" else type(name).__name__
            raise ConfigurationError(f"A lock key must be a string with some text, not {what}")
        key = name[: LONGEST_KEY + 1].encode(errors="surrogatepass")
        if len(key) > LONGEST_KEY:
            raise ConfigurationError(f"A lock key may have at most {LONGEST_KEY} bytes")
        return self._lock_prefix + key

    def _amend(self, entry: Entry, slots: tuple[int, ...], lingers: bool) -> Entry:
        owner, keys, limits, _, began = entry.bid
        kept = slice(len(keys) - lingers)
        amended = self.ledger().enter(Bid(owner, keys[kept], limits[kept], slots[kept], began))
        self.ledger().strike(entry, forget=True)
        return amended

    def _pause(self, refusal: Refusal, end: float) -> float:
        pause = min(refusal.guarded_for or math.inf, dice.uniform(0.05, 0.25))
        return max(min(pause, end - now()), 0)

    def _watch(self) -> None:
        with self._mutex:
            if not self._watching:
                spawn(self._run_watchdog, self._ledger)
                self._watching = True

    def _run_watchdog(self, ledger: Ledger) -> None:
        """Renew in this process: outside a worker, or while its watchdog process is missing."""
        settings = self.settings
        watchdog = Watchdog(self.quorum, ledger.live)
        while ledger is self._ledger:  # a greenlet outlives a fork
            if ledger.unattended_for() > min(settings.ttl / 6, LOCAL_GUARD / 2):
                outlive(watchdog.step)
            time.sleep(settings.tick)
            if now() - self._used_at > settings.ttl:
                with self._mutex:
                    # Cleared before the look, so a lease granted meanwhile starts a new thread.
                    self._watching = False
                    if not any(ledger.live()):
                        return
                    self._watching, self._used_at = True, now()


def caller() -> Hashable:
    """Name the running thread, greenlet or asyncio task."""
    if (asyncio := sys.modules.get("asyncio")) and asyncio._get_running_loop():
        with suppress(RuntimeError):
            if task := asyncio.current_task():
                return task  # type: ignore[no-any-return]
    greenlet = sys.modules.get("greenlet")
    if greenlet and (current := greenlet.getcurrent()).parent is not None:
        return current  # type: ignore[no-any-return]
    return threading.get_ident()


def timeout_error(target: Target, waited: float, holder: Holder | None) -> LockTimeout:
    """Describe a wait that ran out."""
    held = f"; it is held by {holder}" if holder else ""
    return LockTimeout(f"Gave up on the lock on {target} after {waited:g} s{held}")


def _after_fork() -> None:
    for locker in list(Locker._all.values()):
        locker._reset()


os.register_at_fork(after_in_child=_after_fork)
