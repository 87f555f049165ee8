"""The waiters of one process.

Only the oldest two for each key stand in Redis's line, so a wait costs the nodes the same
however many wait behind it, and the second is in place when the first takes its turn.
"""

import bisect
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import count, filterfalse

from .._base.clock import now
from .._base.errors import LockUnavailable
from .._base.threads import native, outlive, spawn
from .._node.fanout import Fanout
from .._quorum.line import Item, Line, Wakeup
from .._quorum.votes import Quorum
from .target import Target

_IN_LINE = 2
_PASSED_OVER = 2
_REFRESH = 0.5  # less than a turn lasts, so that a waiter can keep one while it waits for another
_SOON = 0.02
_BATCH = 500
_LONGEST_HELD = 1.0  # another thread would have let go of a mutex by then
_serials = count(1)


class Waiter:
    """Someone who waits for a target.

    `wake` is called under the room's mutex, so it must not block. If it returns False, the waiter
    cannot run just now: its turn goes to another room, and its keys pause here until `resume`.
    """

    def __init__(
        self, target: Target, since: float, wake: Callable[[], bool | None] = lambda: None
    ) -> None:
        self.target, self.wake = target, wake
        self.since, self.serial = int(since * 1e6), next(_serials)
        self.wakes = 0
        #: Whether its last turn was announced, as against found by asking.
        self.announced = False
        #: For each key that it is in line for, the nodes that have given it the turn.
        self.turns: dict[bytes, set[int]] = {}
        #: Locked while its thread is in `Room.wait`. None if no thread waits for it.
        self.attended: threading.Lock | None = None

    def __lt__(self, other: "Waiter") -> bool:
        return (self.since, self.serial) < (other.since, other.serial)

    def item(self, key: bytes) -> Item:
        """Describe it for the line of `key`."""
        return key, self.serial, self.since, self.target.limits[self.target.keys.index(key)]


