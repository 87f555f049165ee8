"""A record of who ran when that owes nothing to the lock: a file that bodies append to."""

import bisect
import json
import os
from pathlib import Path
from types import SimpleNamespace

from celery_redlock._base.clock import now

from .waiting import until


class Witness:
    def __init__(self, folder):
        self.folder = Path(folder)
        self._path = self.folder / "witness"

    def note(self, event, **facts):
        line = json.dumps({"event": event, "at": now(), "pid": os.getpid(), **facts}, default=repr)
        with self._path.open("ab", buffering=0) as file:
            file.write(line.encode() + b"\n")

    def events(self, event=None, **facts):
        text = self._path.read_text() if self._path.exists() else ""
        records = map(json.loads, text.split("\n")[:-1])
        wanted = {**facts, "event": event} if event else facts
        return [SimpleNamespace(**r) for r in records if wanted.items() <= r.items()]

    def wait(self, event, count=1, **facts):
        """Return the count-th such event, once it has happened."""
        return until(lambda: self.events(event, **facts)[count - 1 :])[0]

    def peak(self, **facts):
        """Return the most bodies that were ever between their start and end at once."""
        running = most = 0
        for record in self.events(**facts):
            running += {"start": 1, "end": -1}.get(record.event, 0)
            most = max(most, running)
        return most

    def open(self, gate):
        (self.folder / f"gate-{gate}").touch()

    def is_open(self, gate):
        return (self.folder / f"gate-{gate}").exists()


def most_in_a_window(moments, length):
    moments = sorted(moments)
    return max(bisect.bisect_left(moments, at + length) - n for n, at in enumerate(moments))
