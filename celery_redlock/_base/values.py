"""Settings as people type them, turned into clean values or a clear error."""

import difflib
import math
import re
from collections.abc import Collection, Iterable
from datetime import timedelta
from typing import Any

from .errors import ConfigurationError

type Duration = float | timedelta | str

#: Ten years. Redis refuses expiry times that overflow, and nobody means them.
_LONGEST = 315_360_000
_WITH_UNIT = r"\s*([\d.]+)\s*([a-z]+)\s*"
_UNITS = {
    name: length
    for names, length in {
        "ms": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86_400,
        "w week weeks": 604_800,
    }.items()
    for name in names.split()
}


def seconds(name: str, value: Any, *, least: float = 0.0) -> float:
    """Read a duration given as seconds, a string such as "90" or "5 min", or a `timedelta`."""
    try:
        if isinstance(value, str) and (parts := re.fullmatch(_WITH_UNIT, value.lower())):
            number = float(parts[1]) * _UNITS.get(parts[2], math.nan)
        else:
            number = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except TypeError, ValueError, OverflowError:
        number = math.nan
    if isinstance(value, bool) or not least <= number <= _LONGEST:
        raise ConfigurationError(
            f"{name} must be seconds, a timedelta or text like '5m', from {least:g} s "
            f"to ten years; got {value!r}"
        )
    return number


def count(name: str, value: Any, *, most: int) -> int:
    """Read a whole number from 1 to `most`."""
    text = str(value).strip()
    if not (text.isdecimal() and 1 <= int(text) <= most):
        raise ConfigurationError(f"{name} must be a whole number from 1 to {most}; got {value!r}")
    return int(text)


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    """Read one of a few words, whatever its case and the spaces around it."""
    word = str(value).strip().lower()
    if word not in allowed:
        raise ConfigurationError(f"{name} must be {' or '.join(map(repr, allowed))}; got {value!r}")
    return word


def refuse_unknown(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    """Raise for the first of `names` that is not `known`, suggesting the nearest."""
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name, list(known), n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"Known: {', '.join(known) or 'none'}."
            raise ConfigurationError(f"Unknown {kind} {name!r}. {hint}")
