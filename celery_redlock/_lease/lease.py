"""One holding of a lock."""

from collections.abc import Callable, Sequence
from types import TracebackType

from .._base.clock import now
from .._base.errors import ConfigurationError, LockLost
from .._base.operations import Operation, Wait, pause
from .._quorum.locking import drift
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
        #: The leases that have the rest of the keys that were asked for, the latest first.
        self._outer: Sequence[Lease] = ()
        # These two may refer back to the lease, so nothing else of ours may keep them.
        self._entrances: list[Entrance] | None = None
        self._on_lost: Callable[[Lease], object] | None = None
        self._open = OpenLease(leases, self, target, entry, lifetime, on_loop)

    def __repr__(self) -> str:
        return f"<Lease {self.target}: {'held' if self.held else 'not held'}>"

    def __enter__(self) -> Lease:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not transactions.keep(self):
            self._end(wait=False)
        if kind is None and self.lost:
            self.check()

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys that the lease is for."""
        return self.target.names or tuple(key for lease in self._outer for key in lease.keys)

    @property
    def held(self) -> bool:
        """Whether the lease is still ours. Asks no node, and once false it stays false."""
        own = not (self._open.lost or self._open.releasing) and self._entry.live
        return own and all(lease.held for lease in self._outer)

    @property
    def lost(self) -> bool:
        """Whether the lease ended before it was released."""
        return self._open.lost or (bool(self._outer) and any(each.lost for each in self._outer))

    @property
    def token(self) -> int:
        """A number above that of every earlier holder of these keys, for a resource to check.

        The first read asks the nodes, and raises `LockLost` if the lease ends before they agree.
        Under `async with`, and in an `async def` task, it has been drawn already.
        """
        if not (self._token or self._has_token or any(each._has_token for each in self._outer)):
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
        for lease in self._outer:
            lease.check()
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
        if self._token:
            return True
        if self._has_token:
            token = yield from self._open.leases.locking.fence(self._entry.attempt, drawn)
        elif others := [lease for lease in self._outer if lease._has_token]:
            # It was taken after the others, so its token is above their keys' earlier ones too.
            # A workflow's is older than any of its step's own.
            latest = max(others, key=lambda lease: lease.target.has_own_key)
            drew = yield from latest._draw_token()
            token = max(lease._token for lease in others) if drew else None
        else:
            return True
        if token is None or not self.held:
            return False
        self._token = self._token or token
        return True

    def _await_token(self) -> Operation[None]:
        self.check()
        while not (yield from self._draw_token()):
            self.check()
            yield pause(self._open.leases.quorum.settings.poll_interval)

    def _await_start(self) -> Operation[None]:
        """Wait for the moment from which its rates were granted."""
        while self._open.rates and now() < self._open.starts_at:
            yield Wait(self._open.starts_at)

    def _start(self) -> Operation[None]:
        """Have its rates count it, as soon as they allow."""
        state = self._open
        yield from self._await_start()
        if state.start_has_lapsed:
            raise LockLost(f"The start that was granted on {self.target} was not renewed")
        if request := state.count_start():
            yield request

    def _finish(self, until: float | None = 0.0) -> None:
        """Stop counting as a running holder. `until` is as for `_await_end`; None never waits."""
        if self._open.is_ours:
            self._entry.finish()
            leases = self._open.leases
            if until is None or self._open.on_loop:
                leases.transport.post(leases.locking.finish(self._entry.attempt, awaited=False))
            else:
                leases.transport.run(self._await_end(until))

    def _await_end(self, until: float) -> Operation[None]:
        """Wait for a majority to know of `_end` or `_finish`.

        Other processes may reach nodes that we cannot. So a finish is repeated `until` that moment,
        for as long as they could take us for running. That counts from the last renewal that can
        have reached a node, whether or not its reply came back.
        """
        locking, entry = self._open.leases.locking, self._entry
        if self._open.releasing:
            yield locking.release(entry.attempt, awaited=True)
        ttl = locking.settings.ttl
        ends = min(until, min(now(), entry.valid_until) + ttl + drift(ttl))
        while entry.finished and not self._open.releasing:
            yield (request := locking.finish(entry.attempt))
            if self._open.leases.quorum.answered(request.replies) or now() >= ends:
                break
            yield pause(locking.settings.poll_interval)

    def _end(self, wait: bool) -> None:
        self._open.release(wait)
        self._entrances = None


class JointLease(Lease):
    """Stands for several leases that a block enters at once. It holds nothing of its own."""

    __slots__ = ()
    _has_token = False

    def __init__(self, target: Target, parts: Sequence[Lease]) -> None:
        self.target, self._outer, self._token = target, parts, 0
        self._entry, self._open = parts[0]._entry, parts[0]._open
        self._entrances = self._on_lost = None

    def _end(self, wait: bool) -> None:
        for lease in self._outer:
            lease._end(wait)
