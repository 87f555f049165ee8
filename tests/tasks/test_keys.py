"""One call is one key however it is spelled, and different calls have different keys."""

import dataclasses
import datetime
import enum
import itertools
import json
import os
import subprocess
import sys
import traceback
import uuid
from decimal import Decimal
from typing import Annotated, ClassVar

import pydantic
import pytest
from celery import Celery
from hypothesis import given
from hypothesis import strategies as st
from kombu.utils.json import dumps, loads

from celery_redlock import ConfigurationError, LockedTask


def keys_of(function, conf=(), **options):
    app = Celery(set_as_current=False)
    app.conf.update(conf)
    function.__name__ = "pay"  # Celery refuses a lambda's name
    task = app.task(function, base=LockedTask, name="shop.pay", shared=False, **options)
    return lambda *args, **kwargs: [*itertools.chain(*task._options.keys(args, kwargs))]


def key_of(function, conf=(), **options):
    keys = keys_of(function, conf, **options)
    return lambda *args, **kwargs: keys(*args, **kwargs)[0]


def pay(account, amount=0, *, note=None):
    pass


KEY = key_of(pay)
SCALARS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary()),
    *(st.uuids(), st.datetimes(), st.dates(), st.times(), st.decimals(allow_nan=False)),
)
DICT_KEYS = st.one_of(st.text("ab1"), st.integers(-20, 20), st.booleans(), st.none(), st.floats())
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(DICT_KEYS, inner),
    max_leaves=8,
)


@given(VALUES)
def test_serialisation_changes_no_key(value):
    assert KEY(value) == KEY(loads(dumps(value)))


@given(VALUES, VALUES)
def test_keys_are_equal_only_if_the_task_would_receive_the_same(one, other):
    def received(value):
        return json.dumps(json.loads(dumps(value)), sort_keys=True)

    assert (KEY(one) == KEY(other)) == (received(one) == received(other))


def test_spellings_of_one_call_share_a_key():
    assert len({KEY(7), KEY(account=7), KEY(7, 0), KEY(amount=0, account=7, note=None)}) == 1
    assert KEY({"a": 1, "b": (2, 3)}) == KEY({"b": [2, 3], "a": 1})
    assert KEY([{10: 0, 2: 0}]) == KEY([{"2": 0, "10": 0}])


def test_different_calls_do_not_collide():
    id_, moment = uuid.uuid4(), datetime.datetime(2030, 1, 1)
    calls = [(1,), ("1",), (1.0,), (True,), (Decimal(1),), ([1],), (1, False), (1, 0.0)]
    calls += [("a:b", "c"), ("a", "b:c"), ("a\namount=1",), ("a", 1), (None,), ("null",)]
    calls += [(id_,), (str(id_),), (moment,), (moment.isoformat(),), (moment.date(),)]
    assert len({KEY(*call) for call in calls}) == len(calls)


def test_the_default_key_is_a_stored_format():
    # Old and new workers must agree on it, also after a parameter with a default is added.
    assert KEY(7, {"b": [1.5, None], "a": "é"}) == "shop.pay:fefdfacabd4268fa54ca1249b152cd79"
    # These are hashed or encoded in pieces.
    assert KEY("é" * 100_000) == "shop.pay:5f2946fe3ed7f821b796abee40cf8ecb"
    nested = {str(n * 7): [n, {n: None}] for n in range(2000)}
    assert KEY(nested) == "shop.pay:42c9f1db32e03abf9244c773e7bfcb00"
    assert KEY({n * 7: n for n in range(2000)}) == "shop.pay:3496a1dcc01a5215f5acf1f71a3099e3"
    assert key_of(lambda account, added=1: None)(7) == KEY(7)


def test_variable_arguments():
    key = key_of(lambda *rest, **extra: None)
    assert key(1, a=2, b=3) == key(1, b=3, a=2) != key(1, a=3, b=2)
    assert key(1, 2) != key([1, 2])
    assert key_of(lambda **extra: None, lock_key="u:{user}")(user=3) == "u:3"
    by_name = key_of(lambda **extra: None, lock_key=["user"])
    assert by_name(user=3, other=1) == by_name(user=3) != by_name(user=4)


def test_a_list_of_names_is_scoped_to_the_task():
    key = key_of(pay, lock_key=[" account"])
    assert key(7, 1) == key(7, 2) != key(8, 1)
    assert key(7).startswith("shop.pay:")
    assert key_of(pay, lock_key=[])(7) == "shop.pay"


class Colour(enum.StrEnum):
    RED = "red"


