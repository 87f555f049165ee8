"""Virtual time. Everything that happens is an event in one queue, so a seed fixes the order."""

import heapq
import itertools

from greenlet import getcurrent, greenlet


class Timeline:
    def __init__(self, trace=None):
        #: True time in seconds. Only the simulation and its checks may read it.
        self.now = 0.0
        #: If set, it is called with a line of text for everything that happens.
        self.trace = trace
        self._events, self._serials = [], itertools.count()

    def after(self, delay, action, *args):
        heapq.heappush(self._events, (self.now + delay, next(self._serials), action, args))

    def spawn(self, delay, function, *args):
        """Start a thread of control, which may `sleep` and `suspend`."""
        self.after(delay, lambda: greenlet(function).switch(*args))

    def sleep(self, delay):
        self.after(delay, getcurrent().switch)
        self.suspend()

    @staticmethod
    def suspend():
        getcurrent().parent.switch()

    def run(self):
        """Go on until nothing is left to happen."""
        events = self._events
        while events:
            self.now, _, action, args = heapq.heappop(events)
            action(*args)

    def note(self, *words):
        if self.trace:
            self.trace(" ".join([f"{self.now:10.4f}", *map(str, words)]))


class Clock:
    def __init__(self, timeline, origin, rate):
        self._timeline, self._origin, self.rate = timeline, origin, rate

    def read(self):
        return self._origin + self._timeline.now * self.rate

    def when(self, reading):
        """Return the true time at which this clock shows `reading`."""
        return (reading - self._origin) / self.rate
