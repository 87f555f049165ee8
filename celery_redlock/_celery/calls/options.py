"""A task's `lock_*` options, checked and compiled."""

import inspect
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..._base.errors import ConfigurationError
from ..._base.rules import MOST_HOLDERS, Ruled, holders
from ..._base.values import choice, count, refuse_unknown, seconds
from ..._lease.target import rate_rule, rules_of
from ..._quorum.rules import Rule
from ..internals import is_decorated
from .keys import Builder, KeyCompiler
from .parameters import Parameters, signature_of

NAMES = [
    f"lock_{name}"
    for name in (
        *("key", "keys", "conflict", "max_wait", "max_hold", "limit"),
        *("unique", "unique_key", "debounce", "debounce_max", "cooldown", "lost", "ordered"),
    )
]


@dataclass(frozen=True)
class Options:
    """Clean options. Durations are seconds."""

    #: From a call to its keys, each as a list of its spellings.
    keys: Builder
    #: From a call to what makes it equal to another.
    unique_key: Builder
    drop: bool
    max_wait: float | None
    max_hold: float | None
    #: From a call to the limit of its plain keys.
    limit: Builder
    ordered: bool
    unique: str | None
    debounce: float | None
    debounce_max: float | None
    cooldown: float | None
    interrupt: bool
    #: Whether some call could be dropped or collapsed in favour of a run of this task.
    rivalled: bool
    #: Whether a call is dropped only for a holder in its own scope. Any holder of a key that is of
    #: the user's own making is a rival.
    scoped: bool
    #: Whether finding its keys runs code of the user's.
    calls_user: bool
    #: Whether some key is made from particular parameters.
    selective: bool
    #: Whether a call that meets a line can only wait, and its key needs none of the user's code.
    predictable: bool

    def rules(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Rule]:
        """Say what a call must take."""
        keys = [key for spellings in self.keys(args, kwargs) for key in spellings]
        rules = rules_of(keys, self.limit(args, kwargs))
        if self.cooldown:
            rules += [rate_rule(f"cooldown:{rule.name}", 1, self.cooldown) for rule in rules]
        return rules

    def sequences(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], joined: Container[str]
    ) -> dict[str, bool]:
        """Name the keys that a call is ordered on, each with whether others may run beside it.

        Those are its plain keys, or else its first. A limit that all calls share would order all.
        A key is left out if the call has `joined` the order of any of its spellings: one may vary.
        """
        keys, limit = self.keys(args, kwargs), self.limit(args, kwargs)
        keys = [each for each in keys if isinstance(each[0], str)] or keys[:1]
        rules_of([spellings[0] for spellings in keys])  # refuses too few or too many
        return {
            rule.name: rule.limit > 1 or not rule.is_held
            for rules in (rules_of(spellings, limit) for spellings in keys)
            if not any(rule.name in joined for rule in rules)
            for rule in rules
        }

    @classmethod
    def of(cls, task_class: Any, task: object = None, *, pickled: bool = False) -> Options:
        """Read a task class's options. `task` is what methods among them are bound to."""
        name = task_class.name or task_class.__name__
        try:
            return cls._read(task_class, name, task, pickled=pickled)
        except ConfigurationError as error:
            raise ConfigurationError(f"Task {name}: {error}") from None

    @classmethod
    def _read(cls, task_class: Any, name: str, task: object, *, pickled: bool) -> Options:
        given = {
            option: inspect.getattr_static(task_class, option)
            for option in dir(task_class)
            if option.startswith("lock_")
        }
        app_class = vars(task_class)["app"].Task if is_decorated(task_class) else None
        ours = (o for o, value in given.items() if not (_is_method(value) or hasattr(app_class, o)))
        refuse_unknown("option", ours, NAMES)
        for option, value in given.items():
            if isinstance(value, staticmethod | classmethod) or _is_method(value):
                given[option] = value.__get__(task or task_class, task_class)

        def optional(option: str, read: Callable[..., Any], **terms: Any) -> Any:
            return None if given[option] is None else read(option, given[option], **terms)

        parameters = Parameters(task_class)
        keys = KeyCompiler(name, parameters, pickled=pickled)
        one, several = given["lock_key"], given["lock_keys"]
        drop = choice("lock_conflict", given["lock_conflict"], ("retry", "drop")) == "drop"
        unique = optional("lock_unique", choice, allowed=("until_start", "until_done"))
        max_wait = optional("lock_max_wait", seconds)
        forms = [one, *several] if isinstance(several, list | tuple) else [one, several]
        ruled = [vars(form).values() for form in forms if isinstance(form, Ruled)]
        forms += [given["lock_limit"], *(part for parts in ruled for part in parts)]
        own = one.key if isinstance(one, Ruled) else one
        shared = several is not None or isinstance(own, str) or callable(own)
        if callable(limit := given["lock_limit"]):
            limit_of = keys.value("lock_limit", limit, holders)
        else:
            limit_of = partial(_constant, count("lock_limit", limit, most=MOST_HOLDERS))
        options = cls(
            keys=keys.one("lock_key", one)
            if several is None
            else keys.several("lock_keys", several),
            unique_key=keys.unique("lock_unique_key", given["lock_unique_key"]),
            drop=drop,
            max_wait=max_wait,
            max_hold=optional("lock_max_hold", seconds, least=0.001),
            limit=limit_of,
            ordered=choice("lock_ordered", given["lock_ordered"], ("true", "false")) == "true",
            unique=unique,
            debounce=optional("lock_debounce", seconds, least=0.001),
            debounce_max=optional("lock_debounce_max", seconds, least=0.001),
            cooldown=optional("lock_cooldown", seconds, least=0.001),
            interrupt=choice("lock_lost", given["lock_lost"], ("interrupt", "continue"))
            == "interrupt",
            predictable=not (
                drop or any(map(callable, forms)) or given["lock_debounce"] or max_wait == 0
            ),
            scoped=drop and not shared,
            calls_user=any(map(callable, [*forms, given["lock_unique_key"]])),
            selective=any((one, several, given["lock_unique_key"])),
            rivalled=shared or drop or unique == "until_done",
        )
        contradictions = {
            "lock_key and lock_keys exclude each other": one is not None and several is not None,
            "lock_cooldown needs one key, not lock_keys": options.cooldown and several is not None,
            "lock_unique keeps the first of equal calls and lock_debounce the last: choose one": (
                unique and options.debounce
            ),
            "lock_unique='until_start' promises one more run, which lock_conflict='drop' would "
            "drop": unique == "until_start" and drop,
            "lock_debounce_max needs a lock_debounce that is no longer": (
                options.debounce_max and (options.debounce or math.inf) > options.debounce_max
            ),
            "lock_ordered runs every call in its turn, and so excludes lock_conflict='drop' and "
            "lock_debounce": options.ordered and (drop or options.debounce),
            "lock_limit is for plain keys, and a Limit, Rate or Shared has terms of its own": (
                limit != 1
                and len(ruled) == len(several if isinstance(several, list | tuple) else [one])
            ),
            "lock_unique_key does nothing without lock_unique or lock_debounce": (
                given["lock_unique_key"] is not None and not (unique or options.debounce)
            ),
        }
        for message, holds in contradictions.items():
            if holds:
                raise ConfigurationError(message)
        return options


def _constant(value: int, _args: object, _kwargs: object) -> int:
    return value


def _is_method(value: object) -> bool:
    return inspect.isfunction(value) and list(signature_of(value).parameters)[:1] == ["self"]


def is_locked(task: Any) -> bool:
    """Say whether it is a `LockedTask`, for the modules that `LockedTask` itself imports."""
    return hasattr(type(task), "_singleton")


def check_task(task: Any) -> None:
    """Raise if the task's lock options are bad, or would be ignored."""
    if is_locked(task):
        _ = task._options
        return
    if task.name.startswith("celery."):  # an annotation for "*" reaches Celery's own tasks too
        return
    own, *bases = type(task).__mro__
    for option in NAMES:
        if is_decorated(own) and option in vars(own) and not hasattr(bases[0], option):
            raise ConfigurationError(f"Task {task.name} sets {option} but lacks base=LockedTask")
