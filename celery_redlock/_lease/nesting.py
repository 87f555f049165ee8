"""Telling whether code runs inside a block that was entered by other than a plain `with`.

To be on the same thread is not enough: a pool gives a thread to other work while a block that was
entered there is still open. Code is inside a block if the function that entered it is among its
callers. A generator that is suspended is nobody's caller, but a `with` statement that has
entered it as a context manager stands in for it.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

_ENTERING = frozenset({"__enter__", "__aenter__", "enter_context", "enter_async_context"})
#: The instruction that begins a `with`, and those that may follow it before the context manager
#: is entered.
_WITH = "LOAD_SPECIAL"
_AWAIT = ("GET_AWAITABLE", "PUSH_NULL", "LOAD_COMMON_CONSTANT", "SEND", "YIELD_VALUE", "RESUME")
_AFTER_WITH = frozenset({"CALL", "EXTENDED_ARG", *_AWAIT})
SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Entrance(NamedTuple):
    """A function that is entering a context manager."""

    frame: FrameType
    #: Where it does that.
    position: int
    #: Whether its source calls `__enter__` or `enter_context` by name. A pool's does not.
    by_name: bool = False
    #: The id of the `ExitStack`, if it uses one.
    stack: int = 0


def entrances(frame: FrameType | None) -> list[Entrance]:
    """List who is entering a context manager, from the caller of a block's `__enter__` upwards."""
    found, called, stack = [], "__enter__", 0
    while frame is not None:
        if called in _ENTERING:
            by_name = called in frame.f_code.co_names
            while frame.f_code.co_name == "<genexpr>" and frame.f_back:
                frame = frame.f_back
            found.append(Entrance(frame, _position(frame, by_name), by_name, stack))
        called = frame.f_code.co_name
        stack = id(frame.f_locals.get("self")) if called == "enter_context" else 0
        frame = frame.f_back
    return found


def is_inside(outer: list[Entrance]) -> bool:
    """Say whether the caller runs inside the block that these functions entered."""
    for frame in _callers():
        for each in outer:
            if each.frame is frame and (each.by_name or _is_with(frame.f_code, each.position)):
                # One that is entering again at the same place is a loop, which may serve others.
                if _position(frame, each.by_name) != each.position or _fills_the_same_stack(each):
                    return True
    return False


def _position(frame: FrameType, by_name: bool) -> int:
    # The interpreter makes one call from different instructions as it warms up.
    return frame.f_lineno if by_name else frame.f_lasti


def _fills_the_same_stack(entrance: Entrance) -> bool:
    return bool(entrance.stack) and entrance in entrances(sys._getframe(1))


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=1024)
def _is_with(code: CodeType, position: int) -> bool:
    steps = [step.opname for step in dis.get_instructions(code) if step.offset <= position]
    return next((name for name in reversed(steps) if name not in _AFTER_WITH), "") == _WITH
