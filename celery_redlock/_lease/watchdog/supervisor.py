"""Starting a worker's watchdog process, and starting it again if it dies."""

import os
import posix
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from ..._base.clock import now
from ..._base.threads import native, spawn_native
from .shared_ledger import SharedLedger

_STALE = 60.0
_STARTUP = 10.0
_VARIABLE = "CELERY_REDLOCK_FOLDER"
_SHARED_MEMORY = "/dev/shm"  # noqa: S108  # mkdtemp makes a private folder in it
# redis-py loads OpenTelemetry if it can, which costs megabytes and is of no use here.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; sys.modules['opentelemetry'] = None; "
    "from celery_redlock._lease.watchdog.process import main; main()"
)
# Bodies go on through a warm shutdown, and so must their leases.
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP}

#: Where this process puts its ledgers. None outside a worker.
folder: Path | None = None
#: The one process here that may be killed to stop a body: a pool's child, not its forks.
killable_pid = 0
_supervising = False


def make_folder() -> Path:
    """Make this process a worker. Its children learn of the folder from the environment."""
    global folder  # noqa: PLW0603
    if folder is None:
        parent = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
        folder = Path(tempfile.mkdtemp(prefix="celery-redlock-", dir=parent))
        os.environ[_VARIABLE] = f"{os.getpid()}:{folder}"
        for other in folder.parent.glob("celery-redlock-*"):
            with suppress(OSError):
                _remove_if_dead(other)
    return folder


def _remove_if_dead(other: Path) -> None:
    """Remove what a worker left when it was killed together with its watchdog."""
    ledgers = list(other.glob("*.ledger")) if other.stat().st_uid == os.getuid() else []
    # A watchdog that lives buries the dead at once, and its heartbeat shows until then.
    attached = (SharedLedger.attach(path) for path in ledgers)
    if ledgers and all(each.abandoned() and each.unattended_for() > _STALE for each in attached):
        shutil.rmtree(other)


def join_worker() -> None:
    """Make this process, forked or spawned, one of its worker's pool."""
    global folder, killable_pid
    worker, _, path = os.environ.get(_VARIABLE, "").partition(":")
    if path and int(worker) != os.getpid():
        folder, killable_pid = Path(path), os.getpid()


def kill_note(where: Path, pid: int) -> Path:
    """Name the file by which the watchdog tells the worker why a child died."""
    return where / f"{pid}.killed"


def ready_note(where: Path) -> Path:
    """Name the file by which the watchdog says that it is watching."""
    return where / "ready"


def supervise(where: Path) -> None:
    """Start a watchdog process on the folder, and keep one there while this process lives."""
    global _supervising  # noqa: PLW0603
    if _supervising:
        return
    _supervising = True
    sleep, pid = native("time", "sleep"), _start(where)
    # A first body that holds the GIL has nobody else to renew its lease.
    end = now() + _STARTUP
    # `posix` is what `os` was before gevent or eventlet patched it.
    with suppress(ChildProcessError):
        while not (ready_note(where).exists() or posix.waitpid(pid, os.WNOHANG)[0] or now() > end):
            sleep(0.01)

    def restart() -> None:
        nonlocal pid
        while where.exists():
            with suppress(OSError):
                posix.waitpid(pid, 0)
            sleep(0.05)
            with suppress(OSError):
                pid = _start(where)

    spawn_native(restart)


def _start(where: Path) -> int:
    command = [sys.executable, "-c", _PROGRAM, str(where), *sys.path]
    environment = {**os.environ, "MALLOC_ARENA_MAX": "1"}  # a heap for each thread costs 1 MB
    # Its own process group lets it outlive a kill of the worker's, and free the keys at once.
    return posix.posix_spawn(
        sys.executable, command, environment, setpgroup=0, setsigmask=_STOP_SIGNALS
    )
