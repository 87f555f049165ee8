"""A ledger in a mapped file, for a worker's watchdog process.

Taking a lease costs no system call, a holder that is stuck in C needs to do nothing, and a new
watchdog finds all that the old one knew.

The file is an array of 8-byte words, each written in one step. Times are ms by `clock.now`. It has
a header, the pickled settings, and then cells, which are reused but never moved or resized:

    SIZE, LENGTH   the cell's words, and the payload's bytes
    CHECKSUM       of the payload and serial, so that a reader can tell a half-written cell
    STATE          the serial of the cell's present use, and whether it is live; written last
    ALARM          what a body wants done at the deadline
    FINISHED       1 once its body has ended
    GRANTED_UNTIL  the deadline as granted
    HOLD_UNTIL     when `lock_max_hold` ends the lease, or 0
    RENEWED        a serial and its deadline as renewed; the only word that the watchdog writes
    PAYLOAD...     the attempt

The serial is there because the watchdog may finish renewing a lease after its cell has been reused.
The holder reuses a cell only when its entry has gone, so none of its threads can write there late.
"""

import fcntl
import marshal
import math
import mmap
import os
import pickle
import tempfile
import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ..._base.clock import now
from ..._node.settings import Settings
from ..._quorum.locking import Attempt
from .ledger import Entry, Ledger

#: The first word. Change it with the layout: an upgraded package can meet a running worker.
VERSION = int.from_bytes(b"ledger03", "little")
_VERSION, _PID, _HEARTBEAT, _FIRST_CELL, _END, _SETTINGS = range(6)
_SIZE, _LENGTH, _CHECKSUM, _STATE, _ALARM, _FINISHED = range(6)
_GRANTED_UNTIL, _HOLD_UNTIL, _RENEWED, _PAYLOAD = range(6, 10)
#: The states: it is not renewed; it is; it need not even be released if the process dies.
_IDLE, _LIVE, _FORGOTTEN = range(3)
#: The alarms: none; a signal; a signal, and then a kill.
_SILENT, _SIGNAL, _KILL = range(3)
#: A word with a serial in it is `number * _SERIALS + serial`.
_SERIALS = 2**24
_WORD, _FIRST_MAP = 8, 64 * 1024


class UnknownLedger(OSError):
    """The file was written by another version of the library."""


class SharedEntry(Entry):
    """One use of a cell, as the holder or the watchdog sees it."""

    def __init__(self, words: memoryview, at: int, serial: int, attempt: Attempt) -> None:
        self._words, self._at, self._serial = words, at, serial
        self.attempt, self.granted_until = attempt, 0.0

    @property
    def live(self) -> bool:  # type: ignore[override]
        """Whether the lease is granted and not yet released."""
        return self._read(_STATE) == _LIVE

    @property
    def finished(self) -> bool:  # type: ignore[override]
        """Whether its body has ended."""
        return bool(self._read(_FINISHED))

    @property
    def killable(self) -> bool:
        """Whether the process may be killed to stop the body."""
        return self._read(_ALARM) == _KILL

    @property
    def valid_until(self) -> float:
        """When the holder must stop."""
        return self._read(_RENEWED) / 1000 or self.granted_until

    @valid_until.setter
    def valid_until(self, moment: float) -> None:
        self._write(_RENEWED, int(moment * 1000))

    def grant(self, valid_until: float, hold_until: float) -> None:
        """Hand the lease to the watchdog."""
        self.granted_until, self.hold_until = valid_until, hold_until
        self._words[self._at + _GRANTED_UNTIL] = int(valid_until * 1000)
        self._words[self._at + _HOLD_UNTIL] = int(hold_until * 1000) if hold_until < math.inf else 0
        self._write(_STATE, _LIVE)

    def arm(self, armed: bool, killable: bool) -> None:
        """Tell the watchdog whether to signal the body at the deadline, and then kill it."""
        self._write(_ALARM, (_KILL if killable else _SIGNAL) if armed else _SILENT)

    def finish(self) -> None:
        """Note that the body has ended."""
        self._write(_FINISHED, 1)

    def close(self, forget: bool = False) -> None:
        """Stop renewal. The attempt stays readable, in case the process dies before its release."""
        self._write(_STATE, _FORGOTTEN if forget else _IDLE)

    def _read(self, field: int) -> int:
        """Return the number in a word that has a serial, or 0 if that is another use's."""
        number, serial = divmod(self._words[self._at + field], _SERIALS)
        return number if serial == self._serial else 0

    def _write(self, field: int, number: int) -> None:
        self._words[self._at + field] = number * _SERIALS + self._serial


