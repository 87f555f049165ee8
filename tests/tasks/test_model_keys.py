"""Equal calls share a key whatever a model's own code makes of it, with old workers too."""

import contextvars
import datetime
import enum
import functools
import itertools
import pathlib
import re
import uuid
from decimal import Decimal
from typing import Annotated, Any

import pydantic
import pytest
from celery import Celery

from celery_redlock import DuplicateTask, Limit, LockedTask
from celery_redlock.inspect import Inspector
from celery_redlock.testing import hold

from ..support.looking import await_guards
from ..support.site import results
from ..support.waiting import throughout, until
from .test_keys import Account, Clashing, Point, keys_of

#: Stands for all that differs between processes or moments.
CHANGING = itertools.count()
PROCESS = contextvars.ContextVar("process", default=0)


class Computing(pydantic.BaseModel):
    id: int

    @pydantic.computed_field
    def age(self) -> int:
        return next(CHANGING)


class Caching(pydantic.BaseModel):
    id: int
    secret: pydantic.SecretStr = pydantic.SecretStr("so that no JSON form serves")

    @pydantic.computed_field
    @functools.cached_property
    def age(self) -> int:
        return next(CHANGING)


class Serializing(pydantic.BaseModel):
    id: int
    tags: set[Clashing] = set()

    @pydantic.field_serializer("id", when_used="json")
    def pad(self, id_):
        return " " * next(CHANGING) + str(id_)


class OwnType(Computing):
    id: Annotated[
        int,
        pydantic.AfterValidator(Account),
        pydantic.PlainSerializer(lambda account: account.number),
    ]


class Nesting(pydantic.BaseModel):
    id: int
    parts: dict[str, list[Computing]] = {"a": [Computing(id=0)]}


class Memoizing(pydantic.BaseModel):
    id: int
    _trace: str | None = None

    @pydantic.computed_field
    def trace(self) -> str:
        self._trace = self._trace or uuid.uuid4().hex
        return self._trace


class OwnDump(pydantic.BaseModel):
    id: int

    def model_dump(self, **terms):
        return super().model_dump(**terms) | {"age": next(CHANGING)}


class Untyped(pydantic.BaseModel):
    id: Annotated[Any, pydantic.AfterValidator(lambda id_: Computing(id=id_))]


class Unpicklable(Computing):
    pattern: re.Pattern = re.compile("a")


class Validating(pydantic.BaseModel):
    id: int
    tags: list[str] = []

    @pydantic.model_validator(mode="after")
    def distinct(self):
        self.tags = [str(PROCESS.get())]
        return self


class Defaulting(pydantic.BaseModel):
    id: int
    at: int = pydantic.Field(default_factory=PROCESS.get)


class Wavering(pydantic.BaseModel):
    id: int
    at: int = pydantic.Field(default_factory=lambda: next(CHANGING) * (PROCESS.get() - 1))


class Initializing(pydantic.BaseModel):
    id: int
    tags: list[str] = []

    def model_post_init(self, _):
        self.tags = [str(PROCESS.get())]


DUMPING = [Computing, Caching, Serializing, OwnType, Nesting, Memoizing, OwnDump, Untyped]
MODELS = [*DUMPING, Unpicklable, Validating, Defaulting, Wavering, Initializing]


def options_of(model, **options):
    def load(batch: model): ...

    app = Celery(set_as_current=False)
    return app.task(load, base=LockedTask, shared=False, pydantic=True, **options)._options


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("key", [None, ["batch"], Limit(["batch"], 2)], ids=str)
def test_equal_calls_share_a_key_and_a_cooldown_and_others_do_not(model, key):
    options = options_of(model, lock_key=key, lock_cooldown=1)

    def keys_in(process, id_):
        with PROCESS.set(process):
            return {rule.key for rule in options.rules([{"id": id_}], {})}

    one, equal, other = keys_in(1, 1), keys_in(2, 1), keys_in(1, 2)
    assert {key.partition(":")[0] for key in one & equal} == {"lock", "cooldown"}
    assert not one & other


@pytest.mark.parametrize("model", DUMPING)
def test_so_do_two_spellings_of_one_model(model):
    one, equal = ({*options_of(model).rules([{"id": id_}], {})} for id_ in (1, "1"))
    assert one & equal


class Colour(enum.Enum):
    RED = 1


