"""Promise 13, and limits, readers and pauses, outside tasks."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from celery_redlock import ConfigurationError, Limit, LockTimeout, Rate, Redlock, Shared
from celery_redlock._base.clock import now
from celery_redlock._base.rules import starts
from celery_redlock.inspect import Inspector

from ..support.looking import FORK, granted, leftovers, scripts_run
from ..support.waiting import throughout, until
from ..support.witness import Witness, most_in_a_window


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("100/m", (100, 60)),
        (" 100 / Minute ", (100, 60)),
        ("5 per 10 seconds", (5, 10)),
        ("100000/day", (100_000, 86_400)),
        ("7", (7, 1)),
        (0.5, (1, 2)),
        ("2.5/s", (2, 0.8)),
        ((3, "2h"), (3, 7200)),
    ],
)
def test_rates_are_read_as_people_type_them(typed, meant):
    assert starts(typed) == meant


@pytest.mark.parametrize(
    "rate", ["", "fast", "0/s", "-1/s", "5/fortnight", "5/", (5, 0), None, True]
)
def test_a_bad_rate_is_refused_where_it_is_written(rate):
    with pytest.raises(ConfigurationError, match="A rate must be like"):
        Rate("k", rate)


@pytest.mark.parametrize("limit", [0, 1.5, "many", None, 1001])
def test_so_is_a_bad_limit(limit):
    with pytest.raises(ConfigurationError, match="A limit must be"):
        Limit("k", limit)


def test_only_a_task_has_arguments_for_a_callable():
    with pytest.raises(ConfigurationError, match="callable"):
        Redlock("memory://").lock(Limit("k", lambda: 2))


def test_a_rate_is_kept_by_a_crowd_as_a_minority_fails(servers, connect):
    nodes = servers(3)
    locks, moments = connect(nodes), []

    def start(number):
        with locks.lock(Rate("k", (10, 0.5))):
            moments.append(now())
        if number == 12:
            nodes[0].kill()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(start, range(45)))
    assert most_in_a_window(moments, 0.4) == 10


def test_a_rate_is_exact_though_each_start_reaches_another_majority(
    servers, connect, prefix, stack
):
    from ..support.proxy import Proxy

    nodes = servers(3)
    connect(nodes)
    views = []
    for blind in range(3):
        proxies = [stack.enter_context(Proxy(node.port)) for node in nodes]
        proxies[blind].refusing = True
        views.append(Redlock([proxy.url for proxy in proxies], prefix=prefix, restart_guard=False))
    # A counter on each node would admit 9.
    assert sum(granted(views[n % 3], Rate("k", "6/h")) for n in range(15)) == 6


def test_a_call_that_one_rule_refuses_spends_no_other(locks):
    rules = [Rate("api", "2/h"), Limit("pool", 2), "k"]
    with locks.try_lock("k"):
        assert not any(granted(locks, rules) for _ in range(5))
    assert [granted(locks, rules) for _ in range(3)] == [True, True, False]
    assert granted(locks, ["k", "pool"])


def test_two_rates_on_one_key_both_hold_and_are_shown(locks):
    rules = [Rate("k", "3/h"), Rate("k", "5/d")]
    assert sum(granted(locks, rules) for _ in range(5)) == 3
    hourly, daily = Inspector(locks).key("k").rates
    assert (hourly.used, hourly.count, daily.used, daily.count, daily.opens_in) == (3, 3, 3, 5, 0)
    assert 3600 < hourly.opens_in < 3700


def test_a_rates_record_stays_small_and_then_goes(connect, steady, prefix):
    locks = connect(steady[:1], ttl=1)
    for _ in range(1500):
        locks.try_lock(Rate("k", (100_000, 1))).release()
        record = steady[0].client.hget(f"{prefix}:{{v1}}:state", f"{prefix}:{{v1}}:rate:k@1000")
        assert len(record) < 6000
    with locks.lock("keeps the sweep going"):
        until(lambda: not [name for name in leftovers(steady[0], prefix) if "rate" in name])


def test_coroutines_wait_for_a_rate_oldest_first(connect, steady):
    locks, order = connect(steady[:3]), []

    async def start(number):
        async with locks.lock(Rate("k", "20/s"), Rate("k", (1, 0.05))):
            order.append(number)

    async def main():
        tasks = []
        locks.pause("k")
        for number in range(6):
            tasks.append(asyncio.create_task(start(number)))
            await asyncio.sleep(0.01)
        locks.resume("k")
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert sorted(order) == list(range(6))
    assert order[-1] > order[0]


def test_a_waiter_for_a_rate_keeps_no_other_key_from_anyone(locks):
    assert granted(locks, Rate("api", "1/h"))

    def wait():
        with pytest.raises(LockTimeout), locks.lock("k", Rate("api", "1/h"), wait=1):
            pass

    thread = threading.Thread(target=wait)
    thread.start()
    throughout(0.8, lambda: granted(locks, "k"))
    thread.join()


def test_readers_have_no_cap_and_exclude_every_other_holder(connect, steady):
    locks = connect(steady[:1])
    with ExitStack() as stack:
        for _ in range(1005):
            stack.enter_context(locks.try_lock(Shared("k")))
        assert not granted(locks, "k")
        assert not granted(locks, Limit("k", 1000))
    with locks.lock(Limit("k", 5)):
        assert not granted(locks, Shared("k"))


def test_neither_readers_nor_writers_starve_the_others(locks, tmp_path):
    witness, stop = Witness(tmp_path), threading.Event()

    def stream(key, kind):
        while not stop.is_set():
            with locks.lock(key):
                witness.note("start", kind=kind)
                stop.wait(0.005)
                witness.note("end", kind=kind)

    with ThreadPoolExecutor(6) as pool:
        runs = [pool.submit(stream, *each) for each in [(Shared("k"), "r")] * 4 + [("k", "w")] * 2]
        try:
            witness.wait("start", 30, kind="w")
            witness.wait("start", 30, kind="r")
        finally:
            stop.set()
    assert [run.result() for run in runs] == [None] * 6
    inside = []
    for event in witness.events():
        (inside.append if event.event == "start" else inside.remove)(event.kind)
        assert inside == ["w"] or "w" not in inside


def test_a_waiting_writer_holds_back_new_readers(locks):
    def write():
        with locks.lock("k", wait=30):
            return True

    with ThreadPoolExecutor() as pool:
        with locks.try_lock(Shared("k")):
            assert granted(locks, Shared("k"))
            writer = pool.submit(write)
            until(lambda: not granted(locks, Shared("k")))
        assert writer.result()


def test_a_reader_cannot_ask_to_write_but_a_writer_may_read(locks):
    with locks.lock(Shared("k")) as lease:
        with pytest.raises(ConfigurationError, match="as a reader"), locks.lock("k"):
            pass
        with pytest.raises(ConfigurationError, match="no fencing token"):
            _ = lease.token
    with locks.lock("k") as outer, locks.lock(Shared("k"), wait=0) as inner:
        assert inner is outer


@pytest.mark.parametrize("key", ["k", Limit("k", 5), Shared("k"), Rate("k", "100/s")], ids=repr)
def test_a_pause_stops_every_rule_and_no_holder(connect, steady, key):
    locks = connect(steady[:3], ttl=2)
    with locks.lock(key) as lease:
        locks.pause("k")
        deadline = now() + 0.8
        until(lambda: now() > deadline)
        assert lease.held
    assert not granted(locks, key)
    assert Inspector(locks).key("k").pause.left is None
    assert (locks.resume("k"), locks.resume("k")) == (True, False)
    assert granted(locks, key)
    began = now()
    locks.pause("k", "300ms")
    locks.pause("k", 0.001)
    with locks.lock(key, wait=30):
        assert now() - began > 0.29


def test_the_memory_node_has_all_three_rules(prefix):
    locks = Redlock("memory://", prefix=prefix)
    rules = [Limit("a", 2), Shared("b"), Rate("c", "3/h")]
    leases = [locks.try_lock(rules) for _ in range(3)]
    assert [bool(lease) for lease in leases] == [True, True, False]
    leases[0].release()
    assert [granted(locks, each) for each in ("b", rules, rules)] == [False, True, False]
    leases[1].release()


def test_a_crowd_on_a_quorum_wastes_none_of_a_rate(connect, steady):
    locks = connect(steady[:3])

    def rush(counts):
        counts.put(sum(granted(locks, Rate("k", "100/h")) for _ in range(40)))

    counts = FORK.SimpleQueue()
    crowd = [FORK.Process(target=rush, args=[counts]) for _ in range(6)]
    for process in crowd:
        process.start()
    total = sum(counts.get() for _ in crowd)
    for process in crowd:
        process.join()
    assert 95 <= total + sum(granted(locks, Rate("k", "100/h")) for _ in range(100)) <= 100


def test_a_waiter_whose_turn_meets_a_pause_rests(connect, servers):
    (node,) = servers(1)
    locks = connect([node])

    def start():
        with locks.lock(Rate("k", (1, 0.1))):
            pass

    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(start) for _ in range(4)]
        state, key = (
            f"{locks._locker.settings.prefix}:{{v1}}:{end}" for end in ("state", "rate:k@100")
        )
        locks.pause("k")
        record = until(
            lambda: b"\nw " in (b"\n" + (text := node.client.hget(state, key) or b"")) and text
        )
        node.client.hset(state, key, (b"\n" + record).replace(b"\nw ", b"\nt ", 1)[1:])
        before = scripts_run(node)
        throughout(1.5, lambda: scripts_run(node) - before < 100)
        locks.resume("k")
    assert [run.result() for run in runs] == [None] * 4


def test_a_block_that_adds_only_a_rate_has_the_outer_token(locks):
    with locks.lock("k") as outer, locks.lock("k", Rate("api", "5/s")) as inner:
        assert inner.token == outer.token
