"""The waiters of one process.

Only the oldest two for each key stand in the nodes' line, so a wait costs the nodes the same
however many wait behind it, and the second is in place when the first takes its turn.

One thread owns all of this state, and hears of the turns. Callers only leave it messages, so an
interrupt in one of them cannot cost another its place.
"""

import bisect
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from .._base.clock import now
from .._base.operations import Wait
from .._node.request import Request
from .._node.subscription import Subscription
from .._quorum.line import Item, Line, timed_waits, turn_announced, turns_given
from .._quorum.rules import HOLD, RATE
from .._quorum.votes import Quorum
from .target import Target

_IN_LINE = 2
#: A waiter that has been woken this often in vain keeps each key's turn until it has them all.
PASSED_OVER = 2
#: It gives them up after this long, since the holder that it waits for may need one of them. That
#: time then doubles, so that it outlasts any other holder in the end.
KEEPS_FOR = 2.0
_REFRESH = 0.5  # less than a turn lasts, so that a waiter can keep one while it waits for another
_SOON = 0.02
_KEYS_IN_A_BATCH = 250
_serials = count(1)


class Waiter:
    """Someone who waits for a target. `wake` must not block."""

    def __init__(
        self, target: Target, since: float, wake: Callable[[], object] = lambda: None
    ) -> None:
        self.target, self.wake = target, wake
        self.since, self.serial = int(since * 1e6), next(_serials)
        self.wakes = 0
        #: Told the index of the key for which it gives up its other turns. It must not block.
        self.held_back: Callable[[int], object] = lambda _: None
        #: For each key that it is in line for, the nodes that have given it the turn.
        self.turns: dict[bytes, set[int]] = {}
        #: For how long it may keep turns, and once it has one, until when.
        self.keeps_for, self.keeps_until = KEEPS_FOR, 0.0

    def __lt__(self, other: Waiter) -> bool:
        return (self.since, self.serial) < (other.since, other.serial)

    def item(self, key: bytes) -> Item:
        """Describe it for the line of `key`."""
        return key, self.serial, self.since, self.target.limits[self.target.keys.index(key)]


