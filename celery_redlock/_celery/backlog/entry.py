"""What the index knows of a waiting message. It is a stored format: fields may only be added."""

import json
from hashlib import sha256
from typing import Any, NamedTuple

from ..._quorum.claims import Claim

#: An id starts with this many characters that name its group and priority.
RUN = 19


class Entry(NamedTuple):
    """One waiter. Moments are seconds since 1970."""

    #: The Redis key that it waits for, less the prefix: `lock:account:7`.
    key: str
    limit: int
    #: From 0, which goes first, to 255.
    rank: int
    since: float
    task: str
    task_id: str
    #: The user's keys of its call.
    names: list[str]
    #: Twelve random characters, so that storing it twice is storing it once.
    nonce: str
    #: When it is to be taken whatever the turn, or 0.
    due: float = 0.0
    #: Its claim's call, nonce, kind and latest end, if it has one.
    claim: list[str] | None = None
    stamps: dict[str, Any] | None = None
    #: A digest of all the keys that it may have to wait for.
    group: str = ""
    #: The nonces of its message's places.
    places: list[str] | None = None

    @classmethod
    def loads(cls, text: bytes | str) -> Entry:
        """Undo `dumps`."""
        return cls._make(json.loads(text)[: len(cls._fields)])

    @classmethod
    def of_row(cls, row: bytes) -> Entry:
        """Read a row of the hash `entries`."""
        return cls.loads(row.split(b" ", 2)[2].partition(b"\n")[0])

    def dumps(self) -> str:
        """Write it as one line."""
        return json.dumps(self, default=str)

    @property
    def nonces(self) -> str:
        """Those of its places, as the scripts take them."""
        return " ".join(self.places or ())

    def id(self) -> str:
        """Make an id, as `index.lua` describes it, but for the side queue."""
        group = self.group or digest(self.key)
        return f"{group}{self.rank:03d}{round(self.since * 1e6):016d}{self.nonce}"

    @property
    def claimed(self) -> Claim | None:
        """Its claim."""
        return Claim(self.claim[0], self.claim[1], self.task_id) if self.claim else None


class Line(NamedTuple):
    """The entries that rest for one key."""

    key: str
    length: int
    #: The first one's, with `since` in µs.
    since: int
    limit: int

    @classmethod
    def loads(cls, row: bytes) -> Line:
        """Read a row of the hash `keys`."""
        length, since, limit, key = row.split(b" ", 3)
        return cls(key.decode(errors="surrogatepass"), int(length), int(since), int(limit))


def digest(key: str) -> str:
    """Name a key in 16 characters."""
    return sha256(key.encode(errors="surrogatepass")).hexdigest()[:16]
