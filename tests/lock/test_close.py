"""A process's threads can be seen, and `close()` ends them."""

import threading

from celery_redlock import Redlock

from ..support.looking import granted, holders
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
