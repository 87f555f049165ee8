"""A task's parameters, and one call's arguments by name."""

import inspect
import typing
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from inspect import Parameter
from typing import Any, cast

from ..internals import validates_models, validation_terms

SHIFTED = "A decorator that adds an argument of its own must leave it out of its __signature__"


class Unfit(Exception):
    """A reason why a key cannot be built that quotes no argument."""


class WrongArguments(Unfit):
    """The call does not fit the task's signature."""


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Read a user's signature, whose annotations may name what is not defined at run time."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


class Parameters:
    """Binds calls to a task's signature."""

    def __init__(self, task_class: type) -> None:
        run = inspect.getattr_static(task_class, "run")
        function: Callable[..., Any] = getattr(run, "__func__", run)
        listed = list(signature_of(function).parameters.values())
        if not isinstance(run, staticmethod) and listed[0].kind is not Parameter.VAR_POSITIONAL:
            del listed[0]
        self.signature = inspect.Signature(listed)
        self.names = [parameter.name for parameter in listed]
        self.defaults = {p.name: p.default for p in listed if p.default is not Parameter.empty}
        self.rest = next((p.name for p in listed if p.kind is Parameter.VAR_POSITIONAL), None)
        self.extra = next((p.name for p in listed if p.kind is Parameter.VAR_KEYWORD), None)
        self._simple = all(p.kind is Parameter.POSITIONAL_OR_KEYWORD for p in listed)
        self._known = set(self.names)
        self._required = self._known - self.defaults.keys()
        #: By name, the classes that Celery's `pydantic=True` turns arguments into.
        self.models = _models(function)
        self._context: dict[str, Any] | None
        self._context, self._strict = validation_terms(function) if self.models else (None, True)
        decorated = hasattr(function, "__wrapped__") and not self.models
        self._advice = f". {SHIFTED}" if decorated else ""

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, stable: bool
    ) -> dict[str, Any]:
        """Return the arguments that were given, as the body will see them. Raises `Unfit`.

        With `stable`, a dict stays one if its model would fill in a random or current value.
        """
        given = self.as_sent(args, kwargs)
        for name, model in self.models.items():
            if isinstance(value := given.get(name), dict):
                with suppress(ValueError):  # the body's own validation will report it
                    instance = self.validate(model, value)
                    if not stable or instance == self.validate(model, value):
                        given[name] = instance
        return given

    def as_sent(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return them before any has become a model. Raises `Unfit`."""
        given = dict(zip(self.names, args, strict=False), **kwargs)
        if not (
            self._simple
            and len(given) == len(args) + len(kwargs)
            and self._required <= given.keys() <= self._known
        ):
            try:
                given = self.signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise WrongArguments(f"{error}{self._advice}") from None
        return given

    def explain(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """Name the fields that keep an argument from becoming its model, and no value."""
        given = self.bind(args, kwargs, stable=False) if self.models else {}
        for name, model in self.models.items():
            try:
                if isinstance(given.get(name), dict):
                    self.validate(model, given[name])
            except ValueError as error:
                faults = cast("Any", error).errors()
                listed = ", ".join(
                    f"{'.'.join(map(str, e['loc'][:1]))} ({e['type']})" for e in faults
                )
                return f"argument {name!r} is not a valid {model.__name__}: {listed}"
        return ""

    def validate(self, model: Any, value: Any) -> Any:
        """Make a model as Celery would. Its validators may change the value and the context."""
        with suppress(TypeError):  # a direct call may pass what cannot be copied
            value = deepcopy(value)
        strict = None if self._strict else False
        return model.model_validate(value, strict=strict, context=copy(self._context))

    def complete(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Add defaults, and let the keywords that `**kwargs` gathers be named directly."""
        values = {**self.defaults, **given}
        if self.rest:
            values.setdefault(self.rest, ())
        if self.extra:
            values = {**values.setdefault(self.extra, {}), **values}
        return values


def _models(function: Callable[..., Any]) -> dict[str, Any]:
    """Find the parameters that Celery's `pydantic=True` turns into models."""
    if not validates_models(function):
        return {}
    hints = typing.get_type_hints(function, format=Format.FORWARDREF)
    return {
        name: option
        for name, hint in hints.items()
        for option in (typing.get_args(hint) if type(None) in typing.get_args(hint) else [hint])
        if hasattr(option, "model_validate")
    }