def test_a_template_is_filled_as_format_does():
    assert key_of(pay, lock_key="a:{account:04d}:{amount}:{{x}}")(7) == "a:0007:0:{x}"
    assert key_of(pay, lock_key="{account[id]!r}")({"id": "x"}) == "'x'"
    assert key_of(pay, lock_key="{account:%Y}")(datetime.date(2030, 1, 1)) == "2030"
    key = key_of(pay, lock_key="{account}")
    for value in [(1, 2), {2: "a", "1": (3,)}, Colour.RED, uuid.uuid4(), Decimal("1.50")]:
        assert key(value) == key(loads(dumps(value)))


@pytest.mark.parametrize(
    "function",
    [
        lambda account, amount, note: f"{account}:{amount}",
        lambda amount, account: f"{account}:{amount}",
        lambda account, **others: f"{account}:{others['amount']}",
        lambda *args, **kwargs: f"{args[0]}:{args[1]}",
        lambda a, b, note: f"{a}:{b}",
        staticmethod(lambda account, amount: f"{account}:{amount}"),
        lambda self, account, amount: f"{account}:{amount}" if self.name else "",
    ],
)
def test_a_callable_gets_the_same_arguments_however_the_call_is_spelled(function):
    key = key_of(pay, lock_key=function)
    assert key(7) == key(account=7, amount=0) == "7:0"


def test_several_keys():
    for form in (["a:{account}", "a:{amount}"], "a:{account}, a:{amount}"):
        assert keys_of(pay, lock_keys=form)(1, 2) == ["a:1", "a:2"]
    assert keys_of(pay, lock_keys=lambda account: account)([1, "b"]) == ["1", "b"]


class Order(pydantic.BaseModel):
    id: uuid.UUID
    total: Decimal = Decimal(0)
    secret: pydantic.SecretStr | None = None


class Stamped(pydantic.BaseModel):
    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)


def place(order: Order, stamped: Stamped | None = None):
    pass


def test_pydantic_models_and_their_dicts_share_a_key():
    order, key = Order(id=uuid.uuid4()), key_of(place, pydantic=True)
    assert key(order) == key(order.model_dump(mode="json")) == key({"id": order.id})
    assert key(order, {}) == key(order, {})
    assert key({"id": order.id, "secret": "a"}) != key({"id": order.id, "secret": "b"})
    by_id = key_of(place, pydantic=True, lock_key="order:{order.id}")
    assert by_id(order) == by_id({"id": str(order.id)}) == f"order:{order.id}"


@pytest.mark.parametrize("key", ["order:{order.id}", lambda order: f"order:{order.id}"])
def test_an_invalid_model_is_named_with_its_field_and_no_value(key):
    with pytest.raises(ConfigurationError, match="'order' is not a valid Order: id") as caught:
        key_of(place, pydantic=True, lock_key=key)({"id": "s3cret"})
    assert "s3cret" not in "".join(traceback.format_exception_only(caught.value))
    assert caught.value.__suppress_context__


def test_annotations_may_name_what_only_a_type_checker_imports():
    def settle(account: Unimported, order: Order = None) -> Unimported:  # noqa: F821
        pass

    def key(account: Unimported) -> Unimported:  # noqa: F821
        return f"account:{account}"

    assert key_of(settle, lock_key=key)(7) == key_of(settle, lock_key="account:{account}")(7)


@dataclasses.dataclass
class Point:
    x: int


class Custom:
    def __init__(self, x):
        self.x = x


def test_whatever_the_serializer_carries_can_make_a_key():
    assert KEY({3, 1, "a"}) == KEY({"a", 1, 3}) != KEY([1, 3, "a"])
    assert KEY(Point(1)) == KEY(Point(1)) != KEY(Point(2))
    key = key_of(pay, {"accept_content": ["pickle"]})
    assert key(Custom({(1, 2): 3})) == key(Custom({(1, 2): 3})) != key(Custom({(1, 3): 3}))


