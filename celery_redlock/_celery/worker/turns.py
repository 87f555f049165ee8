"""Which backlogs' keys are free. Each backlog stands in its key's line as one waiter."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

from ..._base.chance import dice
from ..._base.clock import now
from ..._quorum.backlog_line import BacklogLine, Listener
from ..backlog.entry import Line
from ..calls.options import is_locked
from ..context import Context
from ..run import workflow_entry
from .background import Background

#: A queue, and a key as its backlog names it.
type Turn = tuple[str, str]

#: A turn that nobody has used by then goes to the next in line.
_FRESH = 0.02
#: With this many keys that are free, a survey waits for slots instead of finding more.
_ENOUGH = 1000
_UNHEARD_SURVEY = 0.5


def _is_users(task: Any) -> bool:
    return is_locked(task) and task.name != workflow_entry.NAME


class Turns:
    """Runs in the background thread. A release is announced, and a survey finds all the rest.

    So the survey is what outlives a lost announcement, a dead holder and a wiped node.
    """

    def __init__(self, context: Context, background: Background) -> None:
        self._background, self._quorum = background, context.locker.quorum
        self._line = BacklogLine(self._quorum)
        self._period = context.locker.settings.ttl / 3
        #: By queue, the channel on which its turns are announced.
        self.channels: dict[str, bytes] = {}
        self._listener: Listener | None = None
        #: Keys that were free when last seen, in the order in which they get slots.
        self._ready: dict[Turn, None] = {}
        #: Those of them whose turn is still theirs, with its time.
        self._fresh: dict[Turn, float] = {}
        self._partial: dict[Turn, set[int]] = {}
        self._joining: dict[Turn, Line | None] = {}
        self._timers: list[tuple[float, Turn]] = []
        self._due: dict[Turn, float] = {}
        self._survey: Iterator[None] | None = None
        self._surveyed_at = -math.inf
        self._troubled = False
        changeable = any(t._options.calls_user for t in context.app.tasks.values() if _is_users(t))
        self._most_asked_again = 20 if changeable else 0
        #: Says whether one of the key's waiters is on its way to the lock from here.
        self.is_trying: Callable[[Turn], bool] = lambda _: False

    def __bool__(self) -> bool:
        return bool(self._ready)

    def follow(self, queues: Collection[str]) -> None:
        """Serve the backlogs of these queues, and of no others."""
        if self.channels.keys() == set(queues):
            return
        channels = {queue: self._channel(queue) for queue in queues}
        if self._listener:
            self._listener.close()
        self.channels, self._listener, self._survey = channels, None, None
        self._ready, self._fresh = {t: None for t in self._ready if t[0] in channels}, {}
        if channels:
            names = {channel: queue for queue, channel in channels.items()}
            self._listener = Listener(
                self._quorum, names, partial(self._announced, names), self._resurvey
            )
        self._resurvey()

    def join(self, turn: Turn, line: Line | None) -> None:
        """Line up for the key on behalf of these waiters, or leave its line if there are none."""
        self._joining[turn] = line

    def visit(self, turn: Turn, after: float = 0.0) -> None:
        """Read the key's backlog and join, after that many seconds."""
        if (moment := now() + after) < self._due.get(turn, math.inf):
            self._due[turn] = moment
            heapq.heappush(self._timers, (moment, turn))

    def pop(self) -> Turn | None:
        """Return the next key that has its turn."""
        while self._ready:
            turn = next(iter(self._ready))
            if turn not in self._fresh:  # another worker may have used it since
                self._ask(self._read([turn]))
            self._ready.pop(turn, None)
            if self._fresh.pop(turn, None):
                return turn
        return None

    def pass_on(self, queue: str, keys: list[str]) -> None:
        """Give these keys' turns to the next in line."""
        self._line.pass_on(self._channel(queue), keys)

    def step(self) -> float:
        """Do what is due, and say in how many seconds there is more."""
        try:
            due = []
            while self._timers and self._timers[0][0] <= now():
                moment, turn = heapq.heappop(self._timers)
                if self._due.get(turn) == moment:
                    del self._due[turn]
                    self._partial.pop(turn, None)
                    due.append(turn)
            self._joining |= self._read(due)
            joining, self._joining = self._joining, {}
            self._ask(joining)
            self._pass_on()
            self._survey_a_page()
        except Exception:
            self._troubled, self._survey, self._surveyed_at = True, None, now()
            raise
        moments = [self._timers[0][0] if self._timers else math.inf]
        moments.append(next(iter(self._fresh.values()), math.inf) + _FRESH)
        surveying = self._survey is not None and len(self._ready) < _ENOUGH
        return 0.0 if surveying or self._joining else min(moments) - now()

    def _channel(self, queue: str) -> bytes:
        return self.channels.get(queue) or self._line.channel(
            f"{self._background.store.identity} {queue}"
        )

    def _read(self, turns: Iterable[Turn]) -> dict[Turn, Line | None]:
        by_queue, found = defaultdict(list), dict[Turn, Line | None]()
        for queue, key in turns:
            by_queue[queue].append(key)
        for queue, keys in by_queue.items():
            for batch in itertools.batched(keys, _ENOUGH, strict=False):
                lines = self._background.backlog(queue).lines(batch)
                found |= {(queue, key): line for key, line in zip(batch, lines, strict=True)}
        return found

    def _ask(self, lines: dict[Turn, Line | None]) -> None:
        empty = [turn for turn, line in lines.items() if line is None]
        for queue, key in empty:
            self._line.leave(self._channel(queue), key)
        by_queue = defaultdict(list)
        # Whoever has stored a waiter meanwhile may have joined before we left.
        for (queue, key), line in (lines | self._read(empty)).items():
            if line is not None:
                by_queue[queue].append((key, line.since, line.limit))
        for queue, items in by_queue.items():
            for (key, *_), pause in zip(
                items, self._line.join(self._channel(queue), items), strict=True
            ):
                if not pause:
                    self._grant((queue, key))
                elif pause < self._period and queue in self.channels:  # no release will announce it
                    self.visit((queue, key), pause)

    def _grant(self, turn: Turn) -> None:
        if turn[0] in self.channels and not self.is_trying(turn):
            self._ready[turn] = None
            self._fresh.pop(turn, None)
            self._fresh[turn] = now()

    def _pass_on(self) -> None:
        by_queue, stale = defaultdict(list), now() - _FRESH
        for (queue, key), moment in list(self._fresh.items()):
            if moment > stale:
                break
            del self._fresh[queue, key]
            by_queue[queue].append(key)
        for queue, keys in by_queue.items():
            self.pass_on(queue, keys)

    def _survey_a_page(self) -> None:
        heard = self._listener is not None and self._listener.is_subscribed and not self._troubled
        pause = self._period if heard else min(_UNHEARD_SURVEY, self._period)
        if self._survey is None and now() >= self._surveyed_at + pause:
            self._survey, self._surveyed_at = self._pages(), now()
        if self._survey is not None and len(self._ready) < _ENOUGH:
            if next(self._survey, True):
                self._survey, self._troubled = None, False

    def _pages(self) -> Iterator[None]:
        rated: list[Turn] = []
        for queue in self.channels:
            self._background.backlog(queue).repair()
            for page in self._background.backlog(queue).survey():
                self._ask({(queue, line.key): line for line in page})
                rated += [(queue, line.key) for line in page if line.key.startswith("rate:")]
                yield
        # Only an attempt finds out that a callable now gives another rate.
        for turn in dice.sample(rated, min(len(rated), self._most_asked_again)):
            if turn not in self._due:
                self._grant(turn)

    # The listener calls these in its own thread.

    def _resurvey(self) -> None:
        self._surveyed_at = -math.inf
        self._background.wake()

    def _announced(self, names: dict[bytes, str], node: int, channel: bytes, key: str) -> None:
        self._background.submit(partial(self._count, (names[channel], key), node))

    def _count(self, turn: Turn, node: int) -> None:
        nodes = self._partial.setdefault(turn, set())
        nodes.add(node)
        if len(nodes) == self._quorum.majority:
            self._grant(turn)
        if len(nodes) == self._quorum.size:
            del self._partial[turn]
            self._due.pop(turn, None)
        elif len(nodes) == 1:  # if the other nodes chose someone else, asking again settles it
            self.visit(turn, _FRESH)
