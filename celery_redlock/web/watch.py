"""All that a process asks of Redis for its readers, however many they are."""

import threading
import time
from itertools import islice

from .._base.clock import now
from .._base.threads import outlive, spawn
from ..inspect import Inspector, KeyState, WaiterState
from .history import Timelines, Trend
from .lookups import Lookups
from .survey import Answer, Survey

#: How many of the busiest keys have their holders noted by each survey.
_FOLLOWED = 500


class Watch:
    """Takes surveys in a thread, from the first request until nobody has asked for a while."""

    def __init__(self, inspector: Inspector, interval: float) -> None:
        #: Seconds without a request after which it stops looking.
        self.idle_after = 600.0
        self.trend, self.timelines = Trend(), Timelines()
        self._inspector, self._interval = inspector, interval
        self._keys = Lookups(inspector.key, interval)
        self._waiters = Lookups(inspector.waiter, interval)
        self._changed = threading.Condition()
        self._survey: Survey | None = None
        self._asked, self._running = now(), False

    def latest(self, patience: float) -> Survey | None:
        """Return the last survey. Wait this many seconds if there is none yet."""
        with self._changed:
            self._asked = now()
            if not self._running:
                self._running = True
                spawn(self._run, name="survey")
            return self._changed.wait_for(lambda: self._survey, patience)

    def key(self, name: str, survey: Survey) -> Answer[KeyState]:
        """Describe a key. Only its own look-up names the ordered call that goes first."""
        if survey.keys.value is None:
            return Answer(error="The lock nodes cannot be read.")
        seen, answer = self._keys.get(name)
        if answer.value:
            self.timelines.note(answer.value, seen)
        elif state := survey.keys.value.get(name):
            return Answer(state)
        return answer

    def waiter(self, task_id: str) -> Answer[WaiterState | None]:
        """Say what a call waits for."""
        return self._waiters.get(task_id)[1]

    def look(self) -> None:
        """Take a survey now."""
        survey = Survey.take(self._inspector, self._interval, self._survey)
        self.trend.note(survey.began, survey.backlog)
        for key in islice((survey.keys.value or {}).values(), _FOLLOWED):
            self.timelines.note(key, survey.began)
        with self._changed:
            self._survey = survey
            self._changed.notify_all()

    def _run(self) -> None:
        while True:
            outlive(self.look)
            time.sleep(self._survey.rest if self._survey else self._interval)
            with self._changed:
                if now() - self._asked > self.idle_after:
                    self._survey, self._running = None, False
                    self.trend.note(now(), None)
                    return
