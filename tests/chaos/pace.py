"""Waiting, in a way that ends for every thread when the run is called off."""

import threading

from celery_redlock._base.clock import now

#: Far longer than anything should take, even on a loaded machine.
PATIENCE = 90.0


class CalledOff(Exception):
    pass


class Pace:
    def __init__(self):
        self._over = threading.Event()

    def call_off(self):
        self._over.set()

    def sleep(self, seconds):
        if self._over.wait(max(seconds, 0)):
            raise CalledOff

    def until(self, condition, what, timeout=PATIENCE):
        """Return the condition's first true value."""
        end = now() + timeout
        while not (value := condition()):
            if now() > end:
                raise TimeoutError(f"waited {timeout:.0f} s for {what}")
            self.sleep(0.05)
        return value
