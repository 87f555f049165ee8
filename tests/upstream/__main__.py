"""Run Celery's integration tests with `LockedTask`, and those that fail again without it."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import ChainMap, Counter
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path

from celery_redlock.testing import RedisServer

from ..support.processes import rabbitmq
from .exceptions import BY_DESIGN, ELSEWHERE

ROOT = Path(__file__).resolve().parents[2]
BAD = ("failed", "xfailed", "unfinished")


def fetch(folder):
    """Unpack the tests of the installed Celery, but not its code, which would hide that one."""
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    release = f"celery=={version('celery')}"
    subprocess.run([*download, "--no-binary", "celery", release], check=True, timeout=300)
    (archive,) = folder.glob("celery-*.tar.gz")
    top = archive.name.removesuffix(".tar.gz")
    with tarfile.open(archive) as tar:
        wanted = [m for m in tar if m.name.startswith((f"{top}/t/", f"{top}/pyproject.toml"))]
        tar.extractall(folder, wanted, filter="data")
    return folder / top


def virtual_hosts(stack, folder, jobs):
    """Start one RabbitMQ, and return a URL for each job."""
    names, file = [f"job{job}" for job in range(jobs)], folder / "definitions.json"
    rights = {"user": "guest", "configure": ".*", "read": ".*", "write": ".*"}
    definitions = {
        "users": [{"name": "guest", "password": "guest", "tags": []}],
        "vhosts": [{"name": name} for name in ("/", *names)],
        "permissions": [{"vhost": name, **rights} for name in ("/", *names)],
    }
    file.write_text(json.dumps(definitions))
    url = stack.enter_context(rabbitmq(f"load_definitions = {file}"))
    return [f"{url.rstrip('/')}/{name}" for name in names]


def environment(broker, server, orders):
    """Point the suite at these servers, whatever the caller's own settings are."""
    foreign = ("CELERY_", "DJANGO_", "PYTEST_", "NO_WORKER")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(foreign)},
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TEST_BROKER": broker or server.url,
        "TEST_BACKEND": server.url,
        "REDIS_HOST": "127.0.0.1",
        "REDIS_PORT": str(server.port),
        "UPSTREAM_ORDERS": str(orders),
    }


def end(process):
    """End a pytest process, with the workers that it has left."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run(source, options, shares, *, locked):
    """Return the outcomes of each share, a slice of the tests that has a Redis of its own."""
    command = [sys.executable, "-m", "pytest", "t/integration", "-v", "--tb=short", "--durations=5"]
    command += ["--timeout=300", "-k", options.k]
    command += [f"--ignore={name}" for name in ELSEWHERE if name.endswith(".py")]
    for plugin in ("pytest_timeout", "celery.contrib.pytest", f"{__package__}.plugin"):
        command += ["-p", plugin]
    started, results = [], []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        brokers = [None] * options.jobs
        if options.broker == "rabbitmq":
            brokers = virtual_hosts(stack, folder, options.jobs)
        for share in shares:
            job = share[0]
            orders, notes = folder / f"orders-{job}", folder / f"outcomes-{job}"
            given = {"locked": locked, "share": share, "outcomes": str(notes)}
            orders.write_text(json.dumps(given))
            notes.touch()
            log = options.logs / f"{'with' if locked else 'without'}-{job}.log"
            process = subprocess.Popen(
                command,
                cwd=source,
                env=environment(brokers[job], stack.enter_context(RedisServer()), orders),
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            stack.callback(end, process)
            started.append((process, notes, log))
        deadline = time.monotonic() + options.limit
        for process, notes, log in started:
            try:
                code = process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                code = "no end in time"
            if code not in (0, 1, 5):  # passed, failed, or had no tests
                sys.exit(f"pytest did not finish ({code}): see {log}")
            outcomes = {}
            for test, outcome in map(json.loads, notes.read_text().splitlines()):
                if outcomes.get(test) != "failed":  # one subtest is enough
                    outcomes[test] = outcome
            results.append(outcomes)
    counts = Counter(outcome for outcomes in results for outcome in outcomes.values())
    if not counts:
        sys.exit(f"No test ran: see {options.logs}")
    told = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    print(f"{'With' if locked else 'Again without'} LockedTask: {told}", flush=True)
    return results


def compare(source, options):
    """Return the tests that fail only with us.

    Many depend on what earlier ones leave behind, such as the worker. So a failure is run again
    after the same tests as before.
    """
    jobs, failed, again = options.jobs, [], []
    shares = [(job, None, jobs) for job in range(jobs)]
    for job, outcomes in enumerate(run(source, options, shares, locked=True)):
        if bad := {test: at for at, test in enumerate(outcomes) if outcomes[test] in BAD}:
            failed += bad
            again.append((job, job + max(bad.values()) * jobs + 1, jobs))
    plain = ChainMap(*run(source, options, again, locked=False)) if again else {}
    return sorted(test for test in failed if plain.get(test) not in ("failed", "xfailed"))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.upstream", description=__doc__)
    parser.add_argument("-k", default="", help="choose tests, as with pytest")
    parser.add_argument("--broker", choices=["redis", "rabbitmq"], default="redis")
    parser.add_argument("--jobs", type=int, default=8, help="pytest processes; they mostly sleep")
    parser.add_argument("--limit", type=float, default=1800, help="seconds for each of both runs")
    options = parser.parse_args()
    options.logs = ROOT / "build" / "upstream" / options.broker
    shutil.rmtree(options.logs, ignore_errors=True)
    options.logs.mkdir(parents=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated"))

    with tempfile.TemporaryDirectory() as folder:
        difference = compare(fetch(Path(folder)), options)

    faults = 0
    for test in difference:
        reason = next((why for name, why in BY_DESIGN.items() if test.startswith(name)), None)
        print(f"By design: {test}: {reason}" if reason else f"FAILS ONLY WITH US: {test}")
        faults += not reason
    print(f"{faults} unexplained on Celery {version('celery')}. The logs are in {options.logs}")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
