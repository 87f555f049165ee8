"""What a user may write in place of a plain key."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .errors import ConfigurationError
from .values import Duration, count, seconds

MOST_HOLDERS, MOST_STARTS = 1000, 10**9

#: Celery's `rate_limit`, such as `"100/m"`, or a count and a duration.
type RateForm = str | float | tuple[int, Duration]


@dataclass(frozen=True)
class Limit:
    """At most `n` hold the key at once. On a task, `n` may be a callable of its arguments."""

    key: Any
    n: int | Callable[..., int]

    def __post_init__(self) -> None:
        if not callable(self.n):
            holders(self.n)


@dataclass(frozen=True)
class Rate:
    """At most so many start in any period. On a task, `rate` may be a callable of its arguments."""

    key: Any
    rate: RateForm | Callable[..., RateForm]

    def __post_init__(self) -> None:
        if not callable(self.rate):
            starts(self.rate)


@dataclass(frozen=True)
class Shared:
    """Any number hold the key beside each other, and never beside another kind of holder."""

    key: Any


Ruled = Limit | Rate | Shared
type Key = str | Ruled


def holders(limit: object) -> int:
    """Read a limit."""
    return count("A limit", limit, most=MOST_HOLDERS)


def starts(rate: Any) -> tuple[int, float]:
    """Read a rate as a whole count and its period in seconds."""
    if isinstance(rate, tuple | list) and len(rate) == 2:
        number, period = rate
    else:
        number, *rest = re.split(r"/|\bper\b", str(rate).lower(), maxsplit=1)
        period = re.sub(r"^\s*(?=[a-z])", "1", rest[0]) if rest else 1
    try:
        number, period = float(str(number)), seconds("period", period, least=0.001)
    except ConfigurationError, ValueError:
        number = math.nan
    if not 1 / MOST_STARTS <= number <= MOST_STARTS:
        raise ConfigurationError(
            "A rate must be like '100/m', '5 per 10 seconds' or (100, 60), with a count above 0 "
            f"and a period of 1 ms or more; got {rate!r}"
        )
    whole = max(int(number), 1)
    return whole, seconds("A rate's period", period * whole / number)
