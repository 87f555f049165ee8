"""Exceptions and calls that arrive from signal handlers, in the middle of the library's code."""

import dis
import inspect
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Timer, get_ident

import pytest
from celery import Celery

from celery_redlock import LockedTask, LockLost, LockTimeout, LockUnavailable, Redlock
from celery_redlock._lease import locker, room, waiting
from celery_redlock._lease.room import Waiter
from celery_redlock._lease.watchdog import keeper, supervisor
from celery_redlock._node import fanout, poller, wiring
from celery_redlock._node.link import Link
from celery_redlock._node.request import Request
from celery_redlock._node.script import pack
from celery_redlock._quorum.line import Line

from ..support.looking import FORK, granted
from ..support.waiting import until


class Stop(Exception):
    pass


def stop(*_):
    raise Stop


def in_a_child(function):
    process = FORK.Process(target=function)
    process.start()
    process.join(90)
    process.kill()
    assert process.exitcode == 0


def test_a_time_limit_at_any_moment_of_a_body_leaves_no_lease_and_a_sound_ledger(
    steady, prefix, tmp_path
):
    app = Celery(set_as_current=False, broker=steady[0].url)
    app.conf.redlock_prefix = prefix
    locks, dice = Redlock.for_app(app), random.Random(0)

    @app.task(base=LockedTask, shared=False)
    def job(n):
        signal.setitimer(signal.ITIMER_REAL, dice.uniform(0.0001, 0.001))
        for _ in range(200):  # bounded, since a finalizer can swallow the exception
            with locks.lock(f"k{n}", wait=0):
                pass
        signal.setitimer(signal.ITIMER_REAL, 0)

    def child():
        signal.signal(signal.SIGALRM, stop)
        supervisor.folder = tmp_path  # for the ledger that a worker has
        ledger = locks._locker.keeper.ledger()
        for n in range(1500):
            with suppress(Stop, LockUnavailable):
                job(n)
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert not any(ledger.live())
        assert all(len(set(cells)) == len(cells) for cells in ledger._free.values())

    in_a_child(child)


def test_a_signal_handler_may_release(steady, connect):
    locks = connect(steady[:1])

    def child():
        leases = [locks.try_lock(f"k{n}") for n in range(200)]

        def release_one(*_):
            leases.pop().release()
            signal.setitimer(signal.ITIMER_REAL, 0.001 * bool(leases))

        signal.signal(signal.SIGALRM, release_one)
        os.kill(os.getpid(), signal.SIGALRM)
        while leases:
            granted(locks, "busy")
        until(lambda: all(granted(locks, f"k{n}") for n in range(200)))

    in_a_child(child)


def test_a_signal_handler_may_lock_and_release_while_its_thread_waits_in_line(steady, connect):
    locks, rival = connect(steady[:1]), connect(steady[:1], node_timeout=1)

    def child():
        lease, mutex = locks.try_lock("k"), locks._locker.quorum.fanout.wiring.mutex

        def as_another_thread_writes(action):
            mutex.acquire()
            Timer(0.1, mutex.release).start()
            return action()

        def handler(_, frame):
            if frame.f_code.co_filename != poller.__file__ or not locks._locker.room._present:
                return signal.setitimer(signal.ITIMER_REAL, 0.01)
            other = as_another_thread_writes(lambda: locks.try_lock("other"))
            as_another_thread_writes(other.release)
            assert granted(rival, "other")
            return lease.release()

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        with locks.lock("k", wait=60):
            assert not lease.held

    in_a_child(child)


def test_a_block_that_outlasts_the_one_it_entered_is_told(steady, connect):
    locks = connect(steady[:1])
    outer, inner = locks.lock("k"), locks.lock("k")
    outer.__enter__()
    inner.__enter__()
    outer.__exit__(None, None, None)
    with pytest.raises(LockLost, match="released"):
        inner.__exit__(None, None, None)


def test_eventlet_survives_a_greenlet_that_hogs_while_another_reads(servers):
    (node,) = servers(1)
    program = f"""
import eventlet; eventlet.monkey_patch()
import os, signal, time
from celery_redlock import Redlock
locks = Redlock("{node.url}", restart_guard=False, node_timeout=10)
locks.try_lock("warm")
os.kill({node.client.info()["process_id"]}, signal.SIGSTOP)
reader = eventlet.spawn(locks.try_lock, "a")
eventlet.sleep(0.01)
eventlet.patcher.original("time").sleep(1.2)
os.kill({node.client.info()["process_id"]}, signal.SIGCONT)
assert locks.try_lock("b") and reader.wait()"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_eventlet_does_not_wake_a_holder_for_a_reply_that_it_has_no_more_use_for(steady, prefix):
    program = f"""
