"""One key of an attempt, and the terms on which it is taken."""

from typing import Any, NamedTuple

from .._base.rules import MOST_HOLDERS

#: Held until it is released.
HOLD = "h"
#: One start is counted. The term is the period in µs, with its margin.
RATE = "r"
#: Nothing is taken, but no earlier call may have a place. The term is the call's ticket.
ORDER = "o"
#: Held beside a workflow, for as long as that holds it. The term is the workflow's id.
STEP = "s"

#: The limit of a reader.
SHARED = MOST_HOLDERS + 1


class Rule(NamedTuple):
    """It is a stored format too: messages carry some."""

    #: The Redis key, less the prefix: `lock:account:7`.
    key: str
    limit: int = 1
    #: The user's key. The library's own have none.
    name: str = ""
    kind: str = HOLD
    term: int | str = ""

    @classmethod
    def loads(cls, fields: Any) -> Rule:
        """Read one from a message. Raises `TypeError` if it is unsound."""
        rule = cls._make(fields)
        term = {HOLD: str, STEP: str, RATE: int, ORDER: int}.get(str(rule.kind))
        if tuple(map(type, rule)) != (str, int, str, str, term) or rule.limit < 0:
            raise TypeError("not a rule")
        return rule

    @property
    def is_held(self) -> bool:
        """Whether a lease keeps it."""
        return self.kind in (HOLD, STEP)


def name_of(key: str) -> str | None:
    """Return the user's key that a `Rule.key` is for, if it is for one."""
    kind, _, name = key.partition(":")
    if kind == "step":
        return name_of(name.partition(":")[2])
    if kind == "rate":
        return name.rpartition("@")[0]
    return name if kind in ("lock", "cooldown", "order") else None
