"""The `redlock` message header. It is a stored format: fields may be added, never changed."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._quorum.claims import Claim

NAME = "redlock"
_VERSION = 1


class Header(NamedTuple):
    """What a message says about itself."""

    #: The task id it was written for. Users pass headers on to other tasks.
    task_id: str
    #: New for each publish, and kept by redeliveries and by waiting.
    nonce: str
    #: Whether it is part of a workflow. None if the producer could not tell.
    member: bool | None = None
    #: The task's name and what makes calls equal, where an option needs that.
    call: str = ""
    #: The nodes' time in µs when it was sent, if a later call or run may supersede it.
    stamp: int = 0
    #: When it first had to wait, and when it was last published again, in seconds since 1970.
    since: float = 0.0
    rotated: float = 0.0
    #: Set if the nonce is only a digest of the message, which an equal new message would share.
    ambiguous: bool = False
    #: Set by the scheduler, whose repeated send must keep both the task id and the nonce.
    tick: bool = False

    @classmethod
    def read(cls, headers: Mapping[str, Any] | None, task_id: str | None) -> "Header | None":
        """Return the header, if there is a sound one for this task id."""
        try:
            fields = json.loads((headers or {})[NAME])
            header = cls(**{name: fields[name] for name in cls._fields if name in fields})
        except (KeyError, TypeError, ValueError):
            return None
        return header if header.task_id == task_id else None

    def added_to(self, headers: Mapping[str, Any] | None) -> dict[str, Any]:
        """Return a copy of `headers` with this one in it."""
        defaults = self._field_defaults
        fields = {k: v for k, v in zip(self._fields, self, strict=True) if v != defaults.get(k)}
        return {**(headers or {}), NAME: json.dumps({"v": _VERSION, **fields})}

    @property
    def claim(self) -> Claim:
        """The claim that the message has, if it has one."""
        return Claim(self.call, self.nonce, self.task_id)


def message_name(task_id: str, retries: int, nonce: str) -> str:
    """Name a message so that all its copies, and no other message, have that name."""
    return f"{task_id}:{retries}:{nonce}"
