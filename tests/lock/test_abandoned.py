"""A lease or a place in line that nobody can give up any more ends by itself."""

import gc
import inspect
import itertools
import sys
from contextlib import ExitStack, contextmanager, suppress

import pytest
from celery import Celery

from celery_redlock import LockedTask, LockUnavailable, RedlockError
from celery_redlock._lease.leases import Leases

from ..support.looking import granted, holders
from ..support.waiting import throughout, until
from .test_interrupts import Stop, in_a_child
from .test_line import in_line

#: Below the TTL of 30 s, so expiry does not pass for a release.
SOON = 20


@pytest.fixture
def locks(connect, steady):
    return connect(steady[:1])


@pytest.fixture
def idle():
    """Keep the collector from running by itself, as in a process that allocates nothing."""
    gc.disable()
    yield
    gc.enable()


def interrupt_call(number):
    """Raise where a signal handler can: at the start of the n-th Python function from here."""
    calls = itertools.count()

    def profile(frame, event, _):
        # A generator may be one that is being finalized, which would swallow the exception.
        generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if event == "call" and not generator and next(calls) == number:
            raise Stop

    sys.setprofile(profile)


@contextmanager
def wrapped(locks, key):
    with locks.lock(key):
        yield


WAYS = {
    "lock": lambda locks, key: locks.lock(key, on_lost=print),
    "try_lock": lambda locks, key: locks.try_lock(key, on_lost=print),
    "contextmanager": wrapped,
}


def interrupt_everywhere(block_for):
    """Interrupt a block at each call in turn, on a key for each. Return the exceptions."""
    errors = []
    for number in range(300):
        try:
            interrupt_call(number)
            with block_for(f"k{number}"):
                pass
        except Stop as error:
            errors.append(error)
        except LockUnavailable:  # an earlier interrupt has broken the link
            pass
        finally:
            sys.setprofile(None)
    assert 20 < len(errors) < 300
    return errors


def all_free(node, prefix):
    return not node.client.keys(f"{prefix}:*:lock:*")


@pytest.mark.parametrize("way", WAYS)
def test_an_interrupt_at_any_call_leaves_no_key_in_an_idle_process(
    connect, steady, prefix, idle, way
):
    def child():
        locks = connect(steady[:1], ttl=4)
        cycle = interrupt_everywhere(lambda key: WAYS[way](locks, key))
        cycle.append(cycle)
        del cycle
        until(lambda: all_free(steady[0], prefix), 60)

    in_a_child(child)


def test_nor_if_the_block_objects_and_the_exceptions_are_kept(connect, steady, prefix, idle):
    def child():
        locks = connect(steady[:1], ttl=4)
        blocks = {f"k{number}": locks.lock(f"k{number}") for number in range(300)}
        errors = interrupt_everywhere(blocks.get)
        until(lambda: all_free(steady[0], prefix))
        assert errors

    in_a_child(child)


def test_nor_in_a_direct_call_of_a_locked_task(steady, connect, prefix, idle):
    connect(steady[:1], ttl=4)
    app = Celery(set_as_current=False, broker=steady[0].url)
    app.conf.update(redlock_prefix=prefix, redlock_ttl=4)

    @app.task(base=LockedTask, shared=False, lock_key="k{number}")
    def job(number): ...

    def child():
        job(-1)
        for number in range(400):
            with suppress(Stop, RedlockError):
                interrupt_call(number)
                job(number)
                sys.setprofile(None)
            sys.setprofile(None)
        until(lambda: all_free(steady[0], prefix), SOON)

    in_a_child(child)


def test_later_code_does_not_enter_a_block_that_was_left_open(locks):
    block = locks.lock("k", wait=SOON)
    with suppress(Stop), block as stale:
        interrupt_call(0)
    with block as lease:
        assert lease is not stale
        assert not stale.held


def test_without_the_sweep_the_key_would_be_renewed_for_ever(connect, steady, monkeypatch):
    monkeypatch.setattr(Leases, "sweep", lambda _: None)
    locks = connect(steady[:1], ttl=3)
    with suppress(Stop), locks.lock("k"):
        interrupt_call(0)
    throughout(4, lambda: not granted(locks))


def test_a_lease_that_is_thrown_away_is_released_with_a_warning(locks, caplog, idle):
    class Job:
        def stop(self, lease): ...

    job = Job()
    job.lease = locks.try_lock("cycle", on_lost=job.stop)
    del job
    assert locks.try_lock("k")
    until(lambda: granted(locks, ["k", "cycle"]), SOON)
    until(lambda: "Released the lock on 'k': its lease was thrown away" in caplog.text)


def test_whatever_can_still_be_released_is_kept(locks, steady, prefix):
    lease, block, generator = locks.try_lock("a"), locks.lock("b"), wrapped(locks, "c")
    leave = block.__exit__  # as a wrapper may, to see that it is there
    block.__enter__()
    del leave
    generator.__enter__()
    with locks.lock("d"):
        gc.collect()
        locks.try_lock("thrown away")
        until(lambda: granted(locks, "thrown away"), SOON)
        assert [holders(steady[:1], prefix, key) for key in "abcd"] == [1] * 4
    lease.release()
    block.__exit__(None, None, None)
    generator.__exit__(None, None, None)
    assert granted(locks, list("abcd"))


def test_a_forked_child_that_drops_its_copy_releases_nothing(locks):
    leases = [locks.try_lock("k")]

    def child():
        leases.clear()
        locks.try_lock("own")
        until(lambda: granted(locks, "own"), SOON)
        assert not granted(locks)

    in_a_child(child)
    leases[0].release()


def test_a_shared_block_keeps_no_lease_for_a_stack_that_has_gone(locks):
    block, stack = locks.lock("k"), ExitStack()
    stack.enter_context(block)
    moved = stack.pop_all()
    del stack
    locks.try_lock("thrown away")
    until(lambda: granted(locks, "thrown away"), SOON)
    assert not granted(locks)
    del moved
    until(lambda: granted(locks), SOON)


def test_a_waiter_that_is_interrupted_at_any_call_leaves_the_line(locks, steady, prefix):
    def child():
        with locks.try_lock("k"):
            for number in range(150):
                try:  # the interrupt could land in the exit of a `suppress`
                    interrupt_call(number)
                    with locks.lock("k", wait=0.005):
                        pass
                except Stop, RedlockError:
                    pass
                sys.setprofile(None)
            until(lambda: in_line(steady[0], prefix) == 0, SOON)

    in_a_child(child)