import eventlet; eventlet.monkey_patch()
import time
from celery_redlock import Redlock
locks = Redlock({[node.url for node in steady[:3]]}, prefix="{prefix}")
hog = eventlet.patcher.original("time").sleep
for _ in range(20):
    eventlet.spawn(hog, 0.005)  # so that all replies are there when the hub next looks
    with locks.lock("k"):
        began = time.monotonic()
        time.sleep(0.02)
        assert time.monotonic() - began > 0.015"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_an_interrupt_while_it_wakes_another_waiter_blocks_nobody(steady, connect, monkeypatch):
    locks, rival, main = connect(steady[:1]), connect(steady[:1], node_timeout=1), get_ident()
    ours, theirs, compare = locks.try_lock("ours"), locks.try_lock("theirs"), Waiter.__lt__

    def interrupted(*waiters):
        if get_ident() == main and sys._getframe(1).f_code.co_name == "_remove":
            monkeypatch.undo()
            raise Stop
        return compare(*waiters)

    def wait_behind_the_reader():
        until(lambda: locks._locker.room.has_queue(ours.target.keys[0]))
        Timer(0.3, theirs.release).start()
        with locks.lock("theirs"):
            pass

    monkeypatch.setattr(Waiter, "__lt__", interrupted)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(wait_behind_the_reader)
        with suppress(Stop, LockTimeout), locks.lock("ours", wait=3):
            pass
        other.result(30)
    assert not locks._locker.room._queues
    until(lambda: granted(rival, "theirs"))


@pytest.mark.parametrize(
    "step", [(Request, "rouse"), (fanout.Fanout, "_wake")], ids=["rouse", "wake"]
)
def test_nor_does_one_that_lands_just_before_the_other_is_woken(steady, connect, monkeypatch, step):
    locks, real = connect(steady[:1]), getattr(*step)
    ours, theirs, waiters = locks.try_lock("ours"), locks.try_lock("theirs"), locks._locker.room
    ears, hit = waiters._line._ears, []

    def interrupted(*args):
        if args[-1].done and not args[-1].command and not hit:
            hit.append(True)
            raise Stop
        return real(*args)

    def wait_behind_the_reader():
        until(lambda: waiters.has_queue(ours.target.keys[0]) and ears._reader in ears._waiting)
        Timer(0.3, theirs.release).start()
        with locks.lock("theirs", wait=60):
            pass

    monkeypatch.setattr(*step, interrupted)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(wait_behind_the_reader)
        with suppress(Stop, LockTimeout), locks.lock("ours", wait=3):
            pass
        other.result(20)
    assert hit


@pytest.mark.parametrize("key", ["free", "k"])
def test_a_signal_handler_that_would_wait_for_its_own_thread_is_told(
    steady, connect, monkeypatch, key
):
    locks = connect(steady[:1])

    def child():
        main, write, told = get_ident(), Link.write, []

        def handle_a_signal(link, command):
            if get_ident() == main:
                monkeypatch.undo()
                with pytest.raises(LockUnavailable, match="signal handler"), locks.lock(key):
                    pass
                told.append(True)
            return write(link, command)

        def about_to_join(line, items):
            monkeypatch.undo()
            monkeypatch.setattr(Link, "write", handle_a_signal)
            line.join(items)
            Timer(0, lease.release).start()

        lease = locks.try_lock("k")
        with pytest.raises(LockTimeout), locks.lock("k", wait=0.1):
            pass
        monkeypatch.setattr(Line, "join", about_to_join)
        with locks.lock("k"):
            assert told

    in_a_child(child)


def test_the_callers_own_timeout_error_ends_its_wait(steady, connect):
    locks = connect(steady[:1])

    def give_up(*_):
        raise TimeoutError

    def child():
        with locks.try_lock("k"):
            signal.signal(signal.SIGALRM, give_up)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            with pytest.raises(TimeoutError), locks.lock("k", wait=10):
                pass

    in_a_child(child)


def test_an_interrupt_while_a_command_is_packed_is_no_crash():
    def child():
        signal.signal(signal.SIGALRM, stop)
        for _ in range(500):
            with suppress(Stop):
                signal.setitimer(signal.ITIMER_REAL, 0.0001)
                for _ in range(100):
                    pack((b"ECHO", *range(50)))
                signal.setitimer(signal.ITIMER_REAL, 0)

    in_a_child(child)


def test_a_finalizer_may_release_while_an_earlier_ones_release_is_written(
    steady, connect, monkeypatch
):
    locks = connect(steady[:1])

    def child():
        leases, write = [locks.try_lock(key) for key in "ab"], Link.write

        def finalizing(link, command):
            if leases:
                leases.pop().release()
            return write(link, command)

        monkeypatch.setattr(Link, "write", finalizing)
        locks._locker.quorum.fanout.tell(pack((b"PING",)))
        until(lambda: not leases)
        until(lambda: granted(locks, ["a", "b"]), 10)

    in_a_child(child)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the compiler has such holes from 3.12 on")
@pytest.mark.parametrize("module", [fanout, wiring, room, waiting, locker, keeper])
def test_no_loop_lets_an_interrupt_past_a_with_or_a_try(module):
    # A loop's conditional jump back, where signals are handled, can lack the exception handler
    # of the block around it. A mutex then stays locked for ever.
    def holes(code):
        bytecode = dis.Bytecode(code)
        covered = {at for each in bytecode.exception_entries for at in range(each.start, each.end)}
        for step in bytecode:
            if step.opname == "JUMP_BACKWARD" and step.argval in covered:
                if step.offset not in covered and code.co_name != "<genexpr>":
                    yield f"{code.co_name}:{step.positions.lineno}"
        for inner in filter(inspect.iscode, code.co_consts):
            yield from holes(inner)

    assert list(holes(compile(inspect.getsource(module), "", "exec"))) == []
