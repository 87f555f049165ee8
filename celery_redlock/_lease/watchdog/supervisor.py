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
from ..._base.threads import green_library, log, native, spawn_native
from .shared_ledger import SharedLedger

_STALE = 60.0
_STARTUP = 10.0
#: The pause before a new start. It doubles for as long as watchdogs do not last the longest.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
#: Not "celery-redlock-": a worker of 0.1 dies at its start if it finds our ledgers there.
_PREFIX = "redlock-worker-"
_VARIABLE = "CELERY_REDLOCK_FOLDER"
_SHARED_MEMORY = "/dev/shm"  # noqa: S108  # mkdtemp makes a private folder in it
# redis-py loads OpenTelemetry if it can, which costs megabytes and is of no use here.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; sys.modules['opentelemetry'] = None; "
    "sys.excepthook = lambda _, error, __: "
    "print(repr(error), file=open(sys.argv[1] + '/failure', 'w'), flush=True); "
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
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        os.environ[_VARIABLE] = f"{os.getpid()}:{folder}"
        for other in folder.parent.glob(f"{_PREFIX}*"):
            with suppress(OSError):
                _remove_if_dead(other)
    return folder


def _remove_if_dead(other: Path) -> None:
    """Remove what a worker left when it was killed together with its watchdog."""
    ledgers = list(other.glob("*.ledger")) if other.stat().st_uid == os.getuid() else []
    # A watchdog that lives clears up at once, and its heartbeat shows until then.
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
    watchdog = _Watchdog(where)
    watchdog.start()  # here, as a first body that holds the GIL has nobody else to renew its lease
    spawn_native(watchdog.keep, name="supervisor")


class _Watchdog:
    """The process. While there is none, each holder's own thread renews its leases."""

    def __init__(self, where: Path) -> None:
        self._where, self._failure = where, where / "failure"
        self._sleep = native("time", "sleep")
        self._pid, self._reported, self._in_thread = 0, False, False

    def start(self) -> None:
        """Start it, and wait until it is watching or has ended."""
        ready, end = ready_note(self._where), now() + _STARTUP
        try:
            ready.unlink(missing_ok=True)
            self._failure.unlink(missing_ok=True)
            self._pid = _start(self._where)
        except OSError as error:
            self._report(f"user {os.getuid()} cannot run {sys.executable}: {error}")
            return
        while not ready.exists() and now() < end:
            if ending := self._reap(os.WNOHANG):
                self._report(ending)
                return
            self._sleep(0.01)

    def keep(self) -> None:
        """Start another whenever it ends."""
        pause, self._in_thread = _SHORTEST_PAUSE, True
        while self._where.exists():
            began = now()
            ending = self._reap(0) if self._pid else ""
            if now() - began > _LONGEST_PAUSE:
                pause, self._reported = _SHORTEST_PAUSE, False
            elif ending and pause > 1:  # it starts, and ends again and again
                self._report(ending)
            self._sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)
            self.start()

    def _reap(self, options: int) -> str:
        """Say how it ended, if it has."""
        ending = "it ended"
        with suppress(ChildProcessError):
            # `posix` is what `os` was before gevent or eventlet patched it.
            pid, status = posix.waitpid(self._pid, options)
            if not pid:
                return ""
            ending = f"it ended with exit code {os.waitstatus_to_exitcode(status)}"
        self._pid = 0
        with suppress(OSError):
            ending += f": {self._failure.read_text(errors='replace').strip()}"
        return ending

    def _report(self, reason: str) -> None:
        if self._reported or not self._where.exists():
            return
        self._reported = True
        message = (
            f"The lock watchdog cannot start: {reason}. The worker's user must be able to run "
            "its Python and import celery_redlock. The worker keeps trying. Meanwhile threads "
            "renew the locks, so a body that holds the GIL for most of the TTL loses its lock, "
            "and a killed process's keys last until their TTL."
        )
        if green_library() and self._in_thread:
            with suppress(OSError):  # logging's locks are patched, and not for this thread
                posix.write(2, f"{message}\n".encode(errors="replace"))
        else:
            log.error("%s", message)


def _start(where: Path) -> int:
    command = [sys.executable, "-c", _PROGRAM, str(where), *sys.path]
    environment = {**os.environ, "MALLOC_ARENA_MAX": "1"}  # a heap for each thread costs 1 MB
    # Its own process group lets it outlive a kill of the worker's, and free the keys at once.
    return posix.posix_spawn(
        sys.executable, command, environment, setpgroup=0, setsigmask=_STOP_SIGNALS
    )
