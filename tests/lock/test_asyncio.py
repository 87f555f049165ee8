"""`async with`, and `async def` tasks that are awaited directly."""

import asyncio
import functools
import threading
import time
from contextlib import suppress

import pytest
from celery import Celery

from celery_redlock import (
    DuplicateTask,
    LockedTask,
    LockLost,
    LockTimeout,
    LockUnavailable,
    Redlock,
    current_lease,
)
from celery_redlock._base.operations import Wait
from celery_redlock._lease.coroutine_alarm import CoroutineAlarm
from celery_redlock.testing.helpers import lose

from ..support.looking import FORK, granted, holders, leftovers
from ..support.proxy import Proxy
from ..support.waiting import throughout, until
from ..support.witness import Witness
from .test_line import in_line, wait_and_note


def on_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


async def soon(condition):
    return await asyncio.to_thread(until, condition)


async def work(witness, **facts):
    witness.note("start", **facts)
    await asyncio.sleep(0.001)
    witness.note("end", **facts)


@pytest.fixture
def no_blocking(monkeypatch):
    """Fail if an event loop's thread sleeps in the library."""
    block = Wait.block

    def checked(*args):
        assert asyncio._get_running_loop() is None
        block(*args)

    monkeypatch.setattr(Wait, "block", checked)


@on_a_loop
async def test_coroutines_and_threads_exclude_each_other(locks, tmp_path, no_blocking):
    witness = Witness(tmp_path)

    async def coroutine():
        async with locks.lock("k") as lease:
            await work(witness, token=lease.token)

    def thread():
        with locks.lock("k") as lease:
            asyncio.run(work(witness, token=lease.token))

    await asyncio.gather(*(f() for f in [coroutine, lambda: asyncio.to_thread(thread)] * 20))
    tokens = [start.token for start in witness.events("start")]
    assert (len(tokens), witness.peak()) == (40, 1)
    assert tokens == sorted(set(tokens))


@on_a_loop
async def test_limits_and_several_keys(locks, tmp_path):
    witness = Witness(tmp_path)

    async def limited():
        async with locks.lock("pool", limit=3):
            witness.note("start", key="pool")
            await asyncio.to_thread(witness.wait, "start", 3, key="pool")
            witness.note("end", key="pool")

    async def transfer(keys):
        async with locks.lock(*keys):
            await work(witness, key="both")

    await asyncio.gather(*(limited() for _ in range(9)), *map(transfer, ["ab", "ba"] * 5))
    assert (witness.peak(key="pool"), witness.peak(key="both")) == (3, 1)


def test_it_stands_in_the_same_line_as_other_processes(connect, steady, prefix, tmp_path):
    locks, witness, node = connect(steady[:1]), Witness(tmp_path), steady[0]

    async def wait_async(name):
        async with locks.lock("k"):
            witness.note("start", name=name)

    ways = [lambda n: asyncio.run(wait_async(n)), lambda n: wait_and_note(locks, witness, n)]
    lease, children = locks.try_lock("k"), []
    for name in range(4):
        children.append(FORK.Process(target=ways[name % 2], args=(name,)))
        children[-1].start()
        until(lambda: in_line(node, prefix) == len(children))
    until(lambda: len(node.client.pubsub_channels(f"{prefix}:*")) == 4)
    lease.release()
    witness.wait("start", 4)
    for child in children:
        child.kill()
        child.join()
    assert [start.name for start in witness.events()] == [0, 1, 2, 3]


@on_a_loop
async def test_reentry_follows_the_asyncio_task(connect, steady):
    locks = connect(steady[:1])

    async def enter():
        async with locks.lock("k", wait=0) as lease:
            return lease

    async with locks.lock("k") as outer:
        assert await enter() is outer
        with locks.lock("k", wait=0) as inner:
            assert inner is outer
        with pytest.raises(LockTimeout):
            await asyncio.create_task(enter())
        assert outer.held
    assert not outer.held


@on_a_loop
async def test_the_loop_goes_on_while_the_node_hangs(connect, steady, stack, prefix, no_blocking):
    proxy = stack.enter_context(Proxy(steady[0].port))
    locks = await asyncio.to_thread(connect, [proxy], ttl=900, node_timeout=300)
    async with locks.lock("a") as first, locks.lock("b") as second:
        proxy.replies.clear()  # only this coroutine can heal it, so one blocking call would hang
        entering = asyncio.create_task(locks.lock("c").__aenter__())
        await soon(lambda: holders(steady[:1], prefix, "c"))
        assert second.token > first.token
        second.release()
    assert not entering.done()
    proxy.heal()
    (await entering).release()


@on_a_loop
async def test_an_outage_raises_when_the_wait_is_over(servers, connect):
    (node,) = servers(1)
    locks = connect([node])
    node.kill()
    with pytest.raises(LockUnavailable):
        async with locks.lock("k", wait=0.1):
            pass


@on_a_loop
async def test_renewal_does_not_need_the_loop(connect, steady):
    locks = connect(steady[:1], ttl=2)
    async with locks.lock("k") as lease:
        throughout(2.5, lambda: lease.held)
        assert not granted(locks)


