"""Look-ups of one key or one task id, shared by all who ask the same."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from .._base.clock import now
from .._base.threads import spawn
from .survey import Answer, attempt

#: Seconds for which a page waits. A server that hangs must not hang the page.
_PATIENCE = 0.25
#: The most look-ups in one interval, however many different questions come.
_MOST = 32
_UNANSWERED = "The look-up has no answer yet. The page will ask again."


@dataclass
class _Lookup[T]:
    answer: Answer[T]
    #: When the answer came.
    at: float = 0.0
    done: threading.Event = field(default_factory=threading.Event)


class Lookups[T]:
    """Keeps an answer for an interval from when it came, so the next refresh gets a slow one."""

    def __init__(self, look: Callable[[str], T], interval: float) -> None:
        self._look, self._interval = look, interval
        self._mutex = threading.Lock()
        self._recent: dict[str, _Lookup[T]] = {}

    def get(self, question: str) -> tuple[float, Answer[T]]:
        """Return the moment of an answer, and the answer."""
        with self._mutex:
            self._recent = {q: each for q, each in self._recent.items() if self._is_current(each)}
            lookup = self._recent.get(question)
            if lookup is None:
                lookup = _Lookup(Answer(error=_UNANSWERED))
                if len(self._recent) >= _MOST:
                    return lookup.at, lookup.answer
                self._recent[question] = lookup
                spawn(self._answer, question, lookup, name="look-up")
        lookup.done.wait(_PATIENCE)
        return lookup.at, lookup.answer

    def _is_current(self, lookup: _Lookup[T]) -> bool:
        return not lookup.done.is_set() or now() - lookup.at < self._interval

    def _answer(self, question: str, lookup: _Lookup[T]) -> None:
        lookup.answer, lookup.at = attempt(lambda: self._look(question)), now()
        lookup.done.set()
