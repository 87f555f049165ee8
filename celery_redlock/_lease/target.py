"""What to lock: a user's keys and rules, checked and named as the nodes name them."""

import math
from collections.abc import Iterable
from typing import Any

from .._base.errors import ConfigurationError
from .._base.rules import MOST_HOLDERS, Limit, Rate, Ruled, holders, starts
from .._base.values import count
from .._quorum.rules import HOLD, ORDER, RATE, SHARED, STEP, Rule

LONGEST_KEY = 1024
MOST_KEYS = 100
#: The first rule that refuses is the one to wait for. These are in the order of asking, so that a
#: call never keeps a key's turn while its place or its rate could still hold it back.
_PRECEDENCE = {STEP: 0, ORDER: 1, RATE: 2, HOLD: 3}
#: A body starts a moment after it has told the nodes: by this share of a period, at most this long.
_JITTER_SHARE, _LONGEST_JITTER = 0.015, 0.02


class Target:
    """Some rules, taken all or none. It is never changed."""

    __slots__ = ("enterable", "keys", "limits", "names", "root", "rules", "terms")

    def __init__(self, root: bytes, rules: Iterable[Rule]) -> None:
        self.root, self.rules = root, tuple(rules)
        #: Empty if every key is simply held.
        self.terms: tuple[str, ...] = ()
        names: dict[str, None] = {}
        for rule in self.rules:
            if rule.name:
                names[rule.name] = None
            if rule.kind != HOLD and not self.terms:
                self.rules = tuple(sorted(self.rules, key=lambda each: _PRECEDENCE[each.kind]))
                self.terms = tuple(f"{each.kind}{each.term}" for each in self.rules)
        #: The user's keys.
        self.names = tuple(names)
        #: The limit of each of the user's keys that a lease on it holds.
        self.enterable: dict[bytes, int] = {}
        keys, limits = [], []
        for short, limit, name, kind, _ in self.rules:
            keys.append(key := root + short.encode("utf-8", "surrogatepass"))
            limits.append(limit)
            if name and kind == HOLD:
                self.enterable[key] = limit
        self.keys, self.limits = tuple(keys), tuple(limits)
        if self.terms and self.rules[0].kind == STEP:
            self.enterable = self._as_step()

    @property
    def workflows(self) -> list[str]:
        """The ids of the workflows that it is a step of."""
        return sorted({term[1:] for term in self.terms if term[0] == STEP}) if self.terms else []

    @property
    def has_own_key(self) -> bool:
        """Whether it holds a key alone that is no workflow's."""
        return any(
            r.kind == HOLD and r.limit == 1 and r.key.startswith("lock:") for r in self.rules
        )

    def covers(self, rule: Rule) -> bool:
        """Say whether it has a rule's key on those terms, or on stricter ones."""
        if rule.kind != HOLD:
            return any(own.key == rule.key and own.limit <= rule.limit for own in self.rules)
        key = self.root + rule.key.encode("utf-8", "surrogatepass")
        return self.enterable.get(key, math.inf) <= rule.limit

    def _as_step(self) -> dict[bytes, int]:
        """Give `enterable` for a step, which enters a workflow's key only with its turn at that."""
        found, slots = dict[bytes, int](), dict[bytes, int]()
        for rule in self.rules:
            real = self.root + f"lock:{rule.name}".encode("utf-8", "surrogatepass")
            if rule.kind == STEP and 1 < rule.limit < SHARED:
                slots.setdefault(real, rule.limit)
            elif rule.kind == HOLD and rule.name:
                found[real] = slots.get(real, rule.limit)
        return found

    def __str__(self) -> str:
        return ", ".join(map(repr, self.names))


def named(root: bytes, keys: Any, limit: int = 1) -> Target:
    """Check the user's keys, and the limit of the plain ones."""
    return Target(root, rules_of(keys, limit))


def rules_of(keys: Any, limit: int = 1) -> list[Rule]:
    """Turn a key, or a list of them, into rules. Of two for one key the stricter stands."""
    if limit != 1 or type(limit) is not int:
        limit = count("limit", limit, most=MOST_HOLDERS)
    if isinstance(keys, str) or not isinstance(keys, list | tuple | set | frozenset):
        return [_rule(keys, limit)]
    if not 0 < len(keys) <= MOST_KEYS:
        raise ConfigurationError(f"A lock takes 1 to {MOST_KEYS} keys, not {len(keys)}")
    rules = [_rule(key, limit) for key in keys]
    return strictest(rules) if len(rules) > 1 else rules


def strictest(rules: Iterable[Rule]) -> list[Rule]:
    """Keep one rule for each key."""
    found: dict[str, Rule] = {}
    for rule in rules:
        found[rule.key] = min(found.get(rule.key, rule), rule, key=lambda each: each.limit)
    return list(found.values())


def refuse_upgrade(wanted: Rule, held_limit: int) -> None:
    """Raise if a key that the caller holds is wanted on stricter terms."""
    if held_limit > wanted.limit or 1 < held_limit < wanted.limit == SHARED:
        how = "as a reader" if held_limit == SHARED else "beside others"
        raise ConfigurationError(
            f"The lock on {wanted.name!r} is held here {how}, so this would wait for itself"
        )


def rate_rule(key: str, number: int, period: float, name: str = "") -> Rule:
    """Make the rule for so many starts in a period. A node's clock may gain 1% on a client's."""
    margin = period * 0.01 + min(period * _JITTER_SHARE, _LONGEST_JITTER)
    return Rule(key, number, name, RATE, math.ceil((period + margin) * 1e6))


def _rule(key: object, limit: int) -> Rule:
    if isinstance(key, str) or not isinstance(key, Ruled):
        return Rule(f"lock:{(name := _checked(key))}", limit, name)
    if any(map(callable, vars(key).values())):
        raise ConfigurationError(f"Only a task's own {type(key).__name__} may take a callable")
    name = _checked(key.key)
    if isinstance(key, Rate):
        number, period = starts(key.rate)
        return rate_rule(f"rate:{name}@{round(period * 1000)}", number, period, name)
    return Rule(f"lock:{name}", holders(key.n) if isinstance(key, Limit) else SHARED, name)


def _checked(name: object) -> str:
    if not isinstance(name, str) or not name:
        what = "empty" if name == "" else type(name).__name__
        raise ConfigurationError(f"A lock key must be a string with some text, not {what}")
    if len(name if name.isascii() else name.encode("utf-8", "surrogatepass")) > LONGEST_KEY:
        raise ConfigurationError(f"A lock key may have at most {LONGEST_KEY} bytes")
    return name
