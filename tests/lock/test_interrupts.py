"""Exceptions and calls that arrive from signal handlers, in the middle of the library's code."""

import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event, get_ident

import pytest
from celery import Celery

from celery_redlock import LockedTask, LockLost, LockUnavailable, Redlock
from celery_redlock._lease.watchdog import supervisor
from celery_redlock._node.link import Link
from celery_redlock._node.script import pack

from ..support.looking import FORK, granted, holders
from ..support.proxy import Proxy
from ..support.waiting import until
from .test_line import in_line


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
        ledger = locks._locker.leases().ledger
        for n in range(600):
            with suppress(Stop, LockUnavailable):
                job(n)
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert not any(ledger.live())
        assert len(set(ledger._cells.values())) == len(ledger._cells)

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


def test_a_signal_handler_may_lock_and_release_while_its_thread_waits_in_line(
    steady, connect, prefix
):
    locks, rival = connect(steady[:1]), connect(steady[:1], node_timeout=1)

    def child():
        lease = locks.try_lock("k")

        def handler(*_):
            if not in_line(steady[0], prefix):
                return signal.setitimer(signal.ITIMER_REAL, 0.01)
            locks.try_lock("other").release()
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


def test_a_caller_touches_no_link_while_another_waits_for_a_reply(
    steady, connect, stack, prefix, monkeypatch
):
    proxy, users = stack.enter_context(Proxy(steady[0].port)), set()
    locks = connect([proxy], ttl=900, node_timeout=300)
    proxy.replies.clear()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(locks.try_lock, "first")
        until(lambda: holders(steady[:1], prefix, "first"))
        for name in ("add", "flush", "receive"):
            real = getattr(Link, name)
            monkeypatch.setattr(Link, name, lambda *a, f=real: users.add(get_ident()) or f(*a))
        second = pool.submit(lambda: (locks.try_lock("second"), get_ident()))
        until(lambda: holders(steady[:1], prefix, "second"))
        proxy.heal()
        lease, thread = second.result()
        assert lease.held
        assert first.result().held
    assert users
    assert thread not in users


def test_a_signal_handler_that_takes_its_time_holds_up_no_other_thread(steady, connect, stack):
    locks = connect([stack.enter_context(Proxy(steady[0].port, 0.02))])

    def child():
        def handler(*_):
            assert pool.submit(granted, locks, "other").result(30)
            handled.set()

        handled = Event()
        signal.signal(signal.SIGALRM, handler)
        with ThreadPoolExecutor() as pool:
            assert granted(locks)
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            until(lambda: granted(locks) and handled.is_set())

    in_a_child(child)


@pytest.mark.parametrize("key", ["free", "k"])
def test_a_signal_handler_that_would_wait_for_its_own_thread_is_told(
    steady, connect, monkeypatch, key
):
    locks = connect(steady[:1])

    def child():
        main, write, told = get_ident(), Link._write, []

        def handle_a_signal(link, data):
            if get_ident() == main and not told:
                with pytest.raises(LockUnavailable, match="signal handler"), locks.lock(key):
                    pass
                told.append(True)
            return write(link, data)

        with locks.try_lock("k"):
            monkeypatch.setattr(Link, "_write", handle_a_signal)
            until(lambda: granted(locks, "other") and told)
        assert granted(locks, key)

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
        leases, write = [locks.try_lock(key) for key in "ab"], Link._write

        def finalizing(link, command):
            if leases:
                leases.pop().release()
            return write(link, command)

        monkeypatch.setattr(Link, "_write", finalizing)
        assert granted(locks, "other")
        until(lambda: not leases)
        until(lambda: granted(locks, ["a", "b"]), 10)

    in_a_child(child)
