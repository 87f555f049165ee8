"""Never run: `make user-types` checks it with mypy and pyright, beside celery-types.

Each `type: ignore` marks a mistake. Both checkers fail if they find no error on such a line.
"""

from datetime import timedelta
from typing import Any, assert_type

from celery import Celery, Task, chain, shared_task
from celery.result import AsyncResult

from celery_redlock import Lease, LockedTask, Redlock, SingletonTask, current_lease, locked_task

app = Celery()


@locked_task(app, lock_key="account:{account}", lock_max_wait=timedelta(seconds=5), acks_late=True)
def settle(account: int, note: str = "") -> int:
    return current_lease().token


@locked_task(base=SingletonTask, bind=True, lock_keys=["shop:{shop}", str], lock_lost="continue")
def report(self: LockedTask, shop: str) -> str:
    raise self.retry(countdown=1)


@locked_task()
async def fetch(url: str) -> bytes:
    return url.encode()


def results() -> None:
    assert_type(settle(7), int)
    assert_type(settle.delay(7, note="late").get(), int)
    assert_type(settle.delay(7).deduplicated, bool)
    assert_type(settle.apply_async((7,), countdown=3).deduplicated, bool)
    assert_type(report.apply_async(("a",)).get(), str)
    assert_type(settle.apply((7,)).get(), int)
    settle.delay(7).dedupliated  # type: ignore[attr-defined]  # noqa: B018


def arguments() -> None:
    report.delay("a")
    settle.delay_on_commit(7)
    settle("7")  # type: ignore[arg-type]
    settle.delay()  # type: ignore[call-arg]
    settle.delay(7, nte="")  # type: ignore[call-arg]
    settle.si("7")  # type: ignore[arg-type]
    settle.delay_on_commit("7")  # type: ignore[arg-type]
    report.delay(1)  # type: ignore[arg-type]


def options() -> None:
    locked_task(lock_conflict="drop", lock_unique="until_done", autoretry_for=(OSError,))
    locked_task(lock_conflict="dorp")  # type: ignore[call-overload]
    locked_task(lock_confilct="drop")  # type: ignore[call-overload]
    locked_task(lock_unique=True)  # type: ignore[call-overload]
    locked_task(lock_limit="2")  # type: ignore[call-overload]
    locked_task(base=Task)  # type: ignore[arg-type]


def is_still_celerys() -> tuple[Task[Any, Any], AsyncResult[int]]:
    chain(settle.s(7), report.si("a")).delay()
    return settle, settle.delay(7)


class Patient(SingletonTask):
    lock_conflict = "retry"


class Import(LockedTask):
    lock_key = "feed:{feed}"

    def run(self, feed: int) -> None: ...


class Misspelt(LockedTask):
    lock_conflict = "dorp"  # type: ignore[assignment]


@app.task(base=LockedTask, lock_unique="until_start")
def reindex(shop: int) -> None: ...


@shared_task(base=LockedTask[[int], str])
def describe(shop: int) -> str:
    return str(shop)


def with_base_alone() -> None:
    assert_type(reindex.delay(1).deduplicated, bool)
    reindex.delay_on_commit(1)
    assert_type(describe.delay(1).get(), str)
    describe.delay("1")  # type: ignore[arg-type]


async def outside_a_task(locks: Redlock) -> None:
    assert_type(await fetch("a"), bytes)
    with locks.lock("a", wait=3) as lease:
        assert_type(lease, Lease)
    async with locks.lock(["a", "b"]) as lease:
        assert_type(lease.token, int)
    assert_type(locks.try_lock("a"), Lease | None)
