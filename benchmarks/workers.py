"""Real prefork workers with four slots, and the journals that their tasks' bodies write."""

import json
import tempfile
from collections import namedtuple
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil

from .app import RECORD, build
from .harness import check, python, until, urls

Body = namedtuple("Body", "key start end")


class Journals:
    """What the bodies of one worker process have written."""

    def __init__(self, folder, popen):
        self.folder, self._popen, self.process = folder, popen, psutil.Process(popen.pid)

    def until(self, condition, what):
        try:
            until(lambda: condition() or check(self._popen.poll() is None, "a worker died"), what)
        except RuntimeError as error:
            raise RuntimeError(f"{error}\n{(self.folder / 'log').read_text()[-3000:]}") from None

    def await_records(self, journal, count):
        path, size = self.folder / journal, count * RECORD.size
        self.until(lambda: path.exists() and path.stat().st_size >= size, f"{count} x {journal}")

    def count(self, journal):
        return (self.folder / journal).stat().st_size // RECORD.size

    def peek(self, journal, count):
        """Return the first bodies by start."""
        records = RECORD.iter_unpack((self.folder / journal).read_bytes()[: count * RECORD.size])
        return sorted(map(Body._make, records), key=lambda body: body.start)

    def collect(self, journal, count):
        """Wait for exactly this many bodies, return them by start, and empty the journal."""
        self.await_records(journal, count)
        with (self.folder / journal).open("r+b") as file:
            bodies = list(map(Body._make, RECORD.iter_unpack(file.read())))
            file.truncate(0)
        check(len(bodies) == count, f"{len(bodies)} bodies ran for {count} tasks")
        return sorted(bodies, key=lambda body: body.start)


class Worker(Journals):
    """One contender's worker, on a queue of its own. `job` and the others send to it."""

    def __init__(self, stack, kind, broker, nodes=(), conf=(), folder=None, slots=4):
        self.servers = nodes or [broker]
        self.folder = folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        terms = kind, broker.url, urls(nodes), str(self.folder), dict(conf)
        tasks = stack.enter_context(build(*terms)).tasks
        vars(self).update({name: tasks[name] for name in tasks if "." not in name})
        self._watchdogs = []
        stack.callback(self._outlast_watchdogs)
        popen = stack.enter_context(
            python(
                *(
                    "-m",
                    "celery",
                    "-A",
                    "benchmarks.app:app",
                    "--quiet",
                    "worker",
                    "-c",
                    str(slots),
                ),
                *("-l", "error", "--without-mingle", "--without-gossip", "--without-heartbeat"),
                env={"BENCHMARK_APP": json.dumps(terms), "C_FORCE_ROOT": "1"},
                cwd=self.folder,
                stdout=(log := stack.enter_context((self.folder / "log").open("wb"))),
                stderr=log,
            )
        )
        super().__init__(self.folder, popen)
        stack.callback(lambda: self._watchdogs.extend(self.watchdogs()))

    def watchdogs(self):
        found = []
        with suppress(psutil.Error):
            for child in self.process.children():
                with suppress(psutil.Error):
                    found += [child] * ("watchdog.process" in " ".join(child.cmdline()))
        return found

    def _outlast_watchdogs(self):
        # A watchdog has a process group of its own. It tidies up and exits once its worker is dead.
        def gone(process):
            with suppress(psutil.NoSuchProcess):
                return process.status() == psutil.STATUS_ZOMBIE
            return True

        until(lambda: all(map(gone, self._watchdogs)), "a watchdog to exit", 20)


@contextmanager
def workers(**terms):
    """Start a worker for each name's `(kind, broker, nodes)`, and yield them warmed up, by name."""
    with ExitStack() as stack:
        started = {name: Worker(stack, *each) for name, each in terms.items()}
        for worker in started.values():
            worker.until((worker.folder / "ready").exists, "a worker to start")
        for index, worker in enumerate(started.values()):
            for key in range(16):
                worker.job.delay(-1 - key - 16 * index, 0.01)
            worker.collect("job", 16)
        yield started


def check_exclusive(bodies):
    for first, second in pairwise(sorted(bodies)):
        check(first.key != second.key or first.end <= second.start, "two bodies overlapped")
