"""The geometry of the charts, in hundredths of their width and height."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from .._base.clock import now
from ..inspect import KeyState
from .history import Point, Span


class Curve(NamedTuple):
    """The backlog over time, as SVG paths with a gap for each outage."""

    line: str
    area: str
    top: int
    peak: int
    seconds: float


def curve(points: Sequence[Point]) -> Curve | None:
    """Lay out the backlog, once there is enough to draw."""
    known = [point.backlog for point in points if point.backlog is not None]
    if len(known) < 2:
        return None
    origin, top = points[0].at, _round_up(max(known))
    seconds = points[-1].at - origin
    line = area = ""
    for is_known, run in groupby(points, lambda point: point.backlog is not None):
        if is_known:
            xy = [
                ((p.at - origin) / seconds * 100, 100 - (p.backlog or 0) / top * 100) for p in run
            ]
            path = "M" + "L".join(f"{x:.2f} {y:.2f}" for x, y in xy)
            line += f"{path}h0"
            area += f"{path}V100H{xy[0][0]:.2f}Z"
    return Curve(line, area, top, max(known), seconds)


def _round_up(peak: int) -> int:
    """Find a round top for the axis, whose half is whole."""
    unit: int = 10 ** (len(str(peak)) - 1)
    return next(n for step in (2, 4, 6, 8, 10) if (n := step * unit) >= peak)


class Bar(NamedTuple):
    """One holder on a timeline."""

    span: Span
    left: float
    width: float
    seconds: float
    current: bool


def timeline(spans: Sequence[Span], key: KeyState) -> tuple[list[Bar], float]:
    """Lay out holders on an axis that ends now. Also return its length in seconds."""
    end, present = now(), {holder.lease_id for holder in key.holders}
    length = max(1.0, *(end - span.began for span in spans))
    bars = []
    for span in spans:
        current = span.holder.lease_id in present
        seconds = (end if current else span.seen) - span.began
        width = max(seconds / length * 100, 0.8)
        left = min(100 - (end - span.began) / length * 100, 100 - width)
        bars.append(Bar(span, round(left, 2), round(width, 2), seconds, current))
    return bars, length