class Usual(pydantic.BaseModel, extra="allow"):
    id: uuid.UUID = uuid.UUID(int=1)
    total: Decimal = Decimal("1.50")
    moments: tuple[datetime.date, datetime.timedelta] = (datetime.date.min, datetime.timedelta(1))
    place: pathlib.Path = pathlib.Path("a")
    link: pydantic.HttpUrl = pydantic.HttpUrl("https://example.com")
    colours: dict[int, Colour] = {1: Colour.RED}
    tags: set[str] = {"b", "a"}
    point: Point = Point(1)
    ids: pydantic.RootModel[set[int]] = pydantic.RootModel[set[int]]({10, 9})
    parts: set[Clashing] = {Clashing(number=2), Clashing(number=1)}


class Doubling(pydantic.BaseModel):
    id: int

    @pydantic.computed_field
    def twice(self) -> int:
        return 2 * self.id


def test_the_keys_of_models_are_a_stored_format():
    def usual(batch: Usual): ...

    def doubling(batch: Doubling): ...

    assert keys_of(usual, pydantic=True)({"more": 1}) == [
        "shop.pay:244b020db098492ff9a2a71ec62da184",
        "shop.pay:2d1ca226e500ae207dc494937b0c3e7a#sent",
    ]
    assert keys_of(doubling, pydantic=True)({"id": 1})[:2] == [
        "shop.pay:c0733c969d0d2fa993799d49025ab179",
        "shop.pay:c6a3be7869ab75b67a0a95db3de94664#fields",
    ]


class Loose(Computing):
    id: Any


def test_values_that_look_alike_in_json_share_no_key():
    options, id_ = options_of(Loose), uuid.uuid4()
    values = [id_, str(id_), Decimal(1), "1", 1, b"1", b"\xff"]
    keys = [key for value in values for key in options.keys([{"id": value}], {})[0]]
    assert len(keys) == len(set(keys))


class Line(pydantic.BaseModel):
    sku: str
    amount: int


class Cart(pydantic.BaseModel):
    id: int
    lines: list[Line]

    def __iter__(self):
        return iter(self.lines)

    @pydantic.computed_field
    def size(self) -> int:
        return len(self.lines)


class Stock(pydantic.RootModel[dict[str, int]]):
    def __iter__(self):
        return iter(self.root)


class Patch(pydantic.BaseModel):
    id: int
    note: str | None = None

    @pydantic.model_serializer
    def given(self):
        return {name: getattr(self, name) for name in self.model_fields_set}


def test_calls_that_differ_only_in_their_dumps_are_not_equal():
    unique = options_of(Patch, lock_unique="until_done").unique_key
    assert unique([{"id": 1}], {}) != unique([{"id": 1, "note": None}], {})


def test_a_models_own_iter_hides_no_field():
    one, other = ({"id": 1, "lines": [{"sku": "a", "amount": n}]} for n in (1, 2))
    assert not {*options_of(Cart).rules([one], {})} & {*options_of(Cart).rules([other], {})}


def test_a_serializer_counts_whatever_its_module_is_called():
    def pad(id_):
        return id_

    pad.__module__ = "pydantic_models"

    class Batch(pydantic.BaseModel):
        id: Annotated[int, pydantic.PlainSerializer(pad)]

    assert len(options_of(Batch).rules([Batch(id=1)], {})) == 2


def test_an_omitted_default_shares_a_key_with_the_same_model_given():
    def load(batch: Computing = Computing(id=1)): ...  # noqa: B008

    keys = keys_of(load, pydantic=True)
    assert {*keys()} & {*keys({"id": 1})}
    assert not {*keys()} & {*keys({"id": 2})}


def test_models_with_a_field_that_pickle_cannot_carry_share_a_key():
    one, equal, other = (
        {*options_of(Unpicklable).rules([Unpicklable(id=n)], {})} for n in (1, 1, 2)
    )
    assert one & equal
    assert not one & other


def test_a_class_that_is_not_built_yet_is_looked_into():
    class Deferred(Computing, defer_build=True):
        pass

    assert len(options_of(Deferred).rules([Deferred.model_construct(id=1)], {})) == 2


def test_a_root_model_that_iterates_over_its_root_has_a_key():
    assert options_of(Stock).rules([{"abc": 1}], {})


def test_equal_calls_under_a_limit_share_an_order():
    options = options_of(Computing, lock_key=Limit(["batch"], 1), lock_ordered=True)
    one, equal = (options.sequences([{"id": 1}], {}, ()) for _ in range(2))
    assert one.keys() & equal.keys()


