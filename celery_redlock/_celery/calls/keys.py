"""The forms of `lock_key`, each compiled to a function from a call to a key."""

import inspect
import re
import string
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..._base.errors import ConfigurationError
from ..._base.rules import Key, Ruled
from ..._base.values import refuse_unknown
from . import models
from .canonical import Spelling
from .hashing import Hasher
from .parameters import Parameters, Unfit, WrongArguments, signature_of

type Builder = Callable[[Sequence[Any], Mapping[str, Any]], Any]


class KeyCompiler:
    """Compiles the key options of one task."""

    def __init__(self, task_name: str, parameters: Parameters, *, pickled: bool) -> None:
        self._task_name, self._parameters, self._pickled = task_name, parameters, pickled

    def one(self, option: str, form: Any) -> Builder:
        """Compile `lock_key`."""
        return self._reporting(option, _alone(self._rule(option, form)), _spellings)

    def unique(self, option: str, form: Any) -> Builder:
        """Compile `lock_unique_key`, less the task's name where every key would begin with that."""
        stem = f"{self._task_name}:"
        if callable(form) or (isinstance(form, str) and not form.strip().startswith(stem)):
            stem = ""
        build = self._compile(option, form)
        first = build.first if isinstance(build, Hasher) else lambda a, k: build(a, k)[0]
        return self._reporting(option, first, lambda key: _text(key).removeprefix(stem))

    def value(
        self, option: str, function: Callable[..., Any], check: Callable[[Any], Any]
    ) -> Builder:
        """Compile a callable of the arguments that gives a limit."""
        return self._reporting(option, self._callable(option, function), partial(_checked, check))

    def _rule(self, option: str, form: Any) -> Builder:
        if not isinstance(form, Ruled):
            return self._compile(option, form)
        kind, key = type(form), self._compile(option, form.key)
        terms = [
            self._callable(option, term) if callable(term) else lambda _a, _k, term=term: term
            for term in list(vars(form).values())[1:]
        ]
        return lambda a, k: [
            _checked(kind, _text(each), *(term(a, k) for term in terms)) for each in key(a, k)
        ]

    def several(self, option: str, form: Any) -> Builder:
        """Compile `lock_keys`: templates or callables, or one callable that returns keys."""
        if callable(form):
            return self._reporting(option, self._callable(option, form), _listed)
        if isinstance(form, Ruled):
            form = [form]
        if isinstance(form, str):
            form = [part for part in re.split(r",(?![^{]*\})", form) if part.strip()]
        if not isinstance(form, list | tuple) or not form:
            raise ConfigurationError(f"{option} must be a list of templates, or a callable")
        for part in form:
            if isinstance(part, str) and part.strip() in self._parameters.names:
                raise ConfigurationError(
                    f"{option} takes templates, not names: write 'prefix:{{{part.strip()}}}'"
                )
        builders = [self._rule(option, part) for part in form]
        return self._reporting(option, lambda a, k: [build(a, k) for build in builders], _spellings)

    def _compile(self, option: str, form: Any) -> Builder:
        """Give a function to the spellings of one key. Only a hashed key can have several."""
        if form is None:
            return Hasher(self._task_name, self._parameters, None, pickled=self._pickled)
        if isinstance(form, str) and form.strip():
            return _alone(self._template(option, form.strip()))
        if callable(form):
            return _alone(self._callable(option, form))
        if isinstance(form, list | tuple | set) and all(isinstance(name, str) for name in form):
            if not (names := {name.strip() for name in form}):
                return lambda _args, _kwargs: [self._task_name]
            self._refuse_strangers(option, names)
            return Hasher(self._task_name, self._parameters, names, pickled=self._pickled)
        raise ConfigurationError(
            f"{option} must be a template, a list of parameter names or a callable; got {form!r}"
        )

    def _reporting(self, option: str, build: Builder, clean: Callable[[Any], Any]) -> Builder:
        def built(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            try:
                return clean(build(args, kwargs))
            except WrongArguments as error:
                raise TypeError(f"{self._task_name}(): {error}") from None
            except Exception as error:  # noqa: BLE001
                # The text of users' errors can quote arguments, which Celery may be hiding.
                told = f": {error}" if isinstance(error, Unfit) else ""
                if invalid := self._parameters.explain(args, kwargs):
                    told = f": {invalid}"
                raise ConfigurationError(
                    f"Cannot build {option} for this call of {self._task_name}"
                    f"{told or f': it raised {type(error).__name__}'}"
                ) from (None if told else error)

        return built

    def _template(self, option: str, template: str) -> Builder:
        try:
            fields = list(_fields(template))
        except ValueError as error:
            raise ConfigurationError(f"{option} {template!r} is no template: {error}") from None
        if any(not field or field[0].isdigit() for field in fields):
            raise ConfigurationError(f"{option} {template!r} must name its parameters")
        self._refuse_strangers(option, {re.split(r"[.\[]", field)[0] for field in fields})
        dump = partial(models.dump, self._parameters.validate)
        formatter = _Formatter(Spelling(dump, pickled=self._pickled))

        def build(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
            values = self._parameters.complete(self._parameters.bind(args, kwargs, stable=False))
            if all(type(values.get(field)) in (str, int) for field in fields):
                return template.format_map(values)
            return formatter.vformat(template, (), values)

        return build

    def _callable(self, option: str, function: Callable[..., Any]) -> Builder:
        parameters, wanted = self._parameters, signature_of(function)
        kinds = {p.kind for p in wanted.parameters.values()}
        named = [
            p.name
            for p in wanted.parameters.values()
            if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
            and (p.default is p.empty or p.name in parameters.names)
        ]
        by_name = set(named) <= set(parameters.names) and not kinds & {
            inspect.Parameter.VAR_POSITIONAL,
            inspect.Parameter.POSITIONAL_ONLY,
        }

        def arguments(values: Mapping[str, Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
            if not by_name:
                given = {name: values[name] for name in parameters.names}
                bound = inspect.BoundArguments(parameters.signature, given)
                return bound.args, bound.kwargs
            gathers = inspect.Parameter.VAR_KEYWORD in kinds
            chosen = values.keys() - {parameters.extra} if gathers else named
            return (), {name: values[name] for name in chosen}

        def build(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            args, kwargs = arguments(
                parameters.complete(self._parameters.bind(args, kwargs, stable=False))
            )
            return function(*args, **kwargs)

        if not (parameters.rest or parameters.extra):
            args, kwargs = arguments(dict.fromkeys(parameters.names))
            try:
                wanted.bind(*args, **kwargs)
            except TypeError as error:
                raise ConfigurationError(
                    f"{option} must take the task's arguments {parameters.signature}: {error}"
                ) from None
        return build

    def _refuse_strangers(self, option: str, names: set[str]) -> None:
        if self._parameters.extra is None:
            refuse_unknown(f"parameter in {option}", sorted(names), self._parameters.names)


class _Formatter(string.Formatter):
    """`str.format`, with each field as it would be after a trip through the broker."""

    def __init__(self, spell: Spelling) -> None:
        self._plain = spell.plain

    def get_field(self, field_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            value, used = super().get_field(field_name, args, kwargs)
        except LookupError, AttributeError, TypeError:
            raise Unfit(f"the arguments have no {{{field_name}}}") from None
        kind: Any = type(value)
        if kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__:
            raise Unfit(f"{{{field_name}}} is a {kind.__name__}, which prints as its address")
        if isinstance(value, set | frozenset):
            value = sorted(value, key=str)
        return self._plain(value), used


def _alone(build: Builder) -> Builder:
    return lambda args, kwargs: [build(args, kwargs)]


def _fields(template: str) -> Iterator[str]:
    for _, field, spec, _ in string.Formatter().parse(template):
        if field is not None:
            yield field
            yield from _fields(spec or "")


def _text(key: Any) -> str:
    if type(key) is str:
        return key
    if not isinstance(key, str | int | uuid.UUID) or isinstance(key, bool):
        raise Unfit(f"a key must be a string, not {type(key).__name__}")
    return format(key)


def _key(key: Any) -> Key:
    return replace(key, key=_text(key.key)) if isinstance(key, Ruled) else _text(key)


def _checked(check: Callable[..., Any], *values: Any) -> Any:
    try:
        return check(*values)
    except ConfigurationError as error:
        raise Unfit(str(error)) from None


def _spellings(keys: list[list[Any]]) -> list[list[Key]]:
    return [[*map(_key, spellings)] for spellings in keys]


def _listed(keys: Any) -> list[list[Key]]:
    if not isinstance(keys, list | tuple | set | frozenset | Iterator):
        raise Unfit(f"it must give a list of keys, not {type(keys).__name__}")
    return [[_key(key)] for key in keys]