@pytest.mark.parametrize(
    ("options", "argument", "cause"),
    [
        ({}, Custom("s3cret"), "argument 'account'.*Custom"),
        ({"lock_key": "{account}"}, Custom("s3cret"), "prints as its address"),
        ({"lock_key": "{account[id]}"}, {"x": "s3cret"}, r"no \{account\[id\]\}"),
        ({"lock_key": lambda account: int(account) + 1}, "s3cret", "ValueError"),
        ({"lock_key": lambda account: None}, "s3cret", "not NoneType"),
    ],
)
def test_a_key_that_cannot_be_built_says_why_and_shows_no_argument(options, argument, cause):
    with pytest.raises(ConfigurationError, match=f"shop.pay.*{cause}") as caught:
        key_of(pay, **options)(argument)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lock_kye": "k"}, "'lock_kye'. Did you mean 'lock_key'"),
        ({"lock_conflict": "skip"}, "'retry' or 'drop'"),
        ({"lock_lost": None}, "lock_lost"),
        ({"lock_unique": True}, "until_start"),
        ({"lock_key": "{acount}"}, "Did you mean 'account'"),
        ({"lock_key": "{0}"}, "must name"),
        ({"lock_key": "{account"}, "no template"),
        ({"lock_key": ["nobody"]}, "nobody"),
        ({"lock_key": 7}, "lock_key must be"),
        ({"lock_key": lambda stranger: ""}, "must take the task's arguments"),
        ({"lock_keys": ["account", "amount"]}, "templates, not names"),
        ({"lock_limit": 0}, "lock_limit"),
        ({"lock_max_wait": "soon"}, "lock_max_wait"),
        ({"lock_max_hold": 0}, "lock_max_hold"),
        ({"lock_key": "a", "lock_keys": ["b"]}, "exclude each other"),
        ({"lock_unique": "until_done", "lock_debounce": 1}, "choose one"),
        ({"lock_unique": "until_start", "lock_conflict": "drop"}, "one more run"),
        ({"lock_unique_key": ["account"]}, "does nothing"),
    ],
)
def test_a_bad_option_fails_at_declaration(options, cause):
    app = Celery(set_as_current=False)
    with pytest.raises(ConfigurationError, match=f"shop.pay.*{cause}"):
        app.task(pay, base=LockedTask, name="shop.pay", shared=False, lazy=False, **options)


def test_options_as_people_type_them():
    typed = {"lock_conflict": " Drop", "lock_limit": "3", "lock_max_wait": "1.5"}
    options = Celery().task(pay, base=LockedTask, shared=False, **typed)._options
    assert (options.drop, options.limit((), {}), options.max_wait) == (True, 3, 1.5)


def test_a_listed_name_that_kwargs_does_not_supply_is_an_error():
    with pytest.raises(ConfigurationError, match="no argument 'acount'"):
        key_of(lambda account, **extra: None, lock_key=["acount"])(7)


SEEDED = """
import dataclasses, pathlib, pydantic
from tests.tasks.test_keys import key_of

@dataclasses.dataclass
class Part:
    sizes: frozenset[frozenset[str]]

class Order(pydantic.BaseModel, alias_generator=str.upper, serialize_by_alias=True):
    tags: set[str]
    steps: list[str]
    parts: dict[int, list[Part]]
    names: pydantic.RootModel[set[str]]
    place: pathlib.Path = pathlib.Path("a")

    @pydantic.computed_field
    def label(self) -> str:
        return ", ".join(self.tags)

    @pydantic.model_validator(mode="before")
    def tidy(data):
        data["TAGS"] = list({tag.lower() for tag in data["TAGS"]})
        return data

def place(order: Order): ...

key, words = key_of(place, pydantic=True), list("abcdefgh")
parts = {1: [{"SIZES": [words, words[1:]]}]}
for steps in words, words[::-1]:
    print(key({"TAGS": words, "STEPS": steps, "PARTS": parts, "NAMES": words}))
"""


class Batch(pydantic.BaseModel, serialize_by_alias=True):
    ids: set[int]
    schema_: set[int] = pydantic.Field(alias="schema")


class OwnDump(Batch):
    note: str | None = None

    def model_dump(self, **terms):
        return super().model_dump(by_alias=True, exclude_none=True, **terms)


@pytest.mark.parametrize("model", [Batch, OwnDump])
def test_a_models_equal_sets_give_one_key(model):
    def load(batch: model): ...

    key = key_of(load, pydantic=True)
    sets = [1, 9], [9, 1], [1], [1, 8]
    one, equal, *others = (key({"ids": ids, "schema": ids}) for ids in sets)
    assert one == equal not in others


def test_a_models_sets_give_one_key_in_all_processes():
    command = [sys.executable, "-c", SEEDED]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}).split()
        for seed in "12"
    )
    assert first == second
    assert len(set(first)) == 2


class Charge(pydantic.BaseModel):
    cents: int

    @pydantic.model_validator(mode="before")
    @classmethod
    def add_fee(cls, data, info):
        data["cents"] += info.context.pop("fee")
        return data


def test_validators_get_their_context_and_leave_the_arguments_alone():
    def pay(charge: Charge): ...

    charge, terms = {"cents": 100}, {"pydantic": True, "pydantic_context": {"fee": 30}}
    assert key_of(pay, lock_key="{charge.cents}", **terms)(charge) == "130"
    assert key_of(pay, **terms)(charge) != key_of(pay, **terms)({"cents": 1})
    assert charge == {"cents": 100}


