"""How values are written on the page."""

from itertools import pairwise
from urllib.parse import quote

from markupsafe import Markup

_UNITS = {"d": 86_400, "h": 3600, "min": 60, "s": 1}


def shown(value: object) -> object:
    """Spell out the characters that a browser would hide or obey. Escaping comes after this."""
    if value is None:
        return "–"
    if not isinstance(value, str) or isinstance(value, Markup) or value.isprintable():
        return value
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in value)


def key_link(name: str) -> str:
    """Give the relative URL of a key's view."""
    return f"?key={quote(name, safe=':', errors='surrogatepass')}"


def number(count: int | None) -> str | None:
    """Group the digits."""
    return None if count is None else f"{count:,}"


def duration(seconds: float) -> str:
    """Write a duration in its two largest units."""
    for (unit, length), (smaller, part) in pairwise(_UNITS.items()):
        if seconds >= length:
            rest = seconds % length // part
            return f"{seconds // length:.0f} {unit}" + (f" {rest:.0f} {smaller}" if rest else "")
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds // 1:.0f} s"


def period(seconds: float) -> str:
    """Write what follows "per" in a rate."""
    named = {1.0: "second", 60.0: "minute", 3600.0: "hour", 86_400.0: "day"}
    return named.get(seconds) or (f"{seconds:g} s" if seconds < 60 else duration(seconds))