@pytest.mark.parametrize("contended", [False, True])
@on_a_loop
async def test_cancellation_at_any_await_leaves_no_key_and_no_place(
    connect, steady, prefix, contended
):
    locks = connect(steady[:3], ttl=900)

    class CancelledAt:
        def __init__(self, number, coroutine):
            self.number, self.steps = number, coroutine.__await__()

        def __await__(self):
            for number, awaited in enumerate(self.steps):
                if number == self.number:
                    asyncio.current_task().cancel()
                try:
                    yield awaited
                except asyncio.CancelledError as cancellation:
                    self.steps.throw(cancellation)

    async def use():
        async with locks.lock("k", "other"):
            await asyncio.sleep(0)

    async def cancelled_at(number):
        await CancelledAt(number, use())

    for number in range(50):
        rival = contended and locks.try_lock("k")
        task = asyncio.create_task(cancelled_at(number))
        if rival:
            await soon(lambda task=task: task.done() or in_line(steady[0], prefix))
            rival.release()
        await asyncio.wait([task])
        await soon(lambda: not any(leftovers(node, prefix) for node in steady[:3]))
        # A reply that comes at once spares an await, so a run may end early without being the last.
        assert number or task.cancelled()
        if not task.cancelled() and number >= 2 + 2 * contended:
            break
    task.result()


@pytest.fixture
def app(connect, steady, prefix):
    connect(steady[:1])
    app = Celery(set_as_current=False, broker=steady[0].url)
    app.conf.redlock_prefix = prefix
    return app


@on_a_loop
async def test_async_tasks_on_one_key_take_turns(app, tmp_path, no_blocking):
    witness = Witness(tmp_path)

    @app.task(base=LockedTask, lock_key="k", lock_unique="until_done", shared=False)
    async def job(n):
        async with Redlock.for_app(app).lock("k", wait=0) as lease:
            assert lease is current_lease()
            await work(witness)
        return current_lease().token

    tokens = await asyncio.gather(*map(job, range(10)))
    assert (len(set(tokens)), witness.peak()) == (10, 1)
    assert await asyncio.to_thread(granted, Redlock.for_app(app))


@on_a_loop
async def test_so_do_those_whose_decorator_changes_the_key(app, tmp_path, no_blocking):
    witness = Witness(tmp_path)

    def same_account(body):
        @functools.wraps(body)
        async def mapped(account):
            return await body("shared")

        return mapped

    @app.task(base=LockedTask, lock_key="{account}", shared=False)
    @same_account
    async def job(account):
        await work(witness)

    await asyncio.gather(*map(job, "abcd"))
    assert (len(witness.events("end")), witness.peak()) == (4, 1)


@on_a_loop
async def test_an_async_task_may_be_dropped(app, no_blocking):
    @app.task(base=LockedTask, lock_key="k", lock_conflict="drop", shared=False)
    async def job():
        with pytest.raises(DuplicateTask):
            await asyncio.create_task(job())

    await job()


@on_a_loop
async def test_a_task_that_a_body_starts_keeps_its_lease_when_that_body_ends(app):
    locks, entered, ended = Redlock.for_app(app), asyncio.Event(), asyncio.Event()

    async def child():
        async with locks.lock("child") as lease:
            entered.set()
            await ended.wait()
            return lease.held

    @app.task(base=LockedTask, lock_key="k", shared=False)
    async def job():
        task = asyncio.create_task(child())
        await entered.wait()
        return task

    task = await job()
    ended.set()
    assert await task


def losing_one_of_two(app):
    """Lose one task's lock while another task's body is the code that runs."""
    caught, begun = [], set()

    @app.task(base=LockedTask, lock_key="{name}", shared=False)
    async def job(name):
        begun.add(name)
        if name == "loser":
            try:
                await asyncio.sleep(60)
            except LockLost:
                caught.append(name)
                raise
        while "loser" not in begun:
            await asyncio.sleep(0.001)
        (thread := threading.Thread(target=lose, args=(job, "loser"))).start()
        thread.join()
        for _ in range(30):  # the alarm goes off in this time
            time.sleep(0.01)
        return "finished"

    async def main():
        loser = asyncio.create_task(job("loser"))
        with suppress(LockLost):
            outcome = await job("bystander")
            with pytest.raises(LockLost, match="'loser' was lost"):
                await loser
            return outcome, caught, loser.cancelled()

    return asyncio.run(main())


@pytest.mark.parametrize("thread", ["main", "other"])
def test_a_loss_reaches_the_holder_alone(app, thread):
    async def elsewhere():
        return await asyncio.to_thread(losing_one_of_two, app)

    outcome = losing_one_of_two(app) if thread == "main" else asyncio.run(elsewhere())
    assert outcome == ("finished", ["loser"], False)


def test_with_a_threads_alarm_it_would_reach_the_bystander(app, monkeypatch):
    monkeypatch.setattr(CoroutineAlarm, "_is_running", lambda _: True)
    monkeypatch.setattr(time, "sleep", lambda _, sleep=time.sleep: sleep(0.2))
    assert losing_one_of_two(app) is None


@on_a_loop
async def test_a_body_that_never_awaits_is_interrupted_too(app):
    @app.task(base=LockedTask, lock_key="k", shared=False)
    async def job():
        threading.Thread(target=lose, args=(job,)).start()
        time.sleep(60)

    with pytest.raises(LockLost):
        await job()
    await asyncio.sleep(0.01)  # no cancellation is left over


@on_a_loop
async def test_cancelling_an_async_task_frees_its_key(app):
    locks, inside = Redlock.for_app(app), asyncio.Event()

    @app.task(base=LockedTask, lock_key="k", shared=False)
    async def job():
        inside.set()
        await asyncio.sleep(60)

    tasks = [asyncio.create_task(job()) for _ in range(3)]
    await inside.wait()
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks)
    await soon(lambda: granted(locks))
