"""Run real workers and lock nodes under faults: `python -m tests.chaos`. Exits 1 on any finding."""

import argparse
import logging
import resource
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from .broker import BROKERS
from .run import Run

_MOST_SHOWN = 5
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _ignore_stop_signals():
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _interrupt(*_):
    _ignore_stop_signals()  # a second Ctrl-C would leave frozen processes behind
    raise KeyboardInterrupt


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--tasks", type=int, default=20_000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--broker", choices=BROKERS, default="redis")
    parser.add_argument("--nodes", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="fixes the plan, not the timing")
    parser.add_argument("--burst", action="store_true", help="send the calls as fast as they go")
    parser.add_argument("--keep", action="store_true", help="keep the logs of a clean run too")
    options = vars(parser.parse_args())
    keep = options.pop("keep")

    logging.getLogger("celery_redlock").setLevel(logging.ERROR)
    sys.setswitchinterval(0.0005)  # every request to a node passes two threads of this process
    # The proxies take two descriptors for each connection.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_000 if hard == resource.RLIM_INFINITY else min(hard, 10_000)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    for number in _STOP_SIGNALS:
        signal.signal(number, _interrupt)

    folder = Path(tempfile.mkdtemp(prefix="redlock-chaos-"))
    print(f"Seed {options['seed']}; the witness and the logs are in {folder}", flush=True)
    try:
        with ExitStack() as stack:
            run = Run(stack, folder, **options)
            stack.callback(_ignore_stop_signals)
            run.go()
            summary, findings = run.report()
    except KeyboardInterrupt:
        shutil.rmtree(folder)
        return 130

    print(*summary, sep="\n")
    print("Findings: " + ", ".join(f"{len(found):,} {kind}" for kind, found in findings.items()))
    for kind, found in findings.items():
        for text in found[:_MOST_SHOWN]:
            print(f"  {kind}: {text}")
    failed = any(findings.values())
    if not (failed or keep):
        shutil.rmtree(folder)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