class Popping(pydantic.BaseModel):
    id: int
    rest: dict

    @pydantic.model_validator(mode="before")
    @classmethod
    def gather(cls, data):
        return {"id": data.pop("id"), "rest": data.pop("rest", data)}


class Open(pydantic.BaseModel, extra="allow", strict=True):
    __pydantic_extra__: dict[str, set[int]]
    id: uuid.UUID


def test_unusual_models_have_the_keys_that_their_values_call_for():
    def gather(event: Popping): ...

    def share(document: Open): ...

    key, id_ = key_of(gather, pydantic=True), uuid.uuid4()
    assert key({"id": 1}) != key({"id": 2})
    key = key_of(share, pydantic=True)
    assert key(Open(id=id_)) == key({"id": str(id_)})
    assert key(Open(id=id_, readers={0, 8})) == key(Open(id=id_, readers={8, 0}))
    assert key_of(share, pydantic=True, lock_key="{document.id}")({"id": str(id_)}) == str(id_)


class Hidden(pydantic.BaseModel, frozen=True, extra="allow"):
    number: int = pydantic.Field(repr=False)


class Nested(pydantic.BaseModel):
    pairs: set[frozenset[int]] = set()
    hidden: set[Hidden] = set()


def test_no_order_of_filling_a_models_sets_changes_its_key():
    def match(nested: Nested): ...

    key = key_of(match, pydantic=True)
    assert key({"pairs": [[0, 8], [1, 2]]}) == key({"pairs": [[8, 0], [1, 2]]})
    hidden = [{"number": number} for number in range(20)]
    hidden += [{"number": 0, name: 1} for name in "ab"]
    assert key({"hidden": hidden}) == key({"hidden": hidden[::-1]})


class Computed(pydantic.BaseModel):
    ids: list[int]
    #: Stands for the hash seed: it says in which order a set is filled, and is in no dump.
    backwards: ClassVar[bool] = False

    def filled(self, make=int):
        return {make(each) for each in self.ids[:: -1 if self.backwards else 1]}


class ComputedSet(Computed):
    @pydantic.computed_field(alias="allIds")
    def distinct(self) -> dict[int, list[set[int]]]:
        return {1: [self.filled()]}


class ComputedSets(Computed):
    @pydantic.computed_field
    def distinct(self) -> set[frozenset[int]]:
        return {frozenset(self.filled())}


class ComputedModels(Computed):
    @pydantic.computed_field
    def distinct(self) -> set[Clashing]:
        return self.filled(lambda number: Clashing(number=number))


class Clashing(pydantic.BaseModel, frozen=True):
    number: int

    def __hash__(self):
        return 0


class SerializedSet(Computed):
    day: datetime.date = datetime.date(2020, 1, 1)

    @pydantic.field_serializer("ids")
    def distinct(self, _) -> set[int]:
        return self.filled()


@pytest.mark.parametrize("model", [ComputedSet, ComputedSets, ComputedModels, SerializedSet])
def test_nor_does_a_set_that_a_model_makes_as_it_is_dumped(model, monkeypatch):
    def load(batch: model): ...

    key = key_of(load, pydantic=True)
    first = key({"ids": [1, 9]})
    monkeypatch.setattr(Computed, "backwards", True)
    assert first == key({"ids": [1, 9]}) != key({"ids": [1, 8]})


class WithJson(pydantic.BaseModel):
    tags: set[Clashing]
    raw: pydantic.Json[dict[str, int]]


def test_nor_does_the_order_of_a_json_field_beside_a_set_of_models():
    def load(batch: WithJson): ...

    key, tags = key_of(load, pydantic=True), [{"number": 1}]
    one, equal, other = (
        key({"tags": tags, "raw": raw}) for raw in ('{"a":1,"b":2}', '{"b":2,"a":1}', '{"a":1}')
    )
    assert one == equal != other


class Account:
    def __init__(self, number):
        self.number = number

    def __eq__(self, other):
        return self.number == other.number

    def __hash__(self):
        return 0


class Accounts(pydantic.BaseModel):
    owed: set[
        Annotated[
            int,
            pydantic.AfterValidator(Account),
            pydantic.PlainSerializer(lambda account: account.number),
        ]
    ]


def test_nor_does_the_address_of_a_member_without_a_repr():
    def bill(accounts: Accounts): ...

    key = key_of(bill, pydantic=True)
    assert len({key({"owed": list(each)}) for each in itertools.permutations(range(4))}) == 1
