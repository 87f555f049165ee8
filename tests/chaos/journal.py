"""Reading the witness's file as it grows, into one record for each body that started."""

import json
import math
import threading
from dataclasses import dataclass


@dataclass
class Body:
    run: str
    task: str
    id: str
    keys: list
    limit: int
    interruptible: bool
    host: str
    pid: int
    #: A moment before its lock was asked for.
    asked_at: float
    start: float
    #: Its last sign of life, and the last at which it believed that it held its lease.
    last_seen: float
    last_held: float = 0.0
    #: "done", "lost" or "error"; None while it runs, and if it was killed.
    outcome: str | None = None
    waited: bool = False
    #: The same for every copy of one message. A retry is another.
    message: str = ""
    #: Whether its process lived to leave its mark and release its lock.
    released: bool = False

    def __str__(self):
        span = f"{self.start:.3f} to {self.last_seen:.3f}"
        return f"{self.task}[{self.id}] on {self.host} (pid {self.pid}), {span}, {self.outcome}"


@dataclass
class Fault:
    #: A host or a node.
    target: str
    start: float
    end: float = math.inf
    deed: str = ""


class Journal:
    def __init__(self, folder):
        self._path, self._offset = folder / "witness", 0
        self._bodies, self._mutex = {}, threading.Lock()
        #: As of the last call of `bodies`.
        self.faults, self.steps, self.given_up = [], [], set()
        self._path.touch()

    def bodies(self):
        with self._mutex, self._path.open("rb") as file:
            file.seek(self._offset)
            text, newline, _ = file.read().rpartition(b"\n")
            self._offset += len(text + newline)
            for line in text.splitlines():
                # A kill can cut a write short at a page's end. The next note then shares its line.
                self._take(json.loads(line[line.rindex(b'{"event"') :]))
            return list(self._bodies.values())

    def _take(self, note):
        event, at = note.pop("event"), note.pop("at")
        if event == "start":
            self._bodies[note["run"]] = Body(**note, start=at, last_seen=at)
        elif event == "fault" and note["deed"].startswith("over"):
            next(f for f in reversed(self.faults) if f.target == note["target"]).end = at
        elif event == "fault":
            self.faults.append(Fault(note["target"], at, deed=note["deed"]))
        elif event == "step":
            self.steps.append({**note, "at": at})
        elif event == "vanished":
            self.given_up.add(note["id"])
        elif event == "released":
            if body := self._bodies.get(note["run"]):
                body.released = True
        elif body := self._bodies.get(note.get("run")):
            body.last_seen, body.outcome = at, note.get("outcome")
            if note["held"]:
                body.last_held = at