class SharedLedger(Ledger):
    """A process's cells. Make one with `create` or `attach`."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        weakref.finalize(self, os.close, fd).atexit = False
        #: Every map stays open: entries point into it, and closing it would drop the file's lock.
        self._maps: list[mmap.mmap] = []
        #: The cell of each entry, and by size the entries that have gone.
        self._cells: dict[weakref.ref[SharedEntry], int] = {}
        self._gone: defaultdict[int, list[weakref.ref[SharedEntry]]] = defaultdict(list)
        self._growing = threading.RLock()
        self._map()

    @classmethod
    def create(cls, folder: Path, settings: Settings) -> SharedLedger:
        """Make a ledger for the watchdog process that watches `folder`."""
        start = bytes(_SETTINGS * _WORD) + pickle.dumps(settings)
        fd, draft = tempfile.mkstemp(prefix=f"{os.getpid()}-", dir=folder)
        # The kernel drops this lock when the process dies, and a forked child never has it.
        fcntl.lockf(fd, fcntl.LOCK_EX)
        _write_all(fd, start + bytes(_FIRST_MAP - len(start) % _FIRST_MAP), 0)
        ledger = cls(fd)
        words = ledger._words
        words[_VERSION], words[_PID] = VERSION, os.getpid()
        words[_FIRST_CELL] = words[_END] = len(start) // _WORD + 1
        ledger.pulse()
        Path(draft).rename(f"{draft}.ledger")
        return ledger

    @classmethod
    def attach(cls, path: Path) -> SharedLedger:
        """Open another process's ledger."""
        return cls(os.open(path, os.O_RDWR))

    # The holder's side.

    def add(self, attempt: Attempt) -> SharedEntry:
        """Write an attempt down, so that it is released if this process dies."""
        fields = (attempt.owner, attempt.keys, attempt.limits, attempt.slots, attempt.began)
        payload = marshal.dumps((*fields, b"", attempt.terms))
        size = 1 << (_PAYLOAD + len(payload) // _WORD).bit_length()
        gone = self._gone[size]
        try:
            at = self._cells.pop(gone.pop())
        except IndexError:
            at = self._new_cell(size)
        words, start = self._words, (at + _PAYLOAD) * _WORD
        serial = (words[at + _STATE] + 1) % _SERIALS
        self._maps[-1][start : start + len(payload)] = payload
        words[at + _LENGTH], words[at + _CHECKSUM] = len(payload), zlib.crc32(payload, serial)
        words[at + _RENEWED] = words[at + _ALARM] = words[at + _FINISHED] = 0  # serials wrap round
        words[at + _STATE] = serial
        entry = SharedEntry(words, at, serial, attempt)
        # The callback runs no Python code, and so can swallow no interrupt.
        self._cells[weakref.ref(entry, gone.append)] = at
        return entry

    def unattended_for(self) -> float:
        """Say how long ago a watchdog process last looked."""
        return now() - self._words[_HEARTBEAT] / 1000

    def _new_cell(self, size: int) -> int:
        with self._growing:
            at, length = self._words[_END], len(self._maps[-1])
            if (at + size) * _WORD > length:
                # Written, not sparse: a full disk is an error here, but a crash through the map.
                _write_all(self._fd, bytes(max(length, size * _WORD)), length)
                self._map()
            self._words[at + _SIZE] = size
            self._words[_END] = at + size
        return at

    def _map(self) -> None:
        self._maps.append(mmap.mmap(self._fd, os.fstat(self._fd).st_size // _WORD * _WORD))
        self._words = memoryview(self._maps[-1]).cast("Q")

    # The watchdog's side.

    @property
    def pid(self) -> int:
        """The holder's process id."""
        return self._words[_PID]

    @property
    def size(self) -> int:
        """Roughly how many cells there are."""
        return self._words[_END] // 32

    def settings(self) -> Settings:
        """Read the settings that the holder uses. Do that first: it checks the version."""
        if self._words[_VERSION] != VERSION:
            raise UnknownLedger("A worker runs another version of celery_redlock; restart it")
        pickled = self._maps[-1][_SETTINGS * _WORD : self._words[_FIRST_CELL] * _WORD]
        settings: Settings = pickle.loads(pickled)  # noqa: S301  # only our user can write here
        return settings

    def pulse(self) -> None:
        """Show the holder that its leases are looked after."""
        self._words[_HEARTBEAT] = int(now() * 1000)

    def abandoned(self) -> bool:
        """Say whether the holder has died."""
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError, PermissionError:
            return False
        return True

    def live(self) -> Iterator[SharedEntry]:
        """Go through the leases that are granted and not released. Nothing is kept of them."""
        return self._entries({_LIVE})

    def armed(self) -> Iterator[SharedEntry]:
        """Go through the leases whose bodies want a signal."""
        return self._entries({_LIVE}, armed=True)

    def close_all(self) -> list[Attempt]:
        """Stop renewal for a holder that has died. List all that may have reached a node."""
        entries = list(self._entries({_IDLE, _LIVE}))
        for entry in entries:
            entry.close()
        return [entry.attempt for entry in entries]

    def _entries(self, states: set[int], *, armed: bool = False) -> Iterator[SharedEntry]:
        if self._words[_VERSION] != VERSION:
            return
        at, end = self._words[_FIRST_CELL], self._words[_END]
        if end > len(self._words):
            self._map()
        words = self._words
        while at < end:
            state, serial = divmod(words[at + _STATE], _SERIALS)
            if state in states and (not armed or words[at + _ALARM] // _SERIALS != _SILENT):
                if entry := self._entry(at, serial):
                    yield entry
            at += words[at + _SIZE]

    def _entry(self, at: int, serial: int) -> SharedEntry | None:
        words, start = self._words, (at + _PAYLOAD) * _WORD
        payload = self._maps[-1][start : start + words[at + _LENGTH]]
        if not payload or zlib.crc32(payload, serial) != words[at + _CHECKSUM]:
            return None  # the holder is rewriting the cell
        entry = SharedEntry(words, at, serial, Attempt(*marshal.loads(payload)))  # noqa: S302
        entry.granted_until = words[at + _GRANTED_UNTIL] / 1000
        entry.hold_until = words[at + _HOLD_UNTIL] / 1000 or math.inf
        return entry if words[at + _STATE] % _SERIALS == serial else None


def _write_all(fd: int, data: bytes, offset: int) -> None:
    if os.pwrite(fd, data, offset) < len(data):
        raise OSError("no space left for the ledger of leases")
