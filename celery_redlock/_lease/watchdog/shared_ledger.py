"""A ledger in a mapped file, for a worker's watchdog process.

Taking a lease costs no system call, a holder that is stuck in C needs to do nothing, and a new
watchdog finds all that the old one knew.

Everything is counted in 8-byte words, and each word has one writer. After the header come
cells, which are reused but never moved or resized:

    SHAPE    holder    the cell's size in words, and above bit 32 the bid's length in bytes
    STAMP    holder    the bid's checksum, and below bit 8 the flags; written last
    FIRST    holder    valid until, in ms, as granted
    HOLD     holder    when `lock_max_hold` ends the lease, in ms, or 0
    VERDICT  watchdog  valid until, in ms, and below bit 24 a tag that names the bid
    ...      holder    the bid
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
from ..._base.errors import ConfigurationError
from ..._node.settings import Settings
from ..._quorum.locking import Bid

#: The watchdog renews it; a body wants a signal when it ends; the process may then be killed;
#: its body has ended.
LIVE, ARMED, KILLABLE, FINISHED = 1, 2, 4, 8

_BYTES = 256 * 2**20  # address space only: a page costs memory once a cell uses it
_START, _END, _PID, _HEARTBEAT, _HEADER = range(5)
_SHAPE, _STAMP, _FIRST, _HOLD, _VERDICT, _BID = range(6)
_TAG = 2**24 - 1


class SharedCard:
    """One cell, as the holder or the watchdog sees it."""

    __slots__ = ("_first", "_free", "_words", "at", "bid", "checksum", "hold_until")

    def __init__(
        self, words: memoryview, at: int, checksum: int, bid: Bid, free: list[int] | None = None
    ) -> None:
        """The holder gives the list of `free` cells that this one is to go back to."""
        self._words, self.at, self.checksum, self.bid = words, at, checksum, bid
        self._first, self.hold_until, self._free = 0.0, math.inf, free

    @property
    def flags(self) -> int:
        """The flags, or none once the cell has gone to another bid."""
        stamp = self._words[self.at + _STAMP]
        return stamp & 255 if stamp >> 8 == self.checksum else 0

    @flags.setter
    def flags(self, flags: int) -> None:
        self._words[self.at + _STAMP] = self.checksum << 8 | flags

    @property
    def live(self) -> bool:
        """Whether the lease is granted and not yet released."""
        stamp = self._words[self.at + _STAMP]
        return stamp >> 8 == self.checksum and stamp & LIVE != 0

    @property
    def finished(self) -> bool:
        """Whether its body has ended."""
        return self._words[self.at + _STAMP] & FINISHED != 0

    @finished.setter
    def finished(self, finished: bool) -> None:
        self.flags |= FINISHED * finished

    @property
    def valid_until(self) -> float:
        """When the holder must stop."""
        verdict = self._words[self.at + _VERDICT]
        # The watchdog may write its verdict on a lease after the cell has been reused.
        return (verdict >> 24) / 1000 if verdict & _TAG == self.checksum & _TAG | 1 else self._first

    @valid_until.setter
    def valid_until(self, moment: float) -> None:
        self._words[self.at + _VERDICT] = int(moment * 1000) << 24 | self.checksum & _TAG | 1

    def grant(self, valid_until: float, hold_until: float) -> None:
        """Hand the lease to the watchdog."""
        words, at = self._words, self.at
        self._first, self.hold_until = valid_until, hold_until
        words[at + _FIRST] = int(valid_until * 1000)
        words[at + _HOLD] = int(hold_until * 1000) if hold_until < math.inf else 0
        words[at + _STAMP] = self.checksum << 8 | LIVE

    def arm(self, armed: bool, killable: bool) -> None:
        """Say whether a body wants a signal when the lease ends, and may then be killed."""
        words, at = self._words, self.at + _STAMP
        flags = LIVE | ARMED * armed | KILLABLE * killable | words[at] & FINISHED
        words[at] = self.checksum << 8 | flags

    def strike(self, forget: bool = False) -> None:
        """Stop renewal. The bid stays readable, in case the process dies before its release."""
        if (free := self._free) is not None:  # a cell must never be freed twice
            self._words[self.at + _STAMP] = 0 if forget else self.checksum << 8
            self._free = None
            free.append(self.at)


class SharedLedger:
    """A process's cells. Make one with `create` or `attach`."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._memory = mmap.mmap(fd, _BYTES)
        self._words = memoryview(self._memory).cast("Q")
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._mutex = threading.Lock()
        weakref.finalize(self, os.close, fd).atexit = False

    @classmethod
    def create(cls, folder: Path, settings: Settings) -> "SharedLedger":
        """Make a ledger for the watchdog process that watches `folder`."""
        described = pickle.dumps(settings)
        fd, draft = tempfile.mkstemp(prefix=f"{os.getpid()}-", dir=folder)
        # The kernel drops this lock when the process dies, and a forked child never has it.
        fcntl.lockf(fd, fcntl.LOCK_EX)
        os.ftruncate(fd, _BYTES)
        os.pwrite(fd, bytes(_HEADER * 8) + described, 0)
        ledger = cls(fd)
        ledger._words[_START] = ledger._words[_END] = _HEADER + len(described) // 8 + 1
        ledger._words[_PID] = os.getpid()
        ledger.pulse()
        Path(draft).rename(f"{draft}.ledger")
        return ledger

    @classmethod
    def attach(cls, path: Path) -> "SharedLedger":
        """Open another process's ledger."""
        return cls(os.open(path, os.O_RDWR))

    # The holder's side.

    def enter(self, bid: Bid) -> SharedCard:
        """Write a bid down, so that it is released if this process dies."""
        data = marshal.dumps((bid.owner, bid.keys, bid.limits, bid.slots, bid.began))
        size = 1 << (_BID + len(data) // 8).bit_length()
        free = self._free[size]
        try:
            at = free.pop()
        except IndexError:
            at = self._grow(size)
        words, checksum, start = self._words, zlib.crc32(data), (at + _BID) * 8
        words[at + _SHAPE] = len(data) << 32 | size
        self._memory[start : start + len(data)] = data
        words[at + _VERDICT] = 0  # the last lease's tag may happen to be this one's
        words[at + _STAMP] = checksum << 8
        return SharedCard(words, at, checksum, bid, free)

    def unattended_for(self) -> float:
        """Say how long ago a watchdog process last looked."""
        return now() - self._words[_HEARTBEAT] / 1000

    def _grow(self, size: int) -> int:
        with self._mutex:
            at = self._words[_END]
            if (at + size) * 8 > _BYTES:
                raise ConfigurationError("This process holds too many leases: 256 MiB of them")
            # A full disk is an error here, but a crash through the map.
            os.pwrite(self._fd, bytes(size * 8), at * 8)
            self._words[at + _SHAPE] = size
            self._words[_END] = at + size
        return at

    # The watchdog's side.

    @property
    def pid(self) -> int:
        """The holder's process id."""
        return self._words[_PID]

    def settings(self) -> Settings:
        """Read the settings that the holder uses."""
        described = self._memory[_HEADER * 8 : self._words[_START] * 8]
        settings: Settings = pickle.loads(described)  # noqa: S301  # only our user can write here
        return settings

    def pulse(self) -> None:
        """Show the holder that its leases are looked after."""
        self._words[_HEARTBEAT] = int(now() * 1000)

    def abandoned(self) -> bool:
        """Say whether the holder has died."""
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def live(self) -> Iterator[SharedCard]:
        """Go through the leases that are granted and not released. Nothing is kept of them."""
        words = self._words
        for at in self._cells():
            if (stamp := words[at + _STAMP]) & LIVE and (card := self._read(at, stamp)):
                yield card

    def armed(self, before: float) -> Iterator[SharedCard]:
        """Go through the leases of bodies that may have to stop by then."""
        words, due = self._words, before * 1000
        for at in self._cells():
            if (stamp := words[at + _STAMP]) & ARMED:
                verdict = words[at + _VERDICT]
                current = verdict & _TAG == stamp >> 8 & _TAG | 1
                deadline = verdict >> 24 if current else words[at + _FIRST]
                if deadline <= due or 0 < words[at + _HOLD] <= due:
                    yield from filter(None, [self._read(at, stamp)])

    @property
    def size(self) -> int:
        """Roughly how many cells there are."""
        return self._words[_END] // 32

    def bids(self) -> Iterator[Bid]:
        """Go through every bid that may have reached a node."""
        cards = (self._read(at, self._words[at + _STAMP]) for at in self._cells())
        return (card.bid for card in cards if card)

    def _cells(self) -> Iterator[int]:
        words = self._words
        at, end = words[_START], words[_END]
        while at < end:
            yield at
            at += words[at + _SHAPE] & 0xFFFFFFFF

    def _read(self, at: int, stamp: int) -> SharedCard | None:
        words, start, checksum = self._words, (at + _BID) * 8, stamp >> 8
        data = self._memory[start : start + (words[at + _SHAPE] >> 32)]
        if not data or zlib.crc32(data) != checksum:
            return None  # the holder is rewriting the cell
        card = SharedCard(words, at, checksum, Bid(*marshal.loads(data)))  # noqa: S302
        card._first = words[at + _FIRST] / 1000
        if hold_until := words[at + _HOLD]:
            card.hold_until = hold_until / 1000
        return card if words[at + _STAMP] >> 8 == checksum else None
