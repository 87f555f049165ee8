"""The leases of one process, as whoever renews them reads them."""

import math
from collections.abc import Iterator

from ..._quorum.locking import Attempt


class Entry:
    """One attempt in a ledger. Moments are by `clock.now`."""

    #: Whether the lease is granted and not yet released.
    live = False
    #: Whether its body has ended. A node that has forgotten the lease is told that too.
    finished = False
    #: When the holder must stop. Renewal moves it.
    valid_until = 0.0
    #: When `lock_max_hold` ends the lease.
    hold_until = math.inf

    def __init__(self, attempt: Attempt, listed: dict[Entry, None]) -> None:
        self.attempt, self._listed = attempt, listed

    @property
    def deadline(self) -> float:
        """When the lease ends, unless it is renewed."""
        return min(self.valid_until, self.hold_until)

    def grant(self, valid_until: float, hold_until: float) -> None:
        """Have the lease renewed."""
        self.valid_until, self.hold_until, self.live = valid_until, hold_until, True
        self._listed[self] = None

    def arm(self, armed: bool, killable: bool) -> None:
        """Tell a watchdog process whether to signal the body at the deadline, and then kill it."""

    def finish(self) -> None:
        """Note that the body has ended."""
        self.finished = True

    def close(self, forget: bool = False) -> None:  # noqa: ARG002
        """Stop renewal. An interrupt can make this run twice.

        Unless told to `forget` it, a watchdog process releases the attempt if this process dies.
        """
        self.live = False
        self._listed.pop(self, None)


class Ledger:
    """For renewal by a thread of this process. It dies with us, so it lists only grants."""

    def __init__(self) -> None:
        self._live: dict[Entry, None] = {}

    def add(self, attempt: Attempt) -> Entry:
        """Write an attempt down, before it is sent."""
        return Entry(attempt, self._live)

    def live(self) -> Iterator[Entry]:
        """Go through the leases that are granted and not released."""
        return iter(self._live.copy())

    def unattended_for(self) -> float:
        """Say how long ago a watchdog process last looked."""
        return math.inf
