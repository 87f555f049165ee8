"""Who may enter a held key again: code inside the block, and nobody who merely shares a thread."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from multiprocessing.pool import ThreadPool

import pytest

from celery_redlock import LockLost, LockTimeout
from celery_redlock.inspect import Inspector

from ..support.looking import granted
from ..support.waiting import until
from ..support.witness import Witness


@pytest.fixture
def lock(connect, steady):
    locks = connect(steady[:1])
    yield partial(locks.lock, "k", wait=0)
    until(lambda: granted(locks))


def enters(lock):
    with suppress(LockTimeout), lock():
        return True
    return False


def dependency(lock):
    with lock() as lease:
        yield lease


@contextmanager
def stacked(lock):
    with ExitStack() as stack:
        yield stack.enter_context(contextmanager(dependency)(lock))


class Wrapper:
    def __init__(self, lock):
        self.block = lock()

    def __enter__(self):
        return self.take()

    def take(self):
        return self.block.__enter__()

    def __exit__(self, *outcome):
        return self.block.__exit__(*outcome)


FORMS = {
    "plain": lambda lock: lock(),
    "contextmanager": contextmanager(dependency),
    "stacked": stacked,
    "class": Wrapper,
}


@pytest.fixture(params=FORMS)
def form(request, lock):
    return partial(FORMS[request.param], lock)


@pytest.fixture(params=["executor", "executor with contexts", "one long loop"])
def run(request):
    """Run a job on a pool's only thread. anyio's pool, like the last, calls all from one frame."""
    if request.param == "one long loop":
        with ThreadPool(1) as pool:
            yield lambda job, *args: pool.apply(job, args)
    else:
        with ThreadPoolExecutor(1) as pool:
            copied = "contexts" in request.param
            yield lambda *job: pool.submit(
                *[contextvars.copy_context().run] * copied, *job
            ).result()


def test_a_pools_next_job_does_not_enter_what_an_earlier_one_left_open(lock, form, run):
    for _ in range(20):  # the interpreter calls differently once it is warm
        first = form()
        run(first.__enter__)
        with pytest.raises(LockTimeout):
            run(form().__enter__)
        assert not run(enters, lock)
        run(first.__exit__, None, None, None)


def test_nor_what_it_left_in_an_exit_stack(lock, form, run):
    with ExitStack() as stack:
        run(stack.enter_context, form())
        with pytest.raises(LockTimeout):
            run(stack.enter_context, form())
        assert not run(enters, lock)


def test_nor_what_a_suspended_generator_holds(lock, run):
    generator = dependency(lock)
    run(next, generator)
    with pytest.raises(LockTimeout):
        run(next, dependency(lock))
    assert not run(enters, lock)
    generator.close()


def test_a_loop_that_enters_for_others_lets_one_in(form):
    blocks, inside = [form() for _ in range(50)], []
    for block in blocks:
        with suppress(LockTimeout):
            inside.append(block.__enter__())
    blocks[0].__exit__(None, None, None)
    assert len(inside) == 1


def test_requests_that_enter_and_leave_through_to_thread_do_not_overlap(lock, tmp_path):
    witness = Witness(tmp_path)

    async def request():
        while True:
            with suppress(LockTimeout):
                await asyncio.to_thread((block := lock()).__enter__)
                break
        witness.note("start")
        await asyncio.sleep(0.01)
        witness.note("end")
        await asyncio.to_thread(block.__exit__, None, None, None)

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        await asyncio.gather(*(request() for _ in range(10)))

    asyncio.run(main())
    assert (len(witness.events("end")), witness.peak()) == (10, 1)


def test_a_new_thread_does_not_enter_what_a_dead_one_with_its_id_left_open(lock):
    block, entered = lock(), []
    for job in [block.__enter__] + [lambda: entered.append(enters(lock))] * 20:
        thread = threading.Thread(target=job)
        thread.start()
        thread.join()
    block.__exit__(None, None, None)
    assert entered == [False] * 20


def test_children_that_inherit_the_context_do_not_enter(lock):
    @asynccontextmanager
    async def wrapper():
        with lock():
            yield

    async def child():
        return enters(lock)

    async def main():
        async with wrapper():
            task, thread = asyncio.create_task(child()), asyncio.to_thread(enters, lock)
            return [await child(), await task, await thread]

    assert asyncio.run(main()) == [True, False, False]


def test_code_inside_a_block_enters_it(lock, form, run):
    def job():
        with form() as outer, form() as inner:
            return inner is outer and enters(lock) and enters(form)

    assert all(run(job) for _ in range(20))
    assert job()


def test_so_does_code_that_fills_an_exit_stack(lock, form):
    with ExitStack() as stack:
        leases = [stack.enter_context(form()) for _ in range(30)]
        for _ in range(30):
            leases += [stack.enter_context(form())]
        assert len(set(leases)) == 1
        assert enters(lock)


def test_so_does_a_generator_each_time_it_runs(lock):
    def generator():
        with lock():
            yield enters(lock)
            yield enters(lock)

    assert list(generator()) == [True, True]


def test_one_block_object_may_be_nested_in_itself(lock):
    block = lock()
    with block as outer:
        with block as inner:
            assert inner is outer
        assert outer.held
    assert not outer.held


def test_a_block_that_enters_two_leases_has_a_token_for_both(steady, connect):
    locks = connect(steady[:1])
    with locks.lock("a") as outer:
        assert outer.token
        with locks.try_lock("b") as earlier:
            seen = earlier.token
        with locks.lock("b"), locks.lock(["a", "b"]) as both:
            assert both.token > seen


@pytest.mark.parametrize("held", [["a"], ["a", "b"]])
def test_a_block_is_lost_with_any_key_that_it_entered(steady, connect, held):
    locks = connect(steady[:1], ttl=2)
    with suppress(LockLost), ExitStack() as stack:
        first, *_ = [stack.enter_context(locks.lock(key)) for key in held]
        both = stack.enter_context(locks.lock(["a", "b"]))
        Inspector(locks).release("a")
        until(lambda: first.lost)
        assert both.lost
        assert not both.held
        with pytest.raises(LockLost):
            _ = both.token


def test_a_wrapper_that_has_caught_an_error_is_entered_again(connect, steady):
    locks = connect(steady[:1])

    @asynccontextmanager
    async def wrapper():
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.sleep(60), 0.05)
        with locks.lock("k") as lease:
            yield lease

    async def main():
        async with wrapper() as outer:
            with locks.lock("k", wait=1) as inner:
                assert inner is outer

    asyncio.run(main())
