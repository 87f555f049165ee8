"""A worker's watchdog process. It renews leases, frees those of the dead, and stops the late.

It learns everything from the ledgers in one folder, and exits when their last holder has gone.
"""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..._base.clock import now
from ..._base.threads import log, outlive, spawn
from ..._node.settings import Settings
from ..._quorum.locking import Locking
from ..._quorum.votes import Quorum
from .renewal import Renewal
from .shared_ledger import SharedEntry, SharedLedger
from .supervisor import kill_note, ready_note


class _Renewer:
    """Renews the ledgers that share one set of nodes, in a thread of its own."""

    def __init__(self, settings: Settings) -> None:
        self.quorum = Quorum(settings)
        self.ledgers: list[SharedLedger] = []
        self._renewal = Renewal(self.quorum, self._entries)
        self.stopped = False
        spawn(self._run, name="renewal")

    def _entries(self) -> Iterator[SharedEntry]:
        return (entry for ledger in list(self.ledgers) for entry in ledger.live())

    def _run(self) -> None:
        transport = self.quorum.transport()
        while not self.stopped:
            outlive(lambda: transport.run(self._renewal.step(transport.links_opened)))
            for ledger in list(self.ledgers):
                ledger.pulse()
            time.sleep(self.quorum.settings.poll_interval)
        self.quorum.close()  # here, since waiting for a hung node must delay nobody's kill


class _Watched:
    """One process that holds leases."""

    def __init__(self, path: Path, ledger: SharedLedger, renewer: _Renewer) -> None:
        self.path, self.ledger, self.renewer = path, ledger, renewer
        self._due = 0.0
        self._signalled: set[bytes] = set()
        renewer.ledgers.append(ledger)

    def enforce(self) -> None:
        """Interrupt a body that is past its deadline, and kill one that goes on."""
        moment, grace = now(), self.renewer.quorum.settings.grace
        if moment < self._due:
            return
        late = set()
        # Looking costs time for each lease, so a large ledger is looked at less often.
        self._due = moment + min(self.ledger.size * 2e-4, 2 * grace)
        for entry in self.ledger.armed():
            deadline = entry.deadline
            self._due = min(self._due, deadline)
            if moment >= deadline + grace / 2 and entry.killable:
                log.error("Killing process %d: it runs on without its lock", self.ledger.pid)
                with suppress(OSError):
                    kill_note(self.path.parent, self.ledger.pid).touch()
                self._signal(signal.SIGKILL)
            elif moment >= deadline:
                late.add(entry.attempt.owner)
        if late - self._signalled:
            self._signal(signal.SIGURG)
        self._signalled = late

    def release_all(self) -> None:
        """Release everything that the dead holder may have had."""
        self.renewer.ledgers.remove(self.ledger)
        locking = Locking(self.renewer.quorum)
        for attempt in self.ledger.close_all():
            self.renewer.quorum.transport().post(locking.release(attempt))
        self.path.unlink(missing_ok=True)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.ledger.pid, number)


class _Folder:
    """The ledgers in the folder."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._names: list[str] = []
        self._watched: dict[Path, _Watched] = {}
        self._unreadable: dict[Path, SharedLedger] = {}
        self._renewers: dict[Settings, _Renewer] = {}

    def watch(self) -> None:
        """Run until the last holder has gone."""
        with suppress(OSError):
            ready_note(self._path).touch()
        while True:
            outlive(self._discover)
            for process in list(self._watched.values()):
                if process.ledger.abandoned():
                    outlive(self._watched.pop(process.path).release_all)
                else:
                    outlive(process.enforce)
            for settings, renewer in list(self._renewers.items()):
                if not renewer.ledgers:
                    self._renewers.pop(settings).stopped = True
            if not self._watched and self._remove():
                return
            time.sleep(min((settings.poll_interval for settings in self._renewers), default=0.1))

    def _discover(self) -> None:
        for path, ledger in list(self._unreadable.items()):
            if ledger.abandoned():
                del self._unreadable[path]
                path.unlink(missing_ok=True)
        try:
            names = os.listdir(self._path)  # noqa: PTH208  # `glob` would be most of our idle cost
        except FileNotFoundError:
            return
        if names == self._names:
            return
        paths = {self._path / name for name in names if name.endswith(".ledger")}
        for path in paths - self._watched.keys() - self._unreadable.keys():
            # Until its settings are read it has no heartbeat, so its holder renews for itself.
            self._unreadable[path] = ledger = SharedLedger.attach(path)
            settings = ledger.settings()
            if settings not in self._renewers:
                self._renewers[settings] = _Renewer(settings)
            self._watched[path] = _Watched(
                path, self._unreadable.pop(path), self._renewers[settings]
            )
        self._names = names

    def _remove(self) -> bool:
        # This fails if a ledger has just appeared. Once it works, none can.
        with suppress(OSError):
            for path in self._path.iterdir():
                if path.suffix != ".ledger":
                    path.unlink()
            self._path.rmdir()
        return not self._path.exists()


def main() -> None:
    """Watch the folder named on the command line."""
    os.closerange(3, 65536)
    logging.basicConfig(level=logging.ERROR, format="[%(asctime)s: redlock watchdog] %(message)s")
    _Folder(Path(sys.argv[1])).watch()