class Room:
    """Wakes each waiter when a majority of nodes has given it the turn."""

    def __init__(self, quorum: Quorum, *, listens: bool) -> None:
        """Unless the room's own thread `listens` for turns, its waiters' threads must `wait`."""
        self._quorum, self._listens = quorum, listens
        self._line = Line(quorum, self._on_turn, self._hurry)
        #: Turns are heard under the subscription's mutex, so never ping or listen under this one.
        self._mutex = threading.Lock()
        #: The room's thread sleeps on this unless it listens.
        self._rest = threading.Lock()
        self._queues: dict[bytes, list[Waiter]] = {}
        self._present: dict[int, Waiter] = {}
        self._paused: dict[bytes, Waiter] = {}
        self._partial: set[bytes] = set()
        self._pace = _REFRESH
        self._due = self._partial_due = self._used_at = 0.0
        self._running = False

    def place(self, waiter: Waiter) -> bytes:
        """Name the waiter for its attempt, so that it may use its turn."""
        return self._line.place(waiter.serial)

    def refuse_reentry(self) -> None:
        """Raise if the caller has interrupted its own thread under a mutex that waiting needs."""
        for mutex in (self._mutex, *self._line.mutexes()):
            if mutex.locked() and _has_interrupted():
                end = now() + _LONGEST_HELD
                while mutex.locked():
                    if now() > end:
                        raise LockUnavailable(
                            "A signal handler or finalizer cannot wait for a lock just now: "
                            "it has interrupted its own thread's use of the lock nodes"
                        )
                    time.sleep(0.001)

    def cut_off_for(self) -> float:
        """Say for how long no majority of nodes has answered this room."""
        return now() - self._line.silent_since if self._present else 0.0

    def has_queue(self, key: bytes) -> bool:
        """Say whether anyone here waits for the key."""
        return key in self._queues

    def enter(self, waiter: Waiter, key_index: int) -> None:
        """Wait for the key that was refused. A waiter that is woken has left the room."""
        target = waiter.target
        # One that is passed over while it goes from key to key starts to keep its turns.
        keys = {target.keys[key_index]}
        if waiter.wakes >= _PASSED_OVER:
            keys.update(target.keys[: len(target.names)], target.keys[-1:] if target.linger else ())
        if not self._running:
            self._line.ping()  # first, so that a waiter who listens knows that links are coming
        with self._mutex:
            self._admit(waiter, keys)

    def wait(self, waiter: Waiter, key_index: int, until: float) -> None:
        """Enter, and stay until woken or until that moment.

        The caller hears of its turn itself, which spares each hand-off a change of thread.
        """
        waiter.wake = wakeup = Wakeup()
        # No interrupt can keep a native lock from being released, as it can a `finally`.
        waiter.attended = attended = native("_thread", "allocate_lock")()
        with attended:
            self.enter(waiter, key_index)
            self._line.listen_for(wakeup, until)
            self.step_out(waiter)

    def leave(self, waiter: Waiter) -> None:
        """Stop waiting, and pass on any turn that the waiter has not used."""
        with self._mutex:
            self._leave(waiter)

    def step_out(self, waiter: Waiter) -> None:
        """Leave the room, as if woken, to make an attempt out of turn."""
        with self._mutex:
            if waiter.serial in self._present:
                self._remove(waiter)

    def resume(self, waiter: Waiter) -> None:
        """Line up again for the keys that paused for this waiter."""
        for key in waiter.target.keys:
            with self._mutex:
                if self._paused.get(key) is waiter:
                    del self._paused[key]
                    if heads := self._heads(key):
                        self._line.join(heads)

    def resume_all(self) -> None:
        """Forget every pause, as those who caused them will not report back."""
        with self._mutex:
            self._paused.clear()

    def _leave(self, waiter: Waiter) -> None:
        if waiter.turns:
            self._line.leave(list(waiter.turns), waiter.serial)
        if waiter.serial in self._present:
            self._remove(waiter)
        waiter.turns = {}

    def _drop_abandoned(self) -> None:
        """Take out the waiters whose threads an interrupt kept from leaving."""
        with self._mutex:
            for waiter in list(filter(_is_abandoned, self._present.values())):
                self._leave(waiter)

    def _admit(self, waiter: Waiter, keys: set[bytes]) -> None:
        had = waiter.turns
        if others := list(had.keys() - keys):
            self._line.leave(others, waiter.serial)
        waiter.turns = {key: set() for key in keys}
        self._present[waiter.serial] = waiter
        for key in keys:
            queue = self._queues.setdefault(key, [])
            position = bisect.bisect(queue, waiter)
            queue.insert(position, waiter)
            if position < _IN_LINE and key not in self._paused:
                self._line.join([waiter.item(key)])
                for displaced in queue[_IN_LINE : _IN_LINE + 1]:
                    displaced.turns[key].clear()
                    self._line.leave([key], displaced.serial)
            elif key in had:
                self._line.leave([key], waiter.serial)
        if linger := waiter.target.linger:  # that key expires, and no release announces it
            self._pace = min(self._pace, max(linger / 20, _SOON))
        if len(self._present) == 1:
            self._line.silent_since = math.inf
        self._used_at = now()
        if not self._running:
            spawn(self._run, os.getpid())
            self._running = True

    def _pause(self, waiter: Waiter) -> None:
        for key in waiter.turns:
            self._paused[key] = waiter
            # Youngest first, so that the turn is not offered to this room again.
            for head in reversed(self._queues[key][:_IN_LINE]):
                self._line.leave([key], head.serial)

    def _heads(self, key: bytes) -> list[Item]:
        """List who stands in the line for `key`, and forget their turns until told anew."""
        heads = self._queues.get(key, [])[:_IN_LINE]
        for waiter in heads:
            waiter.turns[key].clear()
        return [waiter.item(key) for waiter in heads]

    def _remove(self, waiter: Waiter) -> None:
        """Take the waiter out. If an interrupt lands in here, its own thread does it again."""
        for key in waiter.turns:
            queue = self._queues.get(key, [])
            position = bisect.bisect_left(queue, waiter)
            if queue[position : position + 1] == [waiter]:
                del queue[position]
                if position < _IN_LINE <= len(queue) and key not in self._paused:
                    self._line.join([queue[_IN_LINE - 1].item(key)])
            if not queue:
                self._queues.pop(key, None)
        del self._present[waiter.serial]

    def _on_turn(self, node: int, serial: int, key: bytes, *, announced: bool = True) -> None:
        with self._mutex:
            waiter = self._present.get(serial)
            if waiter is None or key not in waiter.turns or key in self._paused:
                return
            waiter.turns[key].add(node)
            if min(map(len, waiter.turns.values())) >= self._quorum.majority:
                waiter.wakes, waiter.announced = waiter.wakes + 1, announced
                if waiter.wake() is False:
                    self._pause(waiter)
                self._remove(waiter)
                self._partial.discard(key)
            elif announced:
                # If the other nodes chose someone else, asking again settles it by age.
                if not self._partial:
                    self._partial_due = now() + _SOON
                self._partial.add(key)

    def _hurry(self) -> None:
        # While nobody was subscribed, the nodes took this room's waiters for dead.
        self._due = 0.0
        with suppress(RuntimeError):
            self._rest.release()

    def _run(self, pid: int) -> None:
        while pid == os.getpid():  # a greenlet outlives a fork
            outlive(self._step)
            with self._mutex:
                if self._present:
                    self._used_at = now()
                    continue
                self._pace = _REFRESH
                if now() - self._used_at > self._quorum.settings.ttl:
                    self._running = False
                    return

    def _step(self) -> None:
        moment = now()
        if moment >= self._due:
            self._due = moment + self._pace
            self._line.ping()
            if not self._listens:
                self._drop_abandoned()
            self._refresh(list(self._queues))
        elif self._partial and moment >= self._partial_due:
            self._refresh(list(self._partial))
        pause = _SOON if moment - self._used_at < _REFRESH else _REFRESH / 5
        if self._listens:
            self._line.listen(pause)
        else:
            self._rest.acquire(timeout=pause)

    def _refresh(self, keys: list[bytes]) -> None:
        self._partial.clear()
        for start in range(0, len(keys), _BATCH // _IN_LINE):
            with self._mutex:
                batch = filterfalse(self._paused.get, keys[start : start + _BATCH // _IN_LINE])
                items = [item for key in batch for item in self._heads(key)]
                # Sent under the mutex, so it cannot put back a waiter that has left since.
                turns = self._line.refresh(items) if items else list
            for turn in turns():
                self._on_turn(*turn, announced=False)


def _is_abandoned(waiter: Waiter) -> bool:
    return waiter.attended is not None and not waiter.attended.locked()


def _has_interrupted() -> bool:
    """Say whether the caller of a room's method is itself inside a room or a fan-out."""
    frames = traceback.walk_stack(sys._getframe(2))
    return any(
        frame.f_globals.get("__name__") in (__name__, Fanout.__module__) for frame, _ in frames
    )
