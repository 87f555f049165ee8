"""Pauses: rows that keep a key from being granted, on any terms."""

import math
from collections.abc import Sequence

from .._base.operations import Operation
from .._node.request import ALWAYS, Request
from .owner import new_owner
from .votes import Quorum, script

_PAUSE = script("records", "rates", "turns", "pause")


def pause(quorum: Quorum, name: str, label: bytes, lasts: float | None) -> Operation[bool]:
    """Pause a key for that many seconds, or until it is resumed. Say whether it was paused."""
    ms = "" if lasts is None else math.ceil(lasts * 1000)
    return _tell(quorum, _PAUSE((quorum.state_key, quorum.key("lock", name)), new_owner(label), ms))


def resume(quorum: Quorum, name: str, rates: Sequence[bytes]) -> Operation[bool]:
    """End a pause, and wake the waiters of the key and its `rates`. Say whether there was one."""
    return _tell(quorum, _PAUSE((quorum.state_key, quorum.key("lock", name), *rates)))


def _tell(quorum: Quorum, command: bytes) -> Operation[bool]:
    yield (request := Request(command, owed_since=ALWAYS))
    return 1 in quorum.answers(request.replies)
