"""Coroutines that end out of the ordinary: eager tasks, closed loops and the collector."""

import asyncio
import gc
import threading
import time

import pytest
from celery import Celery

from celery_redlock import LockedTask, LockLost, Redlock, current_lease
from celery_redlock.testing.helpers import lose

from ..support.looking import granted
from ..support.waiting import throughout, until
from .test_interrupts import in_a_child


@pytest.fixture
def app(connect, steady, prefix):
    connect(steady[:1], ttl=2)
    app = Celery(set_as_current=False, broker=steady[0].url)
    app.conf.update(redlock_prefix=prefix, redlock_ttl=2)
    return app


def test_a_loss_does_not_land_in_a_task_that_the_body_starts(app):
    locks, seen = Redlock.for_app(app), []

    async def child():
        (thread := threading.Thread(target=lose, args=(job,))).start()
        try:
            thread.join()
            time.sleep(0.5)
        except LockLost:
            seen.append("the child was interrupted")

    @app.task(base=LockedTask, lock_key="k", shared=False)
    async def job():
        task = asyncio.create_task(child(), eager_start=True)
        async with asyncio.timeout(10):
            while not await asyncio.to_thread(granted, locks):
                await asyncio.sleep(0.05)
        seen.append("the body ran beside a rival")
        await task

    with pytest.raises(LockLost):
        asyncio.run(job())
    assert seen == []


async def suspended():
    asyncio.get_running_loop().call_soon(interrupt)
    await asyncio.sleep(60)


def interrupt():
    raise KeyboardInterrupt


def interrupt_a_loop(coroutine):
    """Have Ctrl-C land while it is `suspended`, and close its loop."""
    loop = asyncio.new_event_loop()
    with pytest.raises(KeyboardInterrupt):
        loop.run_until_complete(coroutine())
    loop.close()


@pytest.mark.parametrize("form", ["async with", "async task"])
def test_a_coroutine_whose_loop_was_closed_leaves_no_key(app, form):
    locks = Redlock.for_app(app)

    async def block():
        async with locks.lock("k"):
            await suspended()

    @app.task(base=LockedTask, lock_key="k", shared=False)
    async def job():
        await suspended()

    def child():
        gc.disable()  # as in an idle process
        interrupt_a_loop(block if form == "async with" else job)
        until(lambda: granted(locks))

    in_a_child(child)


def test_a_lease_outlives_the_loop_that_has_only_taken_it(app):
    locks = Redlock.for_app(app)
    block = locks.lock("k")
    asyncio.run(block.__aenter__())
    throughout(1.5, lambda: not granted(locks))
    asyncio.run(block.__aexit__(None, None, None))
    until(lambda: granted(locks))


def test_collecting_a_dead_call_leaves_the_running_one_alone(app):
    locks = Redlock.for_app(app)

    @app.task(base=LockedTask, lock_key="dead", lock_lost="continue", shared=False)
    async def dead():
        await suspended()

    @app.task(base=LockedTask, lock_key="k", shared=False)
    def job():
        throughout(0.5, lambda: gc.collect() >= 0 and current_lease().keys == ("k",))

    def child():
        gc.disable()
        interrupt_a_loop(dead)
        until(lambda: granted(locks, "dead"))
        job()

    in_a_child(child)
