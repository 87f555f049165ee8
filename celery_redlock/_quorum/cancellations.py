"""Cancellations: the calls that were revoked or purged, and that no other may give way to."""

import math
from collections.abc import Sequence

from .._base.chance import dice
from .._base.operations import Operation
from .claims import PATIENCE, deliver
from .votes import Quorum, blocking, script

_CANCEL = script("records", "cancellations", "cancel")
_CANCELLED = script("records", "cancellations", "cancelled")
_BATCH = 1000


class Cancellations:
    """The cancellations' protocol. With `wait`, a write gives a majority time to answer."""

    def __init__(self, quorum: Quorum) -> None:
        self._quorum = quorum
        self._keys = quorum.state_key, quorum.key("revoked", "")

    @blocking
    def revoke(self, task_ids: Sequence[object], *, wait: bool) -> Operation[None]:
        """Cancel these tasks, queued or running."""
        ids = [str(task_id) for task_id in task_ids if task_id]
        batches = (ids[start : start + _BATCH] for start in range(0, len(ids), _BATCH))
        commands = [_CANCEL(self._keys, 0, dice.getrandbits(31), *batch) for batch in batches]
        yield from deliver(self._quorum, commands, PATIENCE if wait else None)

    @blocking
    def revoke_unnamed(self, *, terminate: bool, wait: bool) -> Operation[None]:
        """Cancel all queued tasks, as any may be meant; with `terminate`, running ones too."""
        command = _CANCEL(self._keys, 1, 0, *[""] * terminate)
        yield from deliver(self._quorum, [command], PATIENCE if wait else None)

    @blocking
    def covers(
        self, task_id: str, sent: int | None = None, timeout: float = math.inf
    ) -> Operation[bool]:
        """Say whether a running task is cancelled, or one that was `sent` at that time in µs."""
        command = _CANCELLED(self._keys, task_id, "" if sent is None else sent // 1000)
        return 1 in (yield from self._quorum.poll(command, timeout))
