"""One spelling for each value.

Two values are the same if a task would receive the same thing for both through Celery's JSON.
The result is part of the stored format: a change here changes users' keys.
"""

import dataclasses
import datetime
import enum
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any

from celery.app.task import Context
from kombu.utils.json import JSONEncoder

_KOMBU = JSONEncoder()
_PAIRS = 500
# The encoder sorts keys before it turns them into strings: 2 before 10, but "10" before "2".
# If one key of a sortable dict is no string then none is, so the first key tells.
_CONVERTED_KEY = re.compile(r'\{"(?:[-\d][-+.e\d]*|true|false|NaN|-?Infinity)":')


class Spelling:
    """Writes values as JSON. With `pickled`, also any object that pickle could carry."""

    def __init__(self, model: Callable[[Any], Any], *, pickled: bool) -> None:
        """`model` gives the form of a pydantic model."""
        self._model, self._pickled = model, pickled
        self._encode = json.JSONEncoder(
            sort_keys=True, separators=(",", ":"), check_circular=False, default=self._reduce
        ).encode

    def __call__(self, value: Any) -> str:
        """Raise TypeError for a value that has no stable spelling."""
        if type(value) is int:
            return str(value)
        if type(value) is str:  # escaping would cost more than hashing
            return '"' + value
        # A dict by id is common, and converting its keys here saves encoding it twice.
        if type(value) is dict and type(next(iter(value), None)) is int:
            if set(map(type, value)) == {int}:
                value = dict(zip(map(str, value), value.values(), strict=True))
        sorted_from = type(value) is dict and type(next(iter(value), None)) is str
        try:
            large = sorted_from and len(value) > _PAIRS
            text = self._encode_large(value) if large else self._encode(value)
        except TypeError:
            text = self._encode(self.plain(value))
        if text[0] == '"':
            return self(json.loads(text))
        converted = _CONVERTED_KEY.search(text, sorted_from)
        return self._encode(json.loads(text)) if converted else text

    def plain(self, value: Any) -> Any:
        """Make containers and enums what JSON would make of them, with keys in order."""
        if isinstance(value, dict):
            pairs = {self._key(key): self.plain(item) for key, item in value.items()}
            return dict(sorted(pairs.items(), key=lambda pair: pair[0]))
        if isinstance(value, list | tuple):
            return [self.plain(item) for item in value]
        if isinstance(value, enum.Enum) and isinstance(value, str | int | float):
            return value.value
        return value

    def _encode_large(self, value: dict[str, Any]) -> str:
        # The encoder makes a tuple for each pair. So many at once would set the collector off.
        keys = sorted(value)
        runs = (keys[start : start + _PAIRS] for start in range(0, len(keys), _PAIRS))
        texts = (self._encode({key: value[key] for key in run})[1:-1] for run in runs)
        return f"{{{','.join(texts)}}}"

    def _key(self, key: Any) -> str:
        return str(self.plain(key)) if isinstance(key, str) else self(key)

    def _reduce(self, value: Any) -> Any:
        with suppress(TypeError):
            return self.plain(_KOMBU.default(value))
        if hasattr(value, "model_dump"):
            return self.plain(self._model(value))
        if isinstance(value, set | frozenset):
            return _tagged("set", sorted(map(self, value)))
        if isinstance(value, Mapping):
            return self.plain(dict(value))
        if hasattr(value, "__qualname__") and self._pickled:
            return _tagged("global", f"{value.__module__}.{value.__qualname__}")
        kind = f"{type(value).__module__}.{type(value).__qualname__}"
        if isinstance(value, enum.Enum):
            return _tagged(kind, self.plain(value.value))
        if isinstance(value, datetime.timedelta):
            return _tagged(kind, [value.days, value.seconds, value.microseconds])
        if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return _tagged(kind, self.plain(fields))
        # Celery gives an errback the failed call's request, its error and perhaps a traceback.
        if isinstance(value, Context | TracebackType):
            return _tagged(kind, getattr(value, "id", None))
        if isinstance(value, BaseException) and not self._pickled:
            return _tagged(kind, repr(value.args))
        if not self._pickled:
            raise TypeError(f"a value of type {type(value).__name__} has no stable spelling")
        recipe: list[Any] = [*value.__reduce_ex__(2), None, None, None]
        args, state, items, pairs = recipe[1:5]
        return _tagged(kind, self.plain([args, state, list(items or ()), dict(pairs or ())]))


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {"__type__": kind, "__value__": value}
