"""The `redlock` message header. It is a stored format: fields may be added, never changed."""

import json
import math
import re
from collections.abc import Mapping
from itertools import compress
from operator import ne
from typing import Any, NamedTuple

from .._quorum.claims import Claim
from .._quorum.rules import Rule

NAME = "redlock"
_VERSION = 1
#: For how many seconds a slow minority of nodes is waited for, unless `Header.spare` is longer.
MOMENT = 0.25
_NONCE = re.compile(r"[!-~]{1,2048}")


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
    #: When it first had to wait, in seconds since 1970.
    since: float = 0.0
    #: Set by version 0.1 if the nonce is only a digest, which an equal new message would share.
    ambiguous: bool = False
    #: Set by the scheduler, whose repeated send must keep both the task id and the nonce.
    tick: bool = False
    #: A digest of its tenant, where an option needs that: "" for none, None if it is not known.
    tenant: str | None = None
    #: The exchange and routing key that it was sent with, once it has waited.
    route: list[str] | None = None
    #: Further `Rule`s, which the task's own code has turned out to need for this call.
    also: list[Any] | None = None
    #: Set if it has come back to its queue only to be rejected from there.
    rejected: bool = False
    #: If it was sent by name to RabbitMQ: the nonce that a redelivery of the original would get.
    digest: str = ""
    #: With that, the earliest that it can have reached a worker, in seconds since 1970.
    arrived: float = 0.0
    #: Set if the broker has said that it delivered the message before.
    redelivered: bool = False

    @classmethod
    def read(cls, headers: Mapping[str, Any] | None, task_id: str | None) -> Header | None:
        """Return the header, if there is a sound one for this task id."""
        header = cls.loads(headers.get(NAME)) if isinstance(headers, Mapping) else None
        return header if header and header.task_id == task_id else None

    @classmethod
    def loads(cls, text: Any) -> Header | None:
        """Return the header that this is the text of, if it is sound."""
        try:
            fields = json.loads(text)
            for unknown in fields.keys() - _FIELDS:
                del fields[unknown]
            header = cls(**fields)
            header = (
                header._replace(also=[*map(Rule.loads, header.also)]) if header.also else header
            )
        except AttributeError, RecursionError, TypeError, ValueError:
            return None
        return header if header._is_sound() else None

    def _is_sound(self) -> bool:
        return (
            all(map(isinstance, self, _TYPES, strict=False))
            and bool(_NONCE.fullmatch(self.nonce))
            and (not self.digest or self.digest.isalnum())
            and 0 <= self.stamp < 2**53
            and 0 <= self.since < 2**53
            and 0 <= self.arrived < 2**53
            and list(map(type, self.route or "")) in ([], [str, str])
        )

    def added_to(self, headers: Mapping[str, Any] | None) -> dict[str, Any]:
        """Return a copy of `headers` with this one in it."""
        return {**(headers or {}), NAME: self.dumps()}

    def dumps(self) -> str:
        """Undo `loads`."""
        fields = dict(
            compress(zip(self._fields, self, strict=True), map(ne, self, _DEFAULTS, strict=False))
        )
        return json.dumps({"v": _VERSION, **fields})

    def name(self, retries: int, *, queue: str = "", worker: str = "") -> MessageName:
        """Name its message, for a broadcast's `worker` or the `queue` that an exchange fed."""

        def named(nonce: str) -> str:
            return f"{self.task_id}:{retries}:{nonce}" + (worker and f":{worker}")

        own = named(self.nonce)
        if self.digest == self.nonce:
            return MessageName(own)
        if self.digest:  # it was no copy when it first came, and its copies go by its digest
            return MessageName(own, named(self.digest), self.arrived)
        return MessageName(f"{own}:{queue}", own) if queue and not worker else MessageName(own)

    @property
    def spare(self) -> float:
        """For how long a slow minority of nodes is waited for, to hear whether a copy has run.

        If every message waited in full, one slow node would set the pace of a backlog.
        """
        return math.inf if self.redelivered else MOMENT

    @property
    def claim(self) -> Claim:
        """The claim that the message has, if it has one."""
        return Claim(self.call, self.nonce, self.task_id)


_TYPES = (
    *(str, str, bool | None, str, int, int | float),
    *(bool, bool, str | None, list | None, list | None, bool, str, int | float, bool),
)
_FIELDS = frozenset(Header._fields)
_DEFAULTS = tuple(map(Header._field_defaults.get, Header._fields))


class MessageName(NamedTuple):
    """Names a message, so that its copies can tell that it has run."""

    #: The same for all its copies, and for no other message.
    own: str
    #: A name that other messages may have too, and that some of its copies go by.
    shared: str = ""
    #: A run under the shared name before this moment, in seconds since 1970, was another message's.
    since: float = 0.0

    @property
    def widest(self) -> str:
        """The name that its run holds."""
        return self.shared or self.own
