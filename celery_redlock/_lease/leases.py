"""One process's leases: having them renewed, and ending those that nobody can release any more.

An interrupt can land between any two steps, so no `finally` is sure to run. Instead the library
refers to a `Lease` only weakly, and a thread looks for those whose holder has gone. Nothing runs in
a finalizer, where it could swallow an interrupt.
"""

import gc
import math
import os
import pickle
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from .._base.background import Background
from .._base.clock import now
from .._base.threads import log, running_task, spawn
from .._node.request import Request
from .._node.settings import LOCAL_GUARD
from .._quorum.locking import Attempt, Locking
from .._quorum.owner import Holder
from .._quorum.votes import Quorum
from .target import Target
from .watchdog import supervisor
from .watchdog.ledger import Entry, Ledger
from .watchdog.renewal import Renewal
from .watchdog.shared_ledger import SharedLedger

#: Gives a true value for as long as the code that took a lease can still release it.
type Lifetime = Callable[[], object]

#: The leases that a task's body, or its admission, has opened and not released. They end with it.
opened: ContextVar[dict[OpenLease, None] | None] = ContextVar("opened", default=None)

_SWEEP_INTERVAL = 0.5
_FIRST_COLLECTION = 2.0
_COLLECTING_SHARE = 0.01


class OpenLease:
    """The state of a lease. It does not keep the user's `Lease` alive."""

    __slots__ = (
        *("_body", "_ended", "_lost", "collect_at", "entry", "kept", "lease", "leases", "lifetime"),
        *("_task", "armed", "on_loop", "rates", "releasing", "starts_at", "target"),
    )

    def __init__(
        self,
        leases: Leases,
        lease: Any,
        target: Target,
        entry: Entry,
        lifetime: Lifetime | None,
        on_loop: bool,
    ) -> None:
        self.leases, self.target, self.entry = leases, target, entry
        self.lease, self.lifetime = weakref.ref(lease), lifetime
        #: When to find out whether only a reference cycle keeps the `Lease`.
        self.collect_at = entry.attempt.began + _FIRST_COLLECTION
        #: Whether an asyncio task holds it. Then ending it never waits.
        self.on_loop = on_loop
        self._task = running_task() if on_loop else None
        self.armed = self.releasing = self._ended = self._lost = False
        #: Whether its block has ended, and a transaction keeps it.
        self.kept = False
        #: The starts that it was granted and has not made.
        self.rates: Entry | None = None
        #: With those, the moment from which they may be made.
        self.starts_at: float
        # An asyncio task inherits the variable from the body that started it, and may outlive that.
        self._body = None if on_loop else opened.get()
        # Last: from here on anyone may end it.
        leases.open[self] = None
        if self._body is not None:
            self._body[self] = None

    @property
    def lost(self) -> bool:
        """Whether it ended before it was released."""
        if not (self._lost or self.releasing):
            # The clock is read first: a renewal between the two reads is then no loss.
            if now() >= self.entry.deadline:
                self._lost |= not self.releasing and self.entry.live
        return self._lost

    @property
    def abandoned(self) -> bool:
        """Whether the `Lease` has gone, or the code that took it has ended or can never go on."""
        if (task := self._task and self._task()) and task.get_loop().is_closed():
            if not task.done():  # one that is done may have handed the lease on
                return True
        return self.lease() is None or (self.lifetime is not None and not self.lifetime())

    @property
    def start_has_lapsed(self) -> bool:
        """Whether the starts that it was granted may have gone to another, for want of renewal."""
        return self.rates is not None and now() >= self.rates.valid_until

    @property
    def is_ours(self) -> bool:
        """Whether this process took it, and has not begun to release it."""
        return not (self.releasing or self.leases.inherited)

    def arm(self, *, armed: bool, killable: bool = False) -> None:
        """Tell the watchdog whether to signal a body at the deadline, and then kill it."""
        self.armed = armed
        if self.is_ours:
            self.entry.arm(armed, killable)

    def allow(self, who: Hashable, *, bounded: bool = True) -> None:
        """Let the blocks that `who` opens enter it.

        It is `bounded` if a statement or a task's run is sure to end it, whatever refers to it.
        """
        if bounded:
            self.collect_at = math.inf
        for key in self.target.enterable:
            self.leases.entered[who, key] = self

    def forbid(self, who: Hashable) -> None:
        """Undo `allow`."""
        entered = self.leases.entered
        for key in self.target.enterable:
            if entered.get((who, key)) is self:
                entered.pop((who, key), None)

    def is_allowed(self, who: Hashable) -> bool:
        """Say whether the block that took it is still open."""
        return all((who, key) in self.leases.entered for key in self.target.enterable)

    def count_start(self) -> Request | None:
        """Return the request that makes the starts that it was granted, if there are any."""
        if (rates := self.rates) is None:
            return None
        self.rates = None  # first, so that no release refunds a start that was made
        rates.close(forget=True)
        return self.leases.locking.start(rates.attempt)

    def release(self, wait: bool = True) -> None:
        """Stop renewal and tell the nodes. With `wait`, until a majority knows."""
        leases = self.leases
        if self._ended or leases.inherited:
            return
        _ = self.lost  # settled for good before it counts as released
        self.releasing = True
        self.entry.close()
        if self.rates:
            self.send(leases.locking.release(self.rates.attempt))
        self.send(leases.locking.release(self.entry.attempt, wait))
        # Only now, so that if an interrupt lands above, the next call does it again.
        self.discard()

    def send(self, request: Request) -> None:
        """Send a request about the lease, and wait for it unless that would block a loop."""
        transport = self.leases.transport
        (transport.post if self.on_loop else transport.wait)(request)

    def discard(self) -> None:
        """Stop looking after a lease whose release has been sent."""
        self.releasing = True
        if self.rates:
            self.rates.close()
        self.leases.open.pop(self, None)
        if self._body is not None:
            self._body.pop(self, None)
        self._ended = True