def test_calls_with_the_same_dump_are_still_dropped(site):
    def load(batch: Doubling): ...

    terms = {"shared": False, "pydantic": True, "lock_conflict": "drop", "lock_cooldown": 60}
    task = site.declare().app.task(load, base=LockedTask, **terms)
    await_guards(site.locks)
    task({"id": 1})
    with pytest.raises(DuplicateTask):
        task({"id": 1})


def test_such_a_call_can_be_looked_up(site):
    def load(batch: Computing): ...

    task = site.declare().app.task(load, base=LockedTask, shared=False, pydantic=True)
    await_guards(site.locks)
    with hold(task, {"id": 1}):
        assert Inspector(site.app).call(task, {"id": 1}).locked
        assert not Inspector(site.app).call(task, {"id": 2}).locked


DECLARED = """
import os, pydantic
from celery import shared_task
from celery_redlock import LockedTask

class Batch(pydantic.BaseModel):
    id: int

    @pydantic.computed_field
    def process(self) -> int:
        return os.getpid()

@shared_task(base=LockedTask, name="load", pydantic=True, lock_conflict="drop")
def load(batch: Batch):
    return app.tasks["plain"].run(batch.id, gate="go")
"""


def test_so_two_processes_take_turns_and_drop_neither(site):
    site.declare(sabotage=DECLARED).start(concurrency=2)
    calls = [site.app.send_task("load", [{"id": 1}]) for _ in range(2)]
    site.witness.wait("waiting")
    site.witness.wait("start")
    assert len(site.witness.events("start")) == 1
    site.witness.open("go")
    assert results(calls) == [1, 1]


RETRYING = """
import time, pydantic
from celery import shared_task
from celery_redlock import LockedTask

class Batch(pydantic.BaseModel):
    id: int

    @pydantic.computed_field
    def age(self) -> float:
        return time.time()

@shared_task(base=LockedTask, name="load", pydantic=True, bind=True, lock_ordered=True)
def load(self, batch: Batch):
    if not self.request.retries:
        raise self.retry(args=[{"id": batch.id}], countdown=0)
    return batch.id
"""


def test_an_ordered_call_whose_dump_changes_is_retried(site):
    site.declare(sabotage=RETRYING).start(concurrency=1)
    assert site.app.send_task("load", [{"id": 1}]).get(30) == 1
    until(lambda: not site.redis.client.keys(f"{site.app.conf.redlock_prefix}:*:places:sequences"))


#: Two modules whose models refer to each other. `Line` is built only as a part of `Order`.
CIRCULAR = '''
import sys, types, pydantic
from celery import shared_task
from celery_redlock import LockedTask

lines = sys.modules["lines"] = types.ModuleType("lines")
exec("""
from typing import TYPE_CHECKING
import pydantic

if TYPE_CHECKING:
    from orders import Order

class Line(pydantic.BaseModel):
    sku: str
    order: Order | None = None
""", vars(lines))

class Order(pydantic.BaseModel):
    id: int
    lines: list[lines.Line]

@shared_task(base=LockedTask, name="load", pydantic=True)
def load(order: Order):
    return order.id
'''


def test_a_model_with_a_part_that_is_not_built_on_its_own_has_a_key(site):
    site.declare(sabotage=CIRCULAR).start(concurrency=1)
    assert results([site.app.send_task("load", [{"id": 1, "lines": [{"sku": "a"}]}])]) == [1]


ORDERED = """
from celery import shared_task
from celery_redlock import LockedTask
from tests.tasks.test_model_keys import {model} as Batch

@shared_task(base=LockedTask, name="load", pydantic=True, lock_ordered=True)
def load(batch: Batch):
    return batch.id
"""


@pytest.mark.parametrize("model", [Computing, Doubling])
def test_a_lost_call_is_reported_once(site, model):
    def load(batch: model): ...

    terms = {"name": "load", "shared": False, "pydantic": True, "lock_ordered": True}
    task = site.declare(sabotage=ORDERED.format(model=model.__name__)).app.task(
        load, base=LockedTask, **terms
    )
    site.start(concurrency=1)
    task.apply_async([{"id": 1}], queue="lost")
    site.redis.client.delete("lost")
    assert task.delay({"id": 1}).get(40) == 1
    site.witness.wait("vanished")
    throughout(1, lambda: len(site.witness.events("vanished")) == 1)
