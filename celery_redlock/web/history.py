"""What surveys have seen over time, in bounded memory. Moments are those of `now()`."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from .._base.clock import now
from ..inspect import HolderState, KeyState

_POINTS = 300
_KEYS, _SPANS = 2000, 20
#: Seconds for which a holder that has gone stays on its timeline.
_REMEMBERED = 900.0


class Point(NamedTuple):
    """The backlog at a moment, or None if it was not known."""

    at: float
    backlog: int | None


class Trend:
    """The backlog since the start. Older points are merged, and keep their peaks."""

    def __init__(self) -> None:
        self.points: tuple[Point, ...] = ()

    def note(self, at: float, backlog: int | None) -> None:
        """Add a point. One thread does this, and any may read."""
        points = [*self.points, Point(at, backlog)]
        if len(points) > _POINTS:
            # Of the two neighbours that cover the least time, one goes. The ends stay.
            i = min(range(1, len(points) - 2), key=lambda i: points[i + 2].at - points[i - 1].at)
            points[i : i + 2] = [max(points[i : i + 2], key=_height)]
        self.points = tuple(points)


def _height(point: Point) -> int:
    return -1 if point.backlog is None else point.backlog


class Span(NamedTuple):
    """A holder, from its start until it was last seen."""

    holder: HolderState
    began: float
    seen: float


class Timelines:
    """The latest holders of the keys that were noted last."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._spans: OrderedDict[str, dict[str, Span]] = OrderedDict()

    def note(self, key: KeyState, at: float) -> None:
        """Add the holders that a key had at this moment."""
        with self._mutex:
            spans = self._spans.pop(key.key, {})
            for holder in key.holders:
                known = spans.get(holder.lease_id)
                if holder.state != "minority" and not (known and known.seen > at):
                    began = known.began if known else at - holder.held_for
                    spans[holder.lease_id] = Span(holder, began, at)
            if spans:
                latest = sorted(spans.items(), key=lambda item: -item[1].seen)
                self._spans[key.key] = dict(latest[:_SPANS])
            if len(self._spans) > _KEYS:
                self._spans.popitem(last=False)

    def of(self, name: str) -> list[Span]:
        """List a key's holders, the latest to start first."""
        with self._mutex:
            spans = [s for s in self._spans.get(name, {}).values() if now() - s.seen < _REMEMBERED]
        return sorted(spans, key=lambda span: -span.began)
