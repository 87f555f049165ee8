"""The same deposits without and with the lock, on five nodes and two workers. Run `make demo`."""

import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from rich.console import Console

from celery_redlock import Redlock
from celery_redlock.testing import RedisServer

DEPOSITS, AMOUNT = 12, 10
PATIENCE = 60
console = Console(highlight=False)


def main():
    with ExitStack() as stack:
        console.print("Starting a broker, five lock nodes and two workers on loopback...")
        broker, *nodes = (stack.enter_context(RedisServer()) for _ in range(6))
        os.environ["DEMO_BROKER"] = broker.url
        os.environ["DEMO_NODES"] = ",".join(node.url for node in nodes)
        start_workers(stack, broker.folder, ["worker-1", "worker-2"])

        from demo_tasks import app, bank, locked, unlocked  # it reads the addresses above

        with Redlock.for_app(app).lock("ready", wait=PATIENCE):  # fresh nodes abstain for 2 s
            console.print(
                f"{DEPOSITS} tasks each read one balance, add {AMOUNT} and write it back."
            )
        without, _ = run(app, unlocked, "ann")
        within, killed_at = run(app, locked, "bob", victim=nodes[0])
        span = max(runs[-1][2] - runs[0][1] for runs in (without, within))
        draw("Without the lock", without, span, int(bank.get("ann")))
        draw("With base=LockedTask", within, span, int(bank.get("bob")), killed_at)


def start_workers(stack, folder, names, app="demo_tasks", slots=2):
    workers = {}
    for name in names:
        log = folder / f"{name}.log"
        command = ["celery", "-A", app, "worker", "-n", f"{name}@demo", "-c", str(slots)]
        with log.open("w") as output:
            workers[log] = worker = subprocess.Popen(
                [sys.executable, "-m", *command, "-l", "info", "--without-mingle"],
                cwd=Path(__file__).parent,
                env={**os.environ, "TMPDIR": str(folder)},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        stack.callback(stop, worker)
    deadline = time.monotonic() + PATIENCE
    for log, worker in workers.items():
        while " ready." not in log.read_text():
            if worker.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"A worker did not start:\n{log.read_text()}")
            time.sleep(0.05)


def stop(worker):
    with suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)
    worker.wait()


def run(app, task, account, victim=None):
    """Return each run's worker, start and end, and when the victim was killed."""
    ids = [task.delay(account, AMOUNT).id for _ in range(DEPOSITS)]
    runs, killed_at = [], None
    for _, outcome in app.backend.get_many(ids, timeout=PATIENCE, interval=0.03):
        runs.append(outcome["result"])
        if victim and len(runs) == DEPOSITS // 3:
            victim.kill()
            killed_at = time.time()
    return sorted(runs, key=lambda run: run[1]), killed_at


def draw(title, runs, span, balance, killed_at=None):
    """Draw a row for each run, on an axis `span` seconds long."""
    width, origin = max(min(console.width, 100) - 22, 10), runs[0][1]

    def column(moment):
        return round((moment - origin) / span * width)

    def running(moment):
        return sum(began <= moment < ended for _, began, ended in runs)

    rows = [(killed_at, "", "[yellow]▲ a node is killed")] if killed_at else []
    for worker, began, ended in runs:
        rivals = sum(start < ended and began < end for _, start, end in runs) - 1
        bar = "█" * max(column(ended) - column(began), 1)
        mark = f"[red]{bar} overlaps" if rivals else f"[green]{bar}"
        rows.append((began, worker.removesuffix("@demo"), mark))
    console.print(f"\n[bold]{title}")
    for moment, label, mark in sorted(rows):
        console.print(f"{label:>10} │{' ' * column(moment)}{mark}", soft_wrap=True)
    console.print(f"{'':11}└{'─' * width} {span:.1f} s")
    expected, peak = DEPOSITS * AMOUNT, max(running(began) for _, began, _ in runs)
    verdict = "[green]right" if balance == expected else "[red]wrong"
    console.print(f"  At most {peak} at once. Balance {balance} of {expected}: [bold]{verdict}")


def interrupt_again(unraisable):
    """Python drops a Ctrl-C that lands in a finalizer, and Celery's results have slow ones."""
    if unraisable.exc_type is KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_REAL, 0.001)
    else:
        sys.__unraisablehook__(unraisable)


def interruptibly(main):
    logging.getLogger("celery_redlock").setLevel(logging.ERROR)  # the faults here are staged
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
        signal.signal(number, signal.default_int_handler)
    sys.unraisablehook = interrupt_again
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("\nInterrupted. The servers and workers are stopped.")
    console.print("\nThe servers and workers are stopped.")


if __name__ == "__main__":
    interruptibly(main)
    console.print("To watch a live example in a browser, run [bold]make demo-web[/].")
