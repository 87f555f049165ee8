"""The two JSON forms of a pydantic model, each with its sets in order.

A set's order depends on the process's hash seed, and on the order in which it was filled. So may
whatever a model's serializers and computed fields make. Only the form by fields runs none of those.
For most models the two are the same.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from itertools import chain, repeat
from typing import Any

lazy import pydantic  # not a dependency: whoever has a model has it
lazy import pydantic_core

#: Makes a model, of this one's class, from a JSON form.
type Validate = Callable[[Any, Any], Any]


def by_dump(validate: Validate, model: Any) -> Any:
    """Give what the model's own code makes of it."""
    return _lossless(validate, model, _sorted_dump, iter)


def by_fields(validate: Validate, model: Any) -> Any:
    """Give the values of its fields."""
    return _lossless(validate, model, _sorted_fields, _state)


def _lossless(
    validate: Validate, model: Any, form: Callable[[Any], Any], pairs: Callable[[Any], Any]
) -> Any:
    with suppress(Exception):  # its validators and serializers raise what they like
        dumped = form(model)
        if validate(model, dumped) == model:
            return dumped
    # The JSON hides something, such as a secret, in which two calls may differ.
    return {
        name: value.get_secret_value() if hasattr(value, "get_secret_value") else value
        for name, value in pairs(model)
    }


def _fields(model: Any) -> dict[str, Any]:
    """Iterating over the model would run its `__iter__`, or give its cached properties too."""
    if not isinstance(model, pydantic.BaseModel):
        raise TypeError("not a model")
    declared = type(model).model_fields
    stored = {name: value for name, value in vars(model).items() if name in declared}
    return stored | (model.model_extra or {})


def _state(model: Any) -> Any:
    """A validator may have moved some of the input to a private attribute."""
    return (_fields(model) | (model.__pydantic_private__ or {})).items()


def _sorted_fields(value: Any) -> Any:
    if isinstance(value, pydantic.RootModel):
        return _sorted_fields(value.root)
    if isinstance(value, pydantic.BaseModel):
        value = _fields(value)
    elif dataclasses.is_dataclass(type(value)):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, set | frozenset):
        return sorted(map(_sorted_fields, value), key=_rank)
    if isinstance(value, list | tuple | deque):
        return [*map(_sorted_fields, value)]
    if isinstance(value, Mapping):
        value = {key: _sorted_fields(item) for key, item in value.items()}
    return pydantic_core.to_jsonable_python(value)


class _Sorted:
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_rank))  # type: ignore[misc]


class _Set(_Sorted, set[Any]):
    pass


class _FrozenSet(_Sorted, frozenset[Any]):
    pass


def _sorted_dump(model: Any) -> Any:
    model = _with_sorted_sets(model)
    try:
        # Only this form shows the sets that computed fields and serializers make.
        python = model.model_dump()
    except Exception:  # noqa: BLE001  # as for a set of models, whose dumps are not hashable
        return model.model_dump(mode="json", exclude_computed_fields=True)
    return _sort_like(model.model_dump(mode="json"), python)


def _sort_like(dumped: Any, python: Any) -> Any:
    """Sort the lists of a JSON form that are sets in its Python form."""
    if isinstance(dumped, list) and isinstance(python, set | frozenset):
        return _sort_all(dumped) if any(map(_has_set, python)) else sorted(dumped, key=_rank)
    if isinstance(python, list | tuple | deque) and isinstance(dumped, list):
        return [*map(_sort_like, dumped, chain(python, repeat(None)), strict=False)]
    if isinstance(python, dict) and isinstance(dumped, dict):
        # JSON has only text as keys, and keeps their order.
        others = iter(value for key, value in python.items() if key not in dumped)
        return {
            key: _sort_like(value, python[key] if key in python else next(others, None))
            for key, value in dumped.items()
        }
    return dumped


def _has_set(value: Any) -> bool:
    return isinstance(value, set | frozenset) or any(map(_has_set, _parts(value)))


def _sort_all(dumped: Any) -> Any:
    return sorted(map(_sort_all, dumped), key=_rank) if isinstance(dumped, list) else dumped


def _with_sorted_sets(model: Any) -> Any:
    """Return a copy whose sets give their members in order, or the model if it has no such set."""
    copies: dict[int, Any] = {}
    _copy_sets(model, copies)
    return deepcopy(model, copies) if copies else model


def _copy_sets(value: Any, copies: dict[int, Any]) -> None:
    for part in _parts(value):
        _copy_sets(part, copies)
    if isinstance(value, set | frozenset) and len(value) > 1:
        kind = _Set if isinstance(value, set) else _FrozenSet
        copies[id(value)] = kind(deepcopy(member, copies) for member in value)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, Mapping):
        return value.items()
    if hasattr(type(value), "model_dump"):
        extra = getattr(value, "model_extra", None) or {}
        return [*getattr(value, "__dict__", {}).values(), *sorted(extra.items())]
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return ()


def _rank(member: Any) -> tuple[float, str, list[Any]]:
    """Rank by value. The repr of what has parts may hide some, or show a set in its own order."""
    kind: Any = type(member)
    if kind.__repr__ is object.__repr__:  # which shows only its address
        return _rank([member.__getstate__()])
    if not (parts := [*map(_rank, _parts(member))]):
        return member if isinstance(member, int | float) else 0, repr(member), []
    is_set = isinstance(member, set | frozenset)
    return 0, "" if is_set else kind.__name__, sorted(parts) if is_set else parts
