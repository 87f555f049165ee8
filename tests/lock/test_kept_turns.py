"""A waiter that keeps turns never holds up for good those that it waits for."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from celery_redlock import Redlock
from celery_redlock._lease import waiters
from celery_redlock.inspect import Inspector

from ..support.looking import await_guards, lock_key
from ..support.proxy import Proxy
from ..support.waiting import until


@pytest.fixture
def wait_for(stack):
    """Start a caller who waits for some keys, perhaps inside a lock that nobody else wants."""
    pool = stack.enter_context(ThreadPoolExecutor(3))

    def run(locks, own_key, keys, together=None):
        with locks.lock(own_key) if own_key else nullcontext():
            if together:
                together.wait()
            with locks.lock(keys, wait=30):
                return True

    return lambda *terms: pool.submit(run, *terms)


@pytest.fixture
def rows(prefix):
    """Give the kinds of a key's rows, as in `records.lua`."""

    def rows(node, key):
        record = node.client.hget(f"{prefix}:{{v1}}:state", lock_key(prefix, key)) or b""
        return "".join(sorted(line[0] for line in record.decode().splitlines()))

    return rows


@pytest.mark.parametrize("waiter_holds", [None, "c"])
def test_a_holder_gets_a_free_key_from_one_who_waits_for_it(
    steady, connect, wait_for, rows, waiter_holds
):
    locks = connect([node := steady[0]])
    a, b = locks.try_lock("a"), locks.try_lock("b")
    both = wait_for(locks, waiter_holds, ["a", "b"])
    until(lambda: rows(node, "a") == "hw")
    a.release()
    until(lambda: rows(node, "b") == "hw")
    with until(lambda: locks.try_lock("a")):
        b.release()
        until(lambda: rows(node, "b") == "t" and rows(node, "a") == "hw")
        with locks.lock("b", wait=15):
            assert not both.done()
    assert both.result()


def test_opposite_transfers_inside_other_locks_do_not_deadlock(
    steady, connect, wait_for, rows, monkeypatch
):
    monkeypatch.setattr(waiters, "PASSED_OVER", 0)
    monkeypatch.setattr(waiters, "KEEPS_FOR", 600)  # age alone must settle it
    locks = connect([node := steady[0]])
    leases, calls = [locks.try_lock(key) for key in "ab"], []
    for own in "12":
        calls.append(wait_for(locks, own, ["a", "b"]))
        until(lambda: rows(node, "a") == rows(node, "b") == "h" + "w" * len(calls))
    assert all(0 < Inspector(locks).key(key).longest_wait < 60 for key in "ab")
    # They reached the two lines in opposite orders.
    field = locks._locker.quorum.state_key, locks._locker.quorum.key("lock", "b")
    node.client.eval(SWAP, 1, *field)
    for lease in leases:
        lease.release()
    assert all(call.result() for call in calls)


SWAP = """
local record = redis.call('HGET', KEYS[1], ARGV[1])
local holder, first, second = string.match(record, '(.-\\n)(.-\\n)(.*)')
redis.call('HSET', KEYS[1], ARGV[1], holder .. second .. first)
"""


def test_nodes_that_gave_such_callers_different_turns_come_to_agree(
    steady, stack, connect, prefix, wait_for, rows
):
    nodes, together = steady[:3], threading.Barrier(3)
    lease = connect(nodes).try_lock("k")
    far = [stack.enter_context(Proxy(node.port, delay=0.06)) for node in nodes]
    urls = [[(nodes if n == near else far)[n].url for n in range(3)] for near in range(3)]
    clients = [await_guards(Redlock(each, prefix=prefix)) for each in urls]
    calls = [wait_for(locks, f"job:{n}", "k", together) for n, locks in enumerate(clients)]
    until(lambda: all(node.client.pubsub_channels(f"{prefix}*")[2:] for node in nodes))
    until(lambda: all(rows(node, "k") == "hwww" for node in nodes))
    lease.release()
    assert all(call.result() for call in calls)
