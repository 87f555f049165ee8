"""Run benchmarks on throw-away loopback servers, and compare the results with the targets."""

import argparse
import inspect
import logging
import multiprocessing
import os
import pkgutil
import resource
import shlex
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path

from . import report
from .harness import ROOT, effort, now

BENCHMARKS = {
    "loopback": "locks:loopback",
    "latency": "locks:latency",
    "hung": "locks:hung",
    "limit": "locks:limit",
    "contended": "crowds:contended",
    "threads": "crowds:threads",
    "greenlets": "crowds:greenlets",
    "coroutines": "coroutines:run",
    "tasks": "tasks:rate",
    "memory": "tasks:memory",
    "leases": "leases:run",
    "waiting": "waiting:recipes",
    "waiters": "waiting:scale",
    "backlog": "backlog:on_redis",
    "rabbitmq": "backlog:on_rabbitmq",
    "recovery": "backlog:workers_and_keys",
    "order": "rules:order",
    "depth": "rules:depth",
    "rates": "rules:rates",
    "rate-sizes": "rules:rate_sizes",
    "pairs": "rules:pairs",
    "unique": "unique:run",
    "beat": "beat:run",
    "web": "web:run",
}
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(BENCHMARKS)}")
    add("--quick", action="store_true", help="one round of small loads; the figures are rough")
    add("--rounds", type=int, metavar="N", help="in place of each benchmark's own number")
    add("--save", action="store_true", help="write Markdown tables and draw the chart")
    add("--tables", type=Path, metavar="FILE", help="for --save (default: standard output)")
    chart = ROOT / "docs" / "performance.svg"
    add("--chart", type=Path, metavar="FILE", default=chart, help="(default: docs/performance.svg)")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"no benchmark is called {unknown[0]}; choose from {', '.join(BENCHMARKS)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def interrupt(*_):
    """Unwind once, so that a second Ctrl-C cannot cut the clean-up short."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def produce(name, pipe):
    os.setsid()  # only the parent hears Ctrl-C, so servers outlast the workers that use them
    logging.getLogger("celery_redlock").setLevel(logging.ERROR)  # servers come and go on purpose
    with suppress(KeyboardInterrupt):
        benchmark = pkgutil.resolve_name(f"{__package__}.{BENCHMARKS[name]}")
        pipe.send(inspect.getdoc(benchmark))
        for row in benchmark():
            pipe.send(row)


def isolated(name):
    """Yield a benchmark's description, then its rows. No thread or cache of it outlives it."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=produce, args=(name, sender))
    process.start()
    sender.close()
    try:
        with suppress(EOFError):
            while True:
                yield receiver.recv()
        process.join()
    finally:
        process.terminate()
        process.join()
    if process.exitcode:
        raise ChildProcessError


def main():
    options = parse()
    effort.quick, effort.rounds = options.quick, options.rounds
    for number in _STOP_SIGNALS:
        signal.signal(number, interrupt)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # the peers' greenlets have a connection each to every node
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 10_000), hard))

    def say(*lines):
        print(*lines, sep="\n", file=sys.stderr if options.save else sys.stdout, flush=True)

    setting, sections, failed, began = report.machine(), [], [], now()
    say(*setting)
    for name in options.names or BENCHMARKS:
        start, rows = now(), []
        try:
            with closing(isolated(name)) as items:
                description = next(items)
                say("", f"{name}: {description}".replace("\n\n", "\n"))
                for row in items:
                    rows.append(row)
                    say(report.text(row))
            sections.append((description, rows))
        except ChildProcessError:
            failed.append(name)
        say(f"  ({now() - start:.0f} s)")

    rows = [row for _, each in sections for row in each]
    verdicts = [row.met for row in rows if row.target]
    say("", f"{sum(verdicts)} of {len(verdicts)} targets met, in {now() - began:.0f} s")
    if options.save:
        words = [*options.names, *["--quick"] * options.quick]
        words += ["--rounds", str(options.rounds)] if options.rounds else []
        command = shlex.join(["python", "-m", "benchmarks", *words])
        tables = report.markdown(command, setting, sections)
        (options.tables.write_text if options.tables else sys.stdout.write)(tables)
        report.chart(options.chart, setting[0], rows)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
