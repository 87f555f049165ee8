"""The lock on healthy nodes."""

import asyncio
import os
import pickle
import random
import subprocess
import sys
import threading
import time

import pytest
from freezegun import freeze_time

import celery_redlock
from celery_redlock import ConfigurationError, LockLost, LockTimeout, Redlock, RedlockError

from ..support.looking import FORK, granted, holders, leftovers, lock_key, scripts_run
from ..support.waiting import throughout, until
from ..support.witness import Witness


def test_a_lease_is_a_key_with_a_ttl_on_every_node_until_it_is_released(locks, nodes, prefix):
    lease = locks.try_lock("k")
    until(lambda: holders(nodes, prefix, "k") == len(nodes))
    assert 0 < nodes[0].client.pttl(lock_key(prefix, "k")) <= 30_000
    assert lease.held
    assert locks.try_lock("k") is None

    lease.release()
    lease.release()

    assert not lease.held
    with pytest.raises(LockLost, match="released"):
        lease.check()
    until(lambda: not any(leftovers(node, prefix) for node in nodes))


def test_a_process_always_sees_its_own_release(locks):
    for _ in range(300):
        with locks.lock("k", wait=0):
            pass


def test_an_acquire_is_one_round_trip(servers, connect):
    (node,) = servers(1)
    locks = connect([node], ttl=600, restart_guard=False)
    until(lambda: granted(locks))
    before = scripts_run(node)
    leases = [locks.try_lock(f"k{n}") for n in range(100)]
    assert all(leases)
    assert scripts_run(node) - before < 150  # sweeps and looks for a guard come by the clock


def test_a_late_release_spares_the_next_holder(locks, nodes, prefix):
    first, locker = locks.try_lock("k"), locks._locker
    first.release()
    with locks.lock("k") as second:
        locker.quorum.ask(locker.locking.release(first._entry.attempt).command)
        assert not granted(locks)
        assert second.held


def test_waiting_too_long_names_the_holder(locks):
    lease = locks.try_lock("k")
    with pytest.raises(LockTimeout, match=f"'k'.*pid {os.getpid()}"), locks.lock("k", wait=0.05):
        pass
    lease.release()
    assert granted(locks)  # the waiter took no turn with it


def test_lock_is_reentrant_in_its_own_thread_only(locks):
    errors = []

    def rival():
        try:
            with locks.lock("k", wait=0):
                pass
        except LockTimeout as error:
            errors.append(error)

    with locks.lock("k") as outer:
        with locks.lock("k", wait=0) as inner, locks.lock(["k", "other"], wait=0) as wider:
            assert inner is outer
            assert wider.keys == ("other",)
        assert outer.held
        assert locks.try_lock("k") is None
        thread = threading.Thread(target=rival)
        thread.start()
        thread.join()
    assert len(errors) == 1
    assert granted(locks)


def test_asyncio_tasks_do_not_enter_each_others_lock(locks):
    async def take():
        with locks.lock("k", wait=0), locks.lock("k", wait=0):
            await asyncio.sleep(0)

    async def main():
        return await asyncio.gather(take(), take(), return_exceptions=True)

    assert [type(outcome) for outcome in asyncio.run(main())] == [type(None), LockTimeout]


