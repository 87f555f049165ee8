"""One holding of a lock."""

from collections.abc import Callable, Sequence
from types import TracebackType

from .._base.clock import now
from .._base.errors import ConfigurationError, LockLost
from .._base.operations import Operation, pause
from . import transactions
from .leases import Leases, Lifetime, OpenLease
from .nesting import Entrance
from .target import Target
from .watchdog.ledger import Entry


class Lease:
    """The right to a key, renewed in the background until it is released or lost.

    Keep it for as long as you need the key: one that nothing refers to is released.
    As a context manager it releases on exit, and raises `LockLost` if it was lost meanwhile.
    Inside a Django transaction, it is released when that ends.
    """

    __slots__ = (
        "__weakref__",
        "_entrances",
        "_entry",
        "_on_lost",
        "_open",
        "_outer",
        "_token",
        "target",
    )

    def __init__(
        self, leases: Leases, target: Target, entry: Entry, lifetime: Lifetime | None, on_loop: bool
    ) -> None:
        self.target, self._entry, self._token = target, entry, 0
        #: The lease that has the rest of the keys that were asked for, if some were held already.
        self._outer: Lease | None = None
        # These two may refer back to the lease, so nothing else of ours may keep them.
        self._entrances: list[Entrance] | None = None
        self._on_lost: Callable[[Lease], object] | None = None
        self._open = OpenLease(leases, self, target, entry, lifetime, on_loop)

    def __repr__(self) -> str:
        return f"<Lease {self.target}: {'held' if self.held else 'not held'}>"

    def __enter__(self) -> "Lease":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not transactions.keep(self):
            self._end(wait=False)
        if kind is None and self._open.lost:
            self.check()

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys that the lease is for."""
        return self.target.names

    @property
    def held(self) -> bool:
        """Whether the lease is still ours. Asks no node, and once false it stays false."""
        return not (self._open.lost or self._open.releasing) and self._entry.live

    @property
    def lost(self) -> bool:
        """Whether the lease ended before it was released."""
        return self._open.lost

    @property
    def token(self) -> int:
        """A number above that of every earlier holder of these keys, for a resource to check.

        The first read asks the nodes, and raises `LockLost` if the lease ends before they agree.
        Under `async with`, and in an `async def` task, it has been drawn already.
        """
        if not self._has_token and self._outer is not None:
            return self._outer.token
        if not self._has_token:
            raise ConfigurationError(
                "A lock with a limit above 1, or only rates or shared keys, has no fencing token"
            )
        if not self._token:
            self._open.leases.quorum.run(self._await_token())
        return self._token

    def check(self) -> None:
        """Raise `LockLost` unless the lease is held."""
        if self.held:
            return
        if not self.lost:
            raise LockLost(f"The lock on {self.target} has been released")
        if now() >= self._entry.hold_until:
            raise LockLost(f"The lock on {self.target} was held for longer than lock_max_hold")
        raise LockLost(
            f"The lock on {self.target} was lost: not renewed, or released by an operator"
        )

    def release(self) -> None:
        """Give the lock up, and wait until a majority knows; under `async with`, do not wait.

        It never raises. A second call, or a call in a forked child, does nothing.
        """
        self._end(wait=True)

    # The rest is for the library's own layers.

    @property
    def _has_token(self) -> bool:
        return 1 in self.target.enterable.values()

    def _draw_token(self, drawn: Sequence[int] = ()) -> Operation[bool]:
        """Try once. Say whether reading `token` will ask no node from now on."""
        if self._has_token and not self._token:
            token = yield from self._open.leases.locking.fence(self._entry.attempt, drawn)
            if token is None or not self.held:
                return False
            self._token = self._token or token
        return True

    def _await_token(self) -> Operation[None]:
        self.check()
        while not (yield from self._draw_token()):
            self.check()
            yield pause(self._open.leases.quorum.settings.poll_interval)

    def _start(self) -> None:
        if rates := self._open.rates:
            self._open.rates = None  # first, so that no release refunds a start that was made
            self._open.send(self._open.leases.locking.start(rates))

    def _arm(self, *, armed: bool, killable: bool = False) -> None:
        if self._open.is_ours:
            self._entry.arm(armed, killable)

    def _finish(self) -> None:
        if self._open.is_ours:
            self._entry.finish()
            self._open.send(self._open.leases.locking.finish(self._entry.attempt))

    def _await_end(self) -> Operation[None]:
        """Wait for what `_end` or `_finish` has not waited for on an event loop."""
        locking, attempt = self._open.leases.locking, self._entry.attempt
        if self._open.releasing:
            yield locking.release(attempt, awaited=True)
        elif self._entry.finished:
            yield locking.finish(attempt)

    def _end(self, wait: bool) -> None:
        self._open.release(wait)
        self._entrances = None
