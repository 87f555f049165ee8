"""The `redlock_places` header. It is a stored format: fields may be added, never changed."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._quorum.places import Place, Sent, Workflow
from .._quorum.rules import Rule

NAME = "redlock_places"


class Carried(NamedTuple):
    """The places that a message keeps, those of the outermost workflow first."""

    sent: Sent
    places: list[Place]

    @classmethod
    def read(cls, headers: Mapping[str, Any] | None, task_id: str | None) -> Carried | None:
        """Return the header, if there is a sound one for this task id."""
        if not (headers and NAME in headers):
            return None
        try:
            sent, places, *_ = json.loads(headers[NAME])
            carried = cls(_typed(Sent, sent, str, str, str, str, int, list), [*map(_place, places)])
        except RecursionError, TypeError, ValueError, LookupError:
            return None
        return carried if carried.sent.task_id == task_id else None

    def added_to(self, headers: Mapping[str, Any] | None) -> dict[str, Any]:
        """Return a copy of `headers` with this one in it."""
        return {**(headers or {}), NAME: json.dumps(self)}

    @property
    def workflows(self) -> list[Place]:
        """Its places in locked workflows."""
        return [place for place in self.places if place.workflow]

    @property
    def pairs(self) -> list[tuple[Place, Sent]]:
        """Each place with the message, as the nodes are told."""
        return [(place, self.sent) for place in self.places]


def _place(fields: Any) -> Place:
    place: Place = _typed(Place, fields, str, int, str, str, bool, str)
    if not (0 <= place.ticket < 2**53 and place.nonce.isalnum() and place.nonce.isascii()):
        raise ValueError("not a place")
    if place.workflow is None:
        return place
    workflow = _typed(Workflow, place.workflow, str, int, list)
    return place._replace(workflow=workflow._replace(rules=[*map(Rule.loads, workflow.rules)]))


def _typed(kind: Any, fields: Any, *types: type) -> Any:
    value = kind._make(fields[: len(kind._fields)])
    if not all(map(isinstance, value, types, strict=False)):
        raise TypeError("a field has the wrong type")
    return value
