"""Waiting in line, limits and several keys, through `Redlock.lock`."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_redlock import ConfigurationError
from celery_redlock._lease import waiters

from ..support.looking import FORK, granted, leftovers, lock_key, scripts_run
from ..support.waiting import until
from ..support.witness import Witness


def in_line(node, prefix, key="k"):
    record = node.client.hget(f"{prefix}:{{v1}}:state", lock_key(prefix, key)) or b""
    return sum(line[:1] in b"wt" for line in record.splitlines())


def wait_and_note(locks, witness, name):
    with locks.lock("k"):
        witness.note("start", name=name)
        time.sleep(0.02)


def test_the_oldest_waiter_goes_first_across_processes(locks, nodes, prefix, tmp_path):
    witness, lease, children = Witness(tmp_path), locks.try_lock("k"), []
    for name in range(4):
        children.append(FORK.Process(target=wait_and_note, args=(locks, witness, name)))
        children[-1].start()
        until(lambda: all(in_line(node, prefix) == len(children) for node in nodes))
    until(lambda: all(len(node.client.pubsub_channels(f"{prefix}:*")) == 4 for node in nodes))
    lease.release()
    for child in children:
        child.join()
    assert [start.name for start in witness.events()] == [0, 1, 2, 3]
    until(lambda: not any(leftovers(node, prefix) for node in nodes))


def test_the_release_wakes_the_waiter_with_no_timer(locks, nodes, prefix, monkeypatch):
    monkeypatch.setattr(waiters, "_REFRESH", 3600)
    lease = locks.try_lock("k")
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(lambda: locks.lock("k", wait=20).__enter__())
        until(lambda: all(in_line(node, prefix) for node in nodes))
        lease.release()
        assert waiter.result(10).held


def test_a_dead_waiter_gets_no_turn(locks, nodes, prefix, tmp_path):
    lease = locks.try_lock("k")
    child = FORK.Process(target=wait_and_note, args=(locks, Witness(tmp_path), 0))
    child.start()
    until(lambda: all(in_line(node, prefix) for node in nodes))
    child.kill()
    child.join()
    until(lambda: not any(node.client.pubsub_channels(f"{prefix}:*") for node in nodes))
    lease.release()
    assert granted(locks)


def test_a_waiter_outlasts_a_holder_that_never_releases(connect, steady, prefix):
    locks = connect(steady[:3], ttl=1)
    child = FORK.Process(target=lambda: locks.try_lock("k"))
    child.start()
    child.join()
    with locks.lock("k", wait=20) as lease:
        assert lease.held


def test_a_waiter_needs_no_permission_for_channels(servers, connect):
    (node,) = servers(1, "user default on nopass ~* resetchannels +@all")
    locks = connect([node])
    threading.Timer(0.2, locks.try_lock("k").release).start()
    with locks.lock("k", wait=20) as lease:
        assert lease.held


@pytest.mark.parametrize("limit", [2, 7])
def test_a_limit_is_reached_and_never_passed_as_a_minority_fails(servers, connect, tmp_path, limit):
    nodes, witness = servers(5), Witness(tmp_path)
    locks = connect(nodes)

    def work(_):
        with locks.lock("k", limit=limit):
            witness.note("start")
            until(lambda: witness.is_open("go"))
            time.sleep(0.002)
            witness.note("end")

    with ThreadPoolExecutor(limit * 2) as pool:
        done = pool.map(work, range(200))
        witness.wait("start", limit)
        nodes[0].kill()
        witness.open("go")
        witness.wait("start", 80)
        nodes[3].kill()
        assert len(list(done)) == 200
    assert witness.peak() == limit


def test_the_hundredth_holder_needs_one_round_trip_like_the_first(servers, connect):
    nodes = servers(3)
    locks = connect(nodes, ttl=600, restart_guard=False)
    until(lambda: granted(locks))
    before = scripts_run(nodes[0])
    leases = [locks.try_lock("k", limit=100) for _ in range(100)]
    assert all(leases)
    assert scripts_run(nodes[0]) - before < 150  # two each would be 200
    assert locks.try_lock("k", limit=100) is None


def test_the_smallest_live_limit_applies(locks):
    wide = locks.try_lock("k", limit=5)
    assert not granted(locks)
    narrow = locks.try_lock("k", limit=2)
    assert narrow.held
    assert not granted(locks, limit=5)
    narrow.release()
    assert granted(locks, limit=5)
    with pytest.raises(ConfigurationError, match="no fencing token"):
        _ = wide.token


def test_several_keys_are_taken_all_or_none(locks):
    with locks.lock("b"):
        assert locks.try_lock(["a", "b"]) is None
        assert granted(locks, "a")
    with locks.lock("a", "b", "a") as lease:
        assert lease.keys == ("a", "b")
        assert not granted(locks, "a")
        assert not granted(locks, "b")


def test_transfers_neither_deadlock_nor_starve_behind_single_keys(locks, tmp_path):
    witness, stop = Witness(tmp_path), threading.Event()

    def hold(*keys):
        with locks.lock(keys, wait=60):
            for event in ("start", "end"):
                for key in keys:
                    witness.note(event, key=key)
                time.sleep(0.002)

    def keep_busy(key):
        while not stop.is_set():
            hold(key)

    with ThreadPoolExecutor(8) as pool:
        busy = [pool.submit(keep_busy, key) for key in "aabb"]
        try:
            list(pool.map(lambda keys: hold(*keys), ["ab", "ba"] * 10))
        finally:
            stop.set()
        for future in busy:
            future.result()
    assert witness.peak(key="a") == witness.peak(key="b") == 1


def test_a_holder_gets_a_free_key_that_a_waiter_for_both_is_keeping(locks):
    line = locks._locker.waiters()
    waiter = waiters.Waiter(locks._locker.target(["a", "b"]), 1)
    waiter.wakes = waiters.PASSED_OVER
    with locks.lock("b"):
        line.enter(waiter, 1)
        until(lambda: not granted(locks, "a"))
        with locks.lock("a", wait=20) as lease:
            assert lease.held
    line.leave(waiter)


def test_a_winner_leaves_the_line_of_a_node_that_refused_it(steady, connect, prefix):
    # Such places piled up on a node that had once lagged, until it was too slow to vote.
    locks, odd_one = connect(steady[:3]), connect(steady[2:3]).try_lock("k")
    lease = locks.try_lock("k")
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(granted_after_waiting, locks)
        until(lambda: in_line(steady[2], prefix))
        lease.release()
        waiter.result(10)
    odd_one.release()
    assert granted(connect(steady[2:3]))


def granted_after_waiting(locks):
    with locks.lock("k"):
        pass
    locks.close()
