"""What every benchmark uses: rows and targets, alternating rounds, servers and processes.

A benchmark is a function without arguments that yields `Row`s. The first line of its docstring
says what it measures, and the rest says how. Both go into the report.
"""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from celery_redlock import Redlock
from celery_redlock.testing import RedisServer

ROOT = Path(__file__).parents[1]
OURS = "celery_redlock"
#: As a target's `of`: whichever other contender did best.
BEST = "the best peer"
#: How much more still counts as "flat", "linear" or "no more".
SAME = 1.2

#: The command line sets these.
effort = SimpleNamespace(quick=False, rounds=None)
#: One clock for all processes.
now = time.monotonic


@dataclass(frozen=True)
class Target:
    """A bound on the first contender's median, or on its ratio to that of `of`."""

    sense: str
    bound: float
    of: str | None = None


def at_least(bound, of=None):
    return Target("at least", bound, of)


def at_most(bound, of=None):
    return Target("at most", bound, of)


def faster(times, than=BEST):
    """For durations: the other's time is at least this many times ours."""
    return Target("faster", times, than)


@dataclass
class Row:
    """One quantity. `samples` has each contender's values, with the one to be judged first."""

    title: str
    unit: str
    samples: dict[str, list[float]]
    target: Target | None = None

    @property
    def reference(self):
        """The contender that the target compares with."""
        if self.target.of != BEST:
            return self.target.of
        best = max if self.target.sense == "at least" else min
        return best(list(self.samples)[1:], key=lambda name: median(self.samples[name]))

    @property
    def score(self):
        """The figure that the target bounds."""
        ours = median(next(iter(self.samples.values())))
        if self.reference is None:
            return ours
        theirs = median(self.samples[self.reference])
        above, below = (theirs, ours) if self.target.sense == "faster" else (ours, theirs)
        return above / below if below else float("inf")

    @property
    def met(self):
        if self.target.sense == "at most":
            return self.score <= self.target.bound
        return self.score >= self.target.bound


def size(full, quick):
    return quick if effort.quick else full


def alternate(contenders, rounds=5):
    """Call each contender once a round, starting each round with another; collect the results."""
    names, results = list(contenders), {name: [] for name in contenders}
    for turn in range(effort.rounds or size(rounds, 1)):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(contenders[name]())
    return results


def by_quantity(results):
    """Turn results that are dicts into the samples of one row for each of their keys."""
    rows = defaultdict(lambda: defaultdict(list))
    for name, rounds in results.items():
        for result in rounds:
            for quantity, value in result.items():
                rows[quantity][name].append(value)
    return rows


def repeat(step, seconds):
    """Call `step(0)`, `step(1)` and so on for this long, at least once. Return the count."""
    end, count = now() + seconds, 0
    while not count or now() < end:
        step(count)
        count += 1
    return count


def check(condition, complaint):
    """Refuse a figure for work that was not really done."""
    if not condition:
        raise RuntimeError(complaint)


def until(condition, what, timeout=120, pause=0.005):
    end = now() + timeout
    while not condition():
        check(now() < end, f"waited {timeout} s for {what}")
        time.sleep(pause)


@contextmanager
def redis_servers(count):
    """Yield throw-away servers whose restart guard has passed."""
    with ExitStack() as stack:
        servers = [stack.enter_context(RedisServer()) for _ in range(count)]
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(_outwait_guard, servers))
        yield servers


def _outwait_guard(server):
    with Redlock(server.url).lock("ready", wait=30):
        pass


def urls(servers):
    return tuple(server.url for server in servers)


def calls(servers, *commands):
    """Count how often the servers have run these commands, in scripts too."""
    stats = [server.client.info("commandstats") for server in servers]
    return sum(
        each.get(f"cmdstat_{name}", {}).get("calls", 0) for each in stats for name in commands
    )


def settle(servers):
    """Wait for the commands that nobody waited for. Every timed span ends with this."""
    before = None
    while before != (before := calls(servers, "set", "del", "eval", "evalsha")):
        pass


@contextmanager
def python(*arguments, env=(), **options):
    """Run Python in a process group of its own, and end the whole group afterwards."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path, **dict(env)}
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, env=env, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


class Helper:
    """A process that runs module-level functions on request, and keeps its state between them."""

    def __init__(self, process):
        self._process, self.pid = process, process.pid

    def __call__(self, function, *args):
        self.start(function, *args)
        return self.result()

    def start(self, function, *args):
        pickle.dump((function, args), self._process.stdin)
        self._process.stdin.flush()

    def result(self):
        check(self._process.stdout.peek(1), "a helper process failed")
        return pickle.load(self._process.stdout)


@contextmanager
def helper(*, green=False):
    """Yield a `Helper`. A green one is patched by gevent before it imports anything."""
    module = ("gevent.monkey", "--module") if green else ()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with python("-m", *module, "benchmarks.helper", **pipes) as process:
        yield Helper(process)
