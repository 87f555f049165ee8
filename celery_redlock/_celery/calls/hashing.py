"""A key that is a hash of a call's arguments. It is a stored format."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any

from . import models
from .canonical import Spelling
from .parameters import Parameters, Unfit

#: Finds a call's further keys. Calls that share only those take turns, and do not count as equal.
FURTHER = re.compile(r":[0-9a-f]{32}#(fields|sent)\Z")
#: Finds those and its first.
HASHED = re.compile(r":[0-9a-f]{32}(#fields|#sent)?\Z")
_PIECE = 32_768


class _HasDumpCode(Exception):
    pass


class _Lenient(Spelling):
    """Spells what pickle cannot carry by its type. A key that only excludes may be too coarse."""

    def _reduce(self, value: Any) -> Any:
        try:
            return super()._reduce(value)
        except RecursionError:
            raise
        except Exception:  # noqa: BLE001  # an object's `__reduce_ex__` raises what it likes
            return type(value).__qualname__


class Hasher:
    """Hashes the arguments with these names, or all."""

    def __init__(
        self, task_name: str, parameters: Parameters, names: set[str] | None, *, pickled: bool
    ) -> None:
        self._stem, self._parameters, self._names = f"{task_name}:", parameters, names
        self._plain = Spelling(self._plain_dump, pickled=pickled)
        self._dumps = Spelling(partial(models.dump, parameters.validate), pickled=pickled)
        # A field may hold any object that a validator makes.
        self._fields = _Lenient(models.fields, pickled=True)
        self._usual_fields, self._usual_dumps = map(self._usual, (self._fields, self._dumps))
        # A call that leaves such a default out must meet one that spells it out.
        self._default_has_dump_code = False
        with suppress(RecursionError):
            defaults = [v for name, v in parameters.defaults.items() if not names or name in names]
            self._default_has_dump_code = models.has_dump_code(defaults)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
        """Give the key, and further ones that do not depend on what a model's own code makes.

        Workers of every version take the first.
        """
        parameters = self._parameters
        keys = self._by_models(self._chosen(parameters.bind(args, kwargs, stable=True)))
        sent = self._chosen(parameters.as_sent(args, kwargs)) if parameters.models else {}
        if any(isinstance(sent.get(name), dict) for name in parameters.models):
            with suppress(Exception):
                keys.append(self._hash(sent, self._fields, self._usual_fields) + "#sent")
        return keys

    def first(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """Give only the key by which calls count as equal."""
        given = self._chosen(self._parameters.bind(args, kwargs, stable=True))
        return self._hash(given, self._dumps, self._usual_dumps)

    def _by_models(self, given: dict[str, Any]) -> list[str]:
        if not self._default_has_dump_code:
            with suppress(_HasDumpCode):
                return [self._hash(given, self._plain, self._usual_dumps)]
        keys = [self._hash(given, self._dumps, self._usual_dumps)]
        with suppress(Exception):  # as when a field's value contains itself
            keys.append(self._hash(given, self._fields, self._usual_fields) + "#fields")
        return keys

    def _plain_dump(self, model: Any) -> Any:
        if models.has_dump_code(model):
            raise _HasDumpCode
        return models.dump(self._parameters.validate, model)

    def _usual(self, spell: Spelling) -> dict[str | None, str]:
        """Spell the defaults.

        An argument at its default is left out. So a deploy that adds a parameter with a default
        keeps its keys, and old and new workers still exclude each other.
        """
        usual = {self._parameters.rest: "[]", self._parameters.extra: "{}"}
        for name, default in self._parameters.defaults.items():
            with suppress(Exception):
                usual[name] = spell(default)
        return usual

    def _chosen(self, given: dict[str, Any]) -> dict[str, Any]:
        if self._names is None:
            return given
        given = {**given.get(self._parameters.extra or "", {}), **given}
        for name in self._names.difference(given, self._parameters.names):
            raise Unfit(f"it has no argument {name!r}")
        return {name: given[name] for name in self._names & given.keys()}

    def _hash(self, given: dict[str, Any], spell: Spelling, usual: dict[str | None, str]) -> str:
        defaults, length = self._parameters.defaults, 0
        texts: list[str] = []
        for name in sorted(given):
            value = given[name]
            if name in defaults and value is defaults[name]:
                continue
            try:
                text = spell(value)
            except (TypeError, RecursionError) as error:
                advice = "choose the parameters that make the key"
                raise Unfit(f"in argument {name!r}, {error}; {advice}") from None
            if name not in usual or text != usual[name]:
                texts += (f"{name} {len(text)} ", text)
                length += len(text)
        digest = sha256()
        for piece in _pieces(texts) if length > _PIECE else ("".join(texts),):
            digest.update(piece.encode("utf-8", "surrogatepass"))
        return self._stem + digest.hexdigest()[:32]


def _pieces(texts: list[str]) -> Iterator[str]:
    """Cut texts into pieces that stay in the processor's cache."""
    return (text[at : at + _PIECE] for text in texts for at in range(0, len(text), _PIECE))
