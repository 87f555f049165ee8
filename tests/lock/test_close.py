"""A process's threads can be seen, and `close()` ends them."""

import signal
import threading
import time

from celery_redlock import Redlock
from celery_redlock._node.dial import Dialer
from celery_redlock.testing.servers import RedisServer

from ..support.looking import granted, holders
from ..support.topologies import PROMPT_SYNC, Sentinel, in_sync
from ..support.waiting import until
from .test_interrupts import in_a_child


def ours():
    return {thread.name for thread in threading.enumerate() if thread.name.startswith("redlock")}


def test_close_ends_every_thread_and_connection_and_the_locks_work_again(servers, prefix):
    (node,) = servers(1)

    def child():
        locks = Redlock(node.url, prefix=prefix, restart_guard=False)
        for _ in range(3):
            threading.Timer(0.05, (first := locks.try_lock("k")).release).start()
            with locks.lock("k", on_lost=print):
                until(lambda: {"redlock io", "redlock leases", "redlock loss monitor"} <= ours())
            locks.close()
            assert not first.held
            assert not holders([node], prefix, "k")
            until(lambda: not ours(), 10)  # well before they would end by themselves
            until(lambda: len(node.client.client_list()) == clients)

    node.client.connection_pool.disconnect()
    clients = 1
    in_a_child(child)


def test_close_ends_no_lease(connect, steady):
    locks, other = connect(steady[:1]), connect(steady[:1])
    with locks.lock("k") as lease:
        other.close()
        assert lease.held
        assert not granted(other)


def test_close_before_any_use_does_nothing():
    Redlock("memory://never-used").close()


def test_close_ends_the_connections_to_sentinels(stack, connect):
    service = Sentinel(stack)
    connect([service], ttl=2).close()
    for sentinel in service.sentinels:
        clients = sentinel.client.client_list
        until(lambda clients=clients: not any("get-master" in c["cmd"] for c in clients()), 5)


def test_close_waits_for_a_proof_that_has_begun(stack, prefix, monkeypatch):
    primary, prove, proving = replicated(stack), Dialer.prove, threading.Event()

    def slowly(*args):
        proving.set()
        time.sleep(0.2)
        return prove(*args)

    def child():
        monkeypatch.setattr(Dialer, "prove", slowly)
        locks = Redlock(primary.url, prefix=prefix, restart_guard=False)
        assert granted(locks)
        proving.wait()
        locks.close()
        until(lambda: not ours(), 10)

    in_a_child(child)


def test_the_threads_end_by_themselves_though_the_node_needs_proofs(stack, prefix):
    primary = replicated(stack)

    def child():
        locks = Redlock(primary.url, prefix=prefix, restart_guard=False, ttl=1)
        for _ in range(2):
            until(lambda: granted(locks))
            until(lambda: not ours(), 10)

    in_a_child(child)


def test_locks_work_when_the_system_refuses_a_thread(steady, prefix, monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    def child():
        monkeypatch.setattr(threading.Thread, "start", refuse)
        signal.alarm(20)
        locks = Redlock(steady[0].url, prefix=prefix, restart_guard=False)
        assert granted(locks)
        locks.close()

    in_a_child(child)


def replicated(stack):
    primary = stack.enter_context(RedisServer(PROMPT_SYNC))
    replica = stack.enter_context(RedisServer(f"replicaof 127.0.0.1 {primary.port}"))
    until(lambda: in_sync(replica) and primary.client.info()["slave0"]["state"] == "online")
    return primary


def test_a_close_in_another_thread_strands_no_request(steady, connect, monkeypatch):
    locks = connect(steady[:1])
    transport = locks._locker.quorum.transport()
    start, paused, closed = transport.start, threading.Event(), threading.Event()

    def start_and_lose_the_cpu():
        start()
        if threading.current_thread() is caller and not paused.is_set():
            paused.set()
            closed.wait(10)

    caller = threading.Thread(target=granted, args=[locks], daemon=True)
    until(lambda: not transport._is_busy())
    monkeypatch.setattr(transport, "start", start_and_lose_the_cpu)
    caller.start()
    assert paused.wait(5)
    locks.close()
    closed.set()
    caller.join(8)  # four node timeouts
    stuck = caller.is_alive()
    start()
    assert not stuck