class Leases(Background):
    """Its thread ends abandoned leases, and renews the rest unless a watchdog process does."""

    def __init__(self, quorum: Quorum, locking: Locking, user: object) -> None:
        super().__init__("leases", linger=quorum.settings.ttl)
        # The thread keeps this alive, so that a caller who drops it finds the same links again.
        self._user = user
        self._settings, self.locking, self.transport = quorum.settings, locking, quorum.transport()
        self.quorum = quorum
        self.label = Holder.label()
        self.ledger = self._new_ledger()
        self.open: dict[OpenLease, None] = {}
        #: Those that `lock()` may enter again, by `caller()` and Redis key.
        self.entered: dict[tuple[Hashable, bytes], OpenLease] = {}
        self._renewal = Renewal(quorum, lambda: self.ledger.live())  # noqa: PLW0108  # it can change
        self._sweep_due = self._may_collect_at = 0.0

    def share_ledger(self) -> None:
        """Make sure of a ledger in the worker's folder, even if locks were used earlier."""
        if not isinstance(self.ledger, SharedLedger):
            # Kept even if unused: the watchdog stays only while this process has a ledger there.
            self._shared = self._new_ledger()
            if not self.open:
                self.ledger = self._shared

    def attempts_of(self, pid: int) -> list[Attempt]:
        """List the live leases of this process, or of another of the same worker."""
        if pid == os.getpid():  # closing a second handle on our own file would drop its lock
            return [entry.attempt for entry in self.ledger.live()]
        attempts = []
        for path in supervisor.folder.glob(f"{pid}-*.ledger") if supervisor.folder else ():
            with suppress(FileNotFoundError):
                attempts += [entry.attempt for entry in SharedLedger.attach(path).live()]
        return attempts

    def sweep(self) -> None:
        """Release the abandoned leases, and look for those that only a cycle keeps."""
        for name, lease in self.entered.copy().items():
            if lease.abandoned and self.entered.get(name) is lease:
                self.entered.pop(name, None)
        moment, due = now(), []
        for lease in self.open.copy():
            # The second test: it may have been released, and then dropped, since the copy.
            if lease.abandoned and lease in self.open:
                lease.release(wait=False)
                log.warning(
                    "Released the lock on %s: its lease was thrown away, or an interrupt kept "
                    "its holder from releasing it",
                    lease.target,
                )
            elif moment >= lease.collect_at:
                due.append(lease)
        if due and moment >= self._may_collect_at:
            for lease in due:
                age = moment - lease.entry.attempt.began
                lease.collect_at = moment + min(age, self._settings.ttl)
            self._may_collect_at = math.inf
            spawn(self._collect, name="collect")  # users' finalizers must not delay a renewal

    def _collect(self) -> None:
        """Collect cycles, such as an exception and its frames. An idle process never would."""
        began = now()
        gc.collect()
        self._may_collect_at = began + (now() - began) / _COLLECTING_SHARE

    def _new_ledger(self) -> Ledger:
        if supervisor.folder is not None and not self._settings.in_memory:
            try:
                return SharedLedger.create(supervisor.folder, self._settings)
            except (OSError, pickle.PicklingError, AttributeError, TypeError) as error:
                log.warning("The worker's watchdog is out of reach; using a thread: %s", error)
        return Ledger()

    def _is_needed(self) -> bool:
        return bool(self.open)

    def _step(self) -> None:
        if now() >= self._sweep_due:
            self._sweep_due = now() + _SWEEP_INTERVAL
            self.sweep()
        patience = min(self._settings.renew_interval, LOCAL_GUARD / 2)
        if (left := patience - self.ledger.unattended_for()) < 0:
            self.transport.run(self._renewal.step(self.transport.links_opened))
        self._sleep(max(left, self._settings.poll_interval))