class Waiters(Subscription):
    """Wakes each waiter when a majority of nodes has given it the turn. No method blocks."""

    def __init__(self, quorum: Quorum) -> None:
        self._line, self._majority = Line(quorum), quorum.majority
        super().__init__(quorum.settings, "waiters", [self._line.channel])
        self._commands = quorum.transport()
        self._inbox: deque[tuple[Callable[[], None], Wait]] = deque()
        self._queues: dict[bytes, list[Waiter]] = {}
        self._present: dict[int, Waiter] = {}
        #: When to ask early for a key: time will free it, or only some nodes have given its turn.
        self._timers: dict[bytes, float] = {}
        self._refresh_due = 0.0

    @property
    def is_waited_on(self) -> bool:
        """Whether anyone is in line."""
        return bool(self._present)

    def place(self, waiter: Waiter) -> bytes:
        """Name the waiter for its attempt, so that it may use its turn."""
        return self._line.place(waiter.serial)

    def enter(self, waiter: Waiter, key_index: int) -> Wait:
        """Wait for the key that was refused. A waiter that is woken has stepped out."""
        return self._submit(partial(self._enter, waiter, key_index))

    def step_out(self, waiter: Waiter) -> Wait:
        """Stop listening for its turn, but keep its place for an attempt."""
        return self._submit(partial(self._step_out, waiter))

    def leave(self, waiter: Waiter) -> Wait:
        """Stop waiting, and pass on any turn that the waiter has not used."""
        return self._submit(partial(self._leave, waiter))

    def _submit(self, action: Callable[[], None]) -> Wait:
        self._inbox.append((action, done := Wait()))
        self.start()
        self.wake()
        return done

    # The rest runs in the thread.

    def _is_needed(self) -> bool:
        return bool(self._present or self._inbox)

    def _work(self) -> float:
        while self._inbox:
            action, done = self._inbox.popleft()
            try:
                action()
            finally:
                done.finish()
        moment = now()
        if moment >= self._refresh_due:
            self._refresh_due = moment + _REFRESH
            self._timers.clear()
            self._refresh(list(self._queues))
        elif due := [key for key, at in self._timers.items() if at <= moment]:
            self._timers = {key: at for key, at in self._timers.items() if at > moment}
            self._refresh(due)
        return min([self._refresh_due, *self._timers.values()]) - moment

    def _ask_in(self, key: bytes, seconds: float) -> None:
        if seconds < _REFRESH:
            self._timers[key] = min(self._timers.get(key, math.inf), now() + seconds)

    def _enter(self, waiter: Waiter, key_index: int) -> None:
        target, had = waiter.target, waiter.turns
        keys = {target.keys[key_index]}
        refused = target.rules[key_index].kind
        if waiter.wakes >= PASSED_OVER and refused == HOLD:
            pairs = zip(target.keys, target.rules, strict=True)
            keys.update(key for key, r in pairs if r.kind == RATE or (r.kind == HOLD and r.name))
        if others := list(had.keys() - keys):
            self._tell(self._line.leave(others, waiter.serial))
        waiter.turns, waiter.keeps_until = {key: set() for key in keys}, 0.0
        self._present[waiter.serial] = waiter
        for key in keys:
            queue = self._queues.setdefault(key, [])
            position = bisect.bisect(queue, waiter)
            queue.insert(position, waiter)
            if position < _IN_LINE:
                self._tell(self._line.join([waiter.item(key)]))
                for displaced in queue[_IN_LINE : _IN_LINE + 1]:
                    displaced.turns[key].clear()
                    self._tell(self._line.leave([key], displaced.serial))
            elif key in had:
                self._tell(self._line.leave([key], waiter.serial))
        if refused == RATE:
            self._ask_in(target.keys[key_index], 0.0)

    def _step_out(self, waiter: Waiter) -> None:
        if self._present.pop(waiter.serial, None) is None:
            return
        for key in waiter.turns:
            queue = self._queues[key]
            position = bisect.bisect_left(queue, waiter)
            del queue[position]
            if position < _IN_LINE <= len(queue):
                self._tell(self._line.join([queue[_IN_LINE - 1].item(key)]))
            if not queue:
                del self._queues[key]
            elif waiter.target.rules[waiter.target.keys.index(key)].kind == RATE:
                self._ask_in(key, 0.001)

    def _leave(self, waiter: Waiter) -> None:
        if waiter.turns:
            self._tell(self._line.leave(list(waiter.turns), waiter.serial))
        self._step_out(waiter)
        waiter.turns = {}

    def _tell(self, request: Request) -> None:
        self._commands.wait(request)

    def _refresh(self, keys: list[bytes]) -> None:
        """Keep the places alive, and find the turns that no message has told of."""
        for start in range(0, len(keys), _KEYS_IN_A_BATCH):
            items = []
            for key in keys[start : start + _KEYS_IN_A_BATCH]:
                for waiter in self._queues.get(key, [])[:_IN_LINE]:
                    waiter.turns[key].clear()
                    items.append(waiter.item(key))
            if items:
                request = self._line.join(items, awaited=True)
                request.wake = partial(self._submit, partial(self._on_refreshed, items, request))
                self._commands.post(request)

    def _on_refreshed(self, items: Sequence[Item], request: Request) -> None:
        request.wake = None
        for turn in turns_given(items, request.replies):
            self._on_turn(*turn)
        for serial, key, seconds in timed_waits(items, request.replies):
            self._ask_in(key, seconds)
            waiter = self._present.get(serial)
            if waiter and seconds > _SOON and key in waiter.turns and len(waiter.turns) > 1:
                # It keeps no other key's turn while a rate or a pause holds it back. Nor while a
                # workflow does, whose steps may need those keys.
                self._wait_only_for(waiter, key)
                waiter.held_back(waiter.target.keys.index(key))
        for _, serial, *_ in items:
            if (waiter := self._present.get(serial)) and len(waiter.turns) > 1:
                self._limit_keeping(waiter)

    def _limit_keeping(self, waiter: Waiter) -> None:
        lacking = [key for key, nodes in waiter.turns.items() if len(nodes) < self._majority]
        if 0 < len(lacking) < len(waiter.turns):
            waiter.keeps_until = waiter.keeps_until or now() + waiter.keeps_for
            if now() >= waiter.keeps_until:
                waiter.keeps_for *= 2
                self._wait_only_for(waiter, lacking[0])

    def _wait_only_for(self, waiter: Waiter, key: bytes) -> None:
        wakes, waiter.wakes = waiter.wakes, 0
        self._step_out(waiter)
        self._enter(waiter, waiter.target.keys.index(key))
        waiter.wakes = wakes

    def _on_message(self, node: int, _channel: bytes, message: bytes) -> None:
        node, serial, key = turn_announced(node, message)
        # If the other nodes chose someone else, asking again settles it by age.
        if self._on_turn(node, serial, key):
            self._ask_in(key, _SOON)

    def _on_subscribed(self, _node: int) -> None:
        self._refresh_due = 0.0  # while nobody listened, the node took our waiters for dead

    def _on_turn(self, node: int, serial: int, key: bytes) -> bool:
        """Count one node's vote. Say whether the waiter needs more."""
        waiter = self._present.get(serial)
        if waiter is None or key not in waiter.turns:
            return False
        waiter.turns[key].add(node)
        if min(map(len, waiter.turns.values())) < self._majority:
            return True
        waiter.wakes += 1
        self._timers.pop(key, None)
        waiter.wake()
        self._step_out(waiter)
        return False
