"""What to lock: a user's keys, checked and named as the nodes name them."""

from collections.abc import Iterable

from .._base.errors import ConfigurationError
from .._base.values import count

LONGEST_KEY = 1024
MOST_KEYS = 100
MOST_HOLDERS = 1000


class Target:
    """Some keys, each with its limit. It is never changed."""

    __slots__ = ("keys", "limits", "linger", "names")

    def __init__(
        self,
        names: tuple[str, ...],
        keys: tuple[bytes, ...],
        limits: tuple[int, ...],
        linger: float = 0.0,
    ) -> None:
        #: The user's keys.
        self.names = names
        #: Their Redis keys, then any that the library takes with them.
        self.keys, self.limits = keys, limits
        #: If set, the last key is neither renewed nor released, and lasts this many seconds.
        self.linger = linger

    def __str__(self) -> str:
        return ", ".join(map(repr, self.names))

    def also(self, key: bytes, limit: int = 1, linger: float = 0.0) -> "Target":
        """Add a key of the library's own."""
        return Target(self.names, (*self.keys, key), (*self.limits, limit), linger)


def named(stem: bytes, names: str | Iterable[str], limit: int = 1) -> Target:
    """Check the user's keys and limit. Each Redis key starts with `stem`."""
    if limit != 1 or type(limit) is not int:
        limit = count("limit", limit, most=MOST_HOLDERS)
    if isinstance(names, str):
        return Target((names,), (stem + _encoded(names),), (limit,))
    if not isinstance(names, list | tuple | set | frozenset):
        raise ConfigurationError(f"A lock key must be a string, not {type(names).__name__}")
    if not 0 < len(names) <= MOST_KEYS:
        raise ConfigurationError(f"A lock takes 1 to {MOST_KEYS} keys, not {len(names)}")
    keyed = {stem + _encoded(name): name for name in names}
    return Target(tuple(keyed.values()), tuple(keyed), (limit,) * len(keyed))


def _encoded(name: object) -> bytes:
    if not isinstance(name, str) or not name:
        what = "empty" if name == "" else type(name).__name__
        raise ConfigurationError(f"A lock key must be a string with some text, not {what}")
    if len(name) > LONGEST_KEY or len(key := name.encode("utf-8", "surrogatepass")) > LONGEST_KEY:
        raise ConfigurationError(f"A lock key may have at most {LONGEST_KEY} bytes")
    return key