def test_threads_and_processes_exclude_each_other(locks, tmp_path):
    witness = Witness(tmp_path)

    def work():
        for _ in range(15):
            with locks.lock("k") as lease:
                witness.note("start", token=lease.token)
                witness.note("end")

    def process():
        random.seed(0)  # owners must differ all the same
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    children = [FORK.Process(target=process) for _ in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join()

    tokens = [start.token for start in witness.events("start")]
    assert len(tokens) == 135
    assert tokens == sorted(set(tokens))
    assert witness.peak() == 1


def test_a_forked_child_neither_enters_nor_releases_its_parents_lock(locks):
    def child():
        lease.release()
        with pytest.raises(LockTimeout), locks.lock("k", wait=0):
            pass
        assert granted(locks, "other")

    with locks.lock("k") as lease:
        process = FORK.Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
        assert not granted(locks)


@pytest.mark.parametrize(
    "patch",
    ["from gevent import monkey; monkey.patch_all()", "import eventlet; eventlet.monkey_patch()"],
)
def test_greenlets_exclude_each_other_on_two_connections_a_node(patch, servers):
    nodes = servers(3)
    program = f"""{patch}
import threading, time
from celery_redlock import Redlock
locks, total = Redlock({[node.url for node in nodes]}, restart_guard=False), [0]
def work():
    with locks.lock("k"), locks.lock("k"):
        seen = total[0]
        time.sleep(0.001)
        total[0] = seen + 1
threads = [threading.Thread(target=work) for _ in range(200)]
for thread in threads: thread.start()
for thread in threads: thread.join()
print(total[0])"""
    before = nodes[0].client.info("stats")["total_connections_received"]
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "200"
    assert nodes[0].client.info("stats")["total_connections_received"] - before <= 2


def test_the_lock_alone_does_not_import_celery_and_releases_before_exit(steady, prefix):
    program = f"""
import sys
from celery_redlock import Redlock
with Redlock("{steady[0].url}", prefix="{prefix}").lock("k"):
    assert "celery" not in sys.modules and "kombu" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert not leftovers(steady[0], prefix)


def test_the_watchdog_outlasts_the_ttl_and_stops_at_release(connect, steady, prefix):
    locks = connect(steady, ttl=2)
    leases = [locks.try_lock(f"k{n}") for n in range(600)]
    throughout(4, lambda: leases[0].held and not granted(locks, "k599"))
    assert all(lease.held for lease in leases)
    for lease in leases:
        lease.release()
    until(lambda: not any(leftovers(node, prefix) for node in steady), 10)
    throughout(0.7, lambda: not leftovers(steady[0], prefix))


def test_the_watchdog_outlives_an_error(connect, steady, monkeypatch):
    locks = connect(steady[:1], ttl=2)
    renew, failures = type(locks._locker.locking).renew, [1, 2]
    monkeypatch.setattr(
        type(locks._locker.locking),
        "renew",
        lambda *args: 1 / (failures.pop() * 0) if failures else renew(*args),
    )
    with locks.lock("k") as lease:
        throughout(2.5, lambda: lease.held)
    assert not failures


def test_frozen_and_jumping_wall_clocks_change_no_lease(connect, steady):
    locks = connect(steady[:3], ttl=2)
    with freeze_time("2001-01-01") as frozen, locks.lock("k") as lease:
        for moment in ("2099-01-01", "1971-01-01", "2001-01-01"):
            frozen.move_to(moment)
            throughout(0.9, lambda: lease.held and not granted(locks))
        with locks.try_lock("other"), pytest.raises(LockTimeout), locks.lock("other", wait=0.05):
            pass
        assert abs(time.time() - 978307200) < 1
    assert granted(locks)


def test_a_frozen_clock_does_not_keep_a_dead_lease_alive(servers, connect):
    (node,) = servers(1)
    locks = connect([node], ttl=1)
    with freeze_time("2001-01-01"):
        lease = locks.try_lock("k")
        node.kill()
        until(lambda: not lease.held, 5)


@pytest.mark.parametrize(
    "key", ["a b", "a\nb", "{x}", "}{", "*", "naïve \U0001f512", "\ud800", "open"]
)
def test_any_text_is_a_key_of_its_own(connect, steady, key):
    locks = connect(steady[:1])
    with locks.lock(key):
        assert not granted(locks, key)
        assert granted(locks, key + " ")
    assert granted(locks, key)


@pytest.mark.parametrize("key", ["", 7, None, b"k", "k" * 1025, [], ["a", 1], ["k"] * 101])
def test_a_bad_key_is_refused_before_any_node_is_asked(key):
    with pytest.raises(ConfigurationError, match="key"):
        Redlock("redis://127.0.0.1:1").lock(key)


def test_errors_share_a_root_and_survive_pickling():
    errors = [getattr(celery_redlock, name) for name in celery_redlock.__all__]
    errors = [kind for kind in errors if isinstance(kind, type) and issubclass(kind, Exception)]
    assert len(errors) == 6
    for kind in errors:
        copy = pickle.loads(pickle.dumps(kind("why")))
        assert (type(copy), str(copy), isinstance(copy, RedlockError)) == (kind, "why", True)
