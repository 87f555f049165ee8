"""A holder's side of the watchdog: its ledger, and a thread that looks after its leases."""

import math
import os
import pickle
import threading
import time
from contextlib import suppress

from ..._base.clock import now
from ..._base.threads import log, outlive, spawn
from ..._node.settings import LOCAL_GUARD
from ..._quorum.locking import Bid
from ..._quorum.votes import Quorum
from ..hold import Holds
from . import supervisor
from .ledger import Ledger, PrivateLedger
from .renewal import Renewal
from .shared_ledger import SharedLedger

_SWEEP_INTERVAL = 0.5


class Keeper:
    """Sees to it that one process's leases on one set of nodes are renewed, or ended."""

    def __init__(self, quorum: Quorum, holds: Holds, user: object) -> None:
        # The thread keeps this alive, so that a caller who drops it finds the same links again.
        self._user = user
        self._quorum, self._settings, self._holds = quorum, quorum.settings, holds
        self._mutex, self._pid = threading.Lock(), os.getpid()
        self._ledger: Ledger | None = None
        #: The ledger, while a thread looks after it. Otherwise a bidder must call `watch`.
        self.watched: Ledger | None = None
        self.used_at = -math.inf

    def ledger(self) -> Ledger:
        """Return this process's ledger, made at first use."""
        if self._ledger is None:
            with self._mutex:
                self._ledger = self._ledger or self._new_ledger()
        return self._ledger

    def watch(self) -> None:
        """Start the thread, unless it runs."""
        with self._mutex:
            if self.watched is None:
                spawn(self._run, self._ledger)
                self.watched = self._ledger

    def share_ledger(self) -> None:
        """Make sure of a ledger in the worker's folder, even if locks were used earlier."""
        ledger = self.ledger()
        if isinstance(ledger, PrivateLedger):
            # Kept even if unused: the watchdog stays only while this process has a ledger there.
            self._retainer = self._new_ledger()
            if not self._holds.all:
                self._ledger, self.watched = self._retainer, None

    def bids_of(self, pid: int) -> list[Bid]:
        """List the live leases of this process, or of another of the same worker."""
        if pid == os.getpid():  # closing a second handle on our own file would drop its lock
            return [card.bid for card in self.ledger().live()]
        bids = []
        for path in supervisor.folder.glob(f"{pid}-*.ledger") if supervisor.folder else ():
            with suppress(FileNotFoundError):
                bids += [card.bid for card in SharedLedger.attach(path).live()]
        return bids

    def _new_ledger(self) -> Ledger:
        if supervisor.folder is not None and not self._settings.in_memory:
            try:
                return SharedLedger.create(supervisor.folder, self._settings)
            except (OSError, pickle.PicklingError, AttributeError, TypeError) as error:
                log.warning("The worker's watchdog is out of reach; using a thread: %s", error)
        return PrivateLedger()

    def _run(self, ledger: Ledger) -> None:
        """End abandoned leases, and renew the rest unless a watchdog process does."""
        settings, renewal = self._settings, Renewal(self._quorum, ledger.live)
        patience = min(settings.renew_interval, LOCAL_GUARD / 2)
        sweep_due = 0.0
        while ledger is self._ledger and self._pid == os.getpid():  # a greenlet outlives a fork
            if now() >= sweep_due:
                sweep_due = now() + _SWEEP_INTERVAL
                outlive(self._holds.sweep)
            if (left := patience - ledger.unattended_for()) < 0:
                outlive(renewal.step)
            time.sleep(max(left, settings.poll_interval))
            if now() - self.used_at > settings.ttl:
                with self._mutex:
                    # Cleared before the look, so a lease granted meanwhile starts a new thread.
                    self.watched = None
                    if not self._holds.all:
                        return
                    self.watched, self.used_at = ledger, now()
