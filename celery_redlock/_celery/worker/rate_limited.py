"""Waiters that have been taken for their turn, and now wait for Celery's own `rate_limit`."""

from collections import defaultdict
from typing import Any

from ..backlog.base import Taken
from .turns import Turn


def is_limited(consumer: Any, task_name: str) -> bool:
    """Say whether a task has such a limit in this worker just now."""
    return not consumer.disable_rate_limits and consumer.task_buckets.get(task_name) is not None


class RateLimited:
    """Each such task has an allowance of its own, so that it holds up no other task's waiters."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._taken: defaultdict[str, set[Taken]] = defaultdict(set)
        #: By task, the keys whose first waiters were left in the backlog, oldest first.
        self._left: defaultdict[str, dict[Turn, None]] = defaultdict(dict)

    def __len__(self) -> int:
        return sum(map(len, self._taken.values()))

    def admit(self, taken: Taken, turn: Turn, allowance: int) -> bool:
        """Say whether a waiter may be delivered, and note it or its key."""
        if not is_limited(self._consumer, task := taken.entry.task):
            return True
        if len(self._taken[task]) >= allowance:
            self._left[task][turn] = None
            return False
        self._left[task].pop(turn, None)
        self._taken[task].add(taken)
        return True

    def remove(self, taken: Taken) -> Turn | None:
        """Hear that a waiter's attempt is over. Return the key that may now have its turn."""
        if taken not in self._taken.get(task := taken.entry.task, ()):
            return None
        self._taken[task].remove(taken)
        if turn := next(iter(self._left[task]), None):
            del self._left[task][turn]
        return turn
