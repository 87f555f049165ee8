"""The two forms of a pydantic model: its dump with each set in order, and its fields.

A set's order depends on the process's hash seed, and on the order in which it was filled. So may
whatever a model's serializers and computed fields make. Its fields are read without running those.
"""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from itertools import chain, repeat
from typing import Any

#: Makes a model, of this one's class, from its dump.
type Validate = Callable[[Any, Any], Any]


def dump(validate: Validate, model: Any) -> Any:
    """Give its JSON form, or else its fields."""
    with suppress(Exception):  # its validators and serializers raise what they like
        dumped = _sorted_dump(model)
        if validate(model, dumped) == model:
            return dumped
    # The dump hides something, such as a secret, in which two calls may differ.
    return {
        name: value.get_secret_value() if hasattr(value, "get_secret_value") else value
        for name, value in model
    }


def fields(model: Any) -> Any:
    """Give its class and values. A cached property is stored beside those, and left out."""
    kind = type(model)
    declared = {name: value for name, value in vars(model).items() if name in kind.model_fields}
    return [kind.__module__, kind.__qualname__, declared, model.model_extra]


def has_dump_code(value: Any) -> bool:
    """Say whether dumping it runs any of the user's code."""
    kind: Any = type(value)
    own = hasattr(kind, "__pydantic_core_schema__") and _class_has_dump_code(kind)
    return own or any(map(has_dump_code, _parts(value)))


@functools.lru_cache(maxsize=1024)
def _class_has_dump_code(kind: Any) -> bool:
    schemas = _schemas_of(kind)
    serializers = (each.get("serialization") for each in schemas)
    functions = [each.get("function") for each in serializers if isinstance(each, dict)]
    functions.append(getattr(kind, "model_dump", None))
    computes = any(each.get("computed_fields") for each in schemas)
    return computes or any(map(_is_users, filter(None, functions)))


def _schemas_of(kind: Any) -> list[dict[str, Any]]:
    with suppress(Exception):  # one that cannot be built alone is in its parent's schema
        return [*_dicts(dict(kind.__pydantic_core_schema__))]
    return []


def _dicts(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = [*value.values()]
    if isinstance(value, list | tuple):
        yield from chain.from_iterable(map(_dicts, value))


def _is_users(function: Any) -> bool:
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return package not in ("pydantic", "pydantic_core")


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
