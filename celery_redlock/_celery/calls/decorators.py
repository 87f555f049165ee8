"""Seeing the arguments that a task's decorators hand to its body."""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

type Function = Callable[..., Any]


def with_innermost(function: Function, wrap: Callable[[Function], Function]) -> Function | None:
    """Copy a decorated function, with `wrap(body)` in place of its body. The original is untouched.

    Returns None if it has no decorator that can be followed. One that gives a `__signature__`
    has said what its arguments mean, and is not followed.
    """
    inner = getattr(function, "__wrapped__", None)
    if inner is None or hasattr(function, "__signature__"):
        return None
    if type(function) is not FunctionType:
        return _with_attribute(function, inner, with_innermost(inner, wrap) or wrap(inner))
    cells = function.__closure__ or ()
    holds = [_holds(cell, inner) for cell in cells]
    if not any(holds):
        return None
    replacement = CellType(with_innermost(inner, wrap) or wrap(inner))
    closure = tuple(replacement if held else cell for cell, held in zip(cells, holds, strict=True))
    copy = FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, closure
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)


def around(
    body: Function, manager: Callable[..., Any], async_manager: Callable[..., Any]
) -> Function:
    """Have `body` run inside `manager(args, kwargs)`, or a coroutine inside `async_manager`'s."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with manager(args, kwargs):
            return body(*args, **kwargs)

    async def call_and_await(*args: Any, **kwargs: Any) -> Any:
        async with async_manager(args, kwargs):
            return await body(*args, **kwargs)

    return functools.wraps(body)(call_and_await if inspect.iscoroutinefunction(body) else call)


def _with_attribute(decorator: Any, inner: Function, replacement: Function) -> Function | None:
    """Do the same for a decorator that is an object. The copy shares the rest of its state."""
    kind: Any = type(decorator)
    if not inspect.isfunction(kind.__call__) or kind.__new__ is not object.__new__:
        return None
    names = [name for name, value in vars(decorator).items() if value is inner]
    copy: Any = object.__new__(
        type(kind.__name__, (kind,), dict.fromkeys(names, property(lambda _: replacement)))
    )
    copy.__dict__ = vars(decorator)
    return copy if names else None


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # an empty cell
        return False
