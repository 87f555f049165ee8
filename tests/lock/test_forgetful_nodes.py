"""Promises 7 and 8: restarts, flushes and eviction cause no overlap, and tokens only rise."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_redlock import ConfigurationError, LockUnavailable, Redlock
from celery_redlock._lease.watchdog import ledger

from ..support.looking import granted, holders, leftovers, lock_key, scripts_run
from ..support.proxy import Proxy
from ..support.waiting import throughout, until


@pytest.mark.parametrize(("guard", "overlap"), [(True, False), (False, True)])
def test_the_guard_covers_a_restart_that_the_holder_cannot_see(
    servers, connect, stack, guard, overlap
):
    (node,) = servers(1)
    proxy = stack.enter_context(Proxy(node.port))
    settings = {"ttl": 2, "restart_guard": guard}
    rival, lease = connect([node], **settings), connect([proxy], **settings).try_lock("k")
    proxy.refusing = True
    node.restart()
    until(lambda: granted(rival))
    assert lease.held == overlap


@pytest.mark.parametrize("count", [1, 3])
def test_a_quick_restart_of_every_node_interrupts_nobody(servers, connect, prefix, count):
    nodes = servers(count)
    locks = connect(nodes)
    with locks.lock("k") as lease:
        for node in nodes:
            node.restart()
        until(lambda: holders(nodes, prefix, "k") == count, 4)  # sooner than the next renewal
        until(lambda: granted(locks, "other"))
        assert not granted(locks)
        assert lease.held


def test_a_flush_counts_as_a_restart(servers, connect):
    (node,) = servers(1)
    locks = connect([node], restart_guard=4)
    lease = locks.try_lock("k")
    node.client.flushall()
    with pytest.raises(LockUnavailable, match="restart guard"):
        locks.try_lock("other")
    until(lambda: granted(locks, "other"))
    assert not granted(locks)
    assert lease.held


def test_a_flush_that_only_a_rival_has_met_causes_no_overlap(servers, connect, stack):
    (node,) = servers(1)
    # With this TTL, no renewal falls due by itself.
    rival = connect([node], ttl=600)
    lease = connect([stack.enter_context(Proxy(node.port))], ttl=600).try_lock("k")
    throughout(0.5, lambda: lease.held)  # the first renewal is over
    node.client.flushall()
    until(lambda: granted(rival, "other"))
    assert not granted(rival)
    assert lease.held


def stall_next_grant(monkeypatch, meanwhile):
    """Call `meanwhile(entry)` after the nodes have granted, and before the ledger knows."""
    grant = ledger.Entry.grant

    def grant_late(entry, *deadlines):
        monkeypatch.undo()
        meanwhile(entry)
        grant(entry, *deadlines)

    monkeypatch.setattr(ledger.Entry, "grant", grant_late)


def test_a_restart_between_a_grant_and_its_record_causes_no_overlap(servers, connect, monkeypatch):
    (node,) = servers(1)
    locks = connect([node], ttl=600)

    def meanwhile(entry):
        node.restart()
        until(lambda: scripts_run(node))  # the greeting
        throughout(0.4, lambda: not entry.live)  # the renewal that it sets off finds no lease

    stall_next_grant(monkeypatch, meanwhile)
    lease = locks.try_lock("k")
    until(lambda: granted(locks, "other"))
    assert not granted(locks)
    assert lease.held


@pytest.mark.parametrize("restart", [True, False])
def test_a_caller_that_stalls_for_a_whole_guard_checks_its_grant(
    servers, connect, monkeypatch, restart
):
    (node,) = servers(1)
    locks, rivals = connect([node], ttl=600), []

    def meanwhile(entry):
        if restart:
            node.restart()
        throughout(2, lambda: not entry.live)
        rivals.append(locks.try_lock("k"))

    stall_next_grant(monkeypatch, meanwhile)
    lease = locks.try_lock("k")
    assert (bool(lease), bool(*rivals)) == (not restart, restart)
    assert (lease or rivals[0]).held


def test_a_stalled_caller_does_not_take_the_place_of_a_later_holder(servers, connect, monkeypatch):
    (node,) = servers(1)
    locks, rivals = connect([node], ttl=600), []

    def meanwhile(entry):
        node.restart()
        rivals.append(until(lambda: granted(locks, "other") and locks.try_lock("k")))
        node.client.flushall()

    stall_next_grant(monkeypatch, meanwhile)
    assert not (granted(locks) and rivals[0].held)


def test_a_hung_node_does_not_delay_the_news_of_a_guard(servers, connect):
    nodes = servers(3)
    locker = connect(nodes, ttl=600, node_timeout=200)._locker
    assert not locker.quorum.run(locker.locking.is_guarded(600))
    nodes[0].freeze()
    nodes[1].client.flushall()
    with ThreadPoolExecutor() as pool:
        try:
            assert pool.submit(locker.quorum.run, locker.locking.is_guarded(600)).result(30)
        finally:
            nodes[0].thaw()


@pytest.mark.parametrize("limit", [1, 2])
def test_a_snapshot_of_an_earlier_holder_costs_the_present_one_nothing(
    servers, connect, prefix, limit
):
    (node,) = servers(1)
    locks = connect([node], ttl=600)
    kept = [locks.try_lock("k", limit=limit) for _ in range(limit - 1)]
    with locks.lock("k", limit=limit):
        node.client.save()
    kept.append(locks.try_lock("k", limit=limit))
    node.restart()
    until(lambda: granted(locks, "other"))
    assert not granted(locks, limit=limit)
    assert all(lease.held for lease in kept)
    for lease in kept:
        lease.release()
    assert not leftovers(node, prefix)


def test_nor_does_one_of_a_holder_with_another_limit(servers, connect):
    (node,) = servers(1)
    locks = connect([node], ttl=600)
    earlier = [locks.try_lock("k", limit=3) for _ in range(3)]
    node.client.save()
    for lease in earlier:
        lease.release()
    lease = locks.try_lock("k")
    node.restart()
    until(lambda: granted(locks, "other"))
    assert lease.held


def test_nor_when_another_node_hangs(servers, connect, prefix):
    nodes = servers(3)
    locks = connect(nodes, ttl=600, node_timeout=10)
    with locks.lock("k"):
        until(lambda: holders(nodes, prefix, "k") == 3)
        nodes[1].client.save()
    lease = locks.try_lock("k")
    nodes[0].freeze()
    nodes[1].restart()
    until(lambda: nodes[1].client.get(lock_key(prefix, "k")) == lease._entry.attempt.owner, 8)
    assert lease.held


def test_a_holder_whose_key_was_flushed_and_used_is_told(servers, connect, stack, prefix):
    (node,) = servers(1)
    proxy = stack.enter_context(Proxy(node.port))
    lease = connect([proxy], ttl=6, restart_guard=False).try_lock("k")
    proxy.silence()
    node.client.flushall()
    assert granted(connect([node], ttl=6, restart_guard=False))
    proxy.heal()
    until(lambda: not lease.held)


def test_first_use_of_a_long_running_redis_has_no_delay(steady, prefix):
    until(lambda: steady[0].client.info()["uptime_in_seconds"] > 6)
    assert Redlock(steady[0].url, prefix=prefix, ttl=5, restart_guard=5).try_lock("k")


def test_try_lock_sits_out_the_short_guard_of_a_fresh_local_redis(servers):
    assert Redlock(servers(1)[0].url).try_lock("k")


def test_one_log_line_says_why_and_how_long_the_guard_holds(servers, caplog, prefix):
    with Redlock(servers(1)[0].url, restart_guard=3).lock("k"):
        (line,) = (message for message in caplog.messages if "restart guard" in message)
    assert " s: 1 of 1 lock nodes restarted" in line


@pytest.mark.parametrize("record_kept", [True, False])
def test_the_record_covers_an_evicted_lock_key(servers, connect, prefix, record_kept):
    (node,) = servers(1, "maxmemory 4mb", "maxmemory-policy volatile-ttl")
    locks = connect([node], ttl=600)
    lease = locks.try_lock("k")

    def evicted():
        node.client.set(f"filler{node.client.incr('n')}", "x" * 100_000, ex=9000)
        return not node.client.exists(lock_key(prefix, "k"))

    until(evicted)
    node.client.config_set("maxmemory", 0)
    if not record_kept:
        node.client.hdel(f"{prefix}:{{v1}}:state", lock_key(prefix, "k"))
    assert granted(locks) != record_kept
    assert lease.held


def test_renewal_puts_an_evicted_lock_key_back(steady, connect, prefix):
    with connect(steady[:1], ttl=2).lock("k") as lease:
        steady[0].client.delete(lock_key(prefix, "k"))
        until(lambda: holders(steady[:1], prefix, "k"))
        throughout(0.5, lambda: lease.held)


def test_a_node_that_may_evict_anything_is_refused(servers):
    (node,) = servers(1, "maxmemory 64mb", "maxmemory-policy allkeys-lru")
    with pytest.raises(ConfigurationError, match=r"allkeys-lru.*noeviction"):
        Redlock(node.url).try_lock("k")


def test_tokens_rise_across_changing_majorities_and_restarts(servers, connect, prefix):
    nodes = servers(3)
    locks, tokens = connect(nodes, ttl=1), []
    # One node's counter is far ahead of every clock, so only confirmation can spread it.
    nodes[0].client.hset(f"{prefix}:{{v1}}:state", "fence", 4 * 10**15)
    for down in (2, 0, 1, 2):
        nodes[down].kill()
        with locks.lock("k") as lease:
            tokens.append(lease.token)
            assert lease.token == tokens[-1]
        nodes[down].start()
    assert 4 * 10**15 < tokens[0] < tokens[1] < tokens[2] < tokens[3]


def test_a_node_under_the_guard_draws_no_token(servers, connect):
    nodes = servers(3)
    locks = connect(nodes, restart_guard=False)
    lease = locks.try_lock("k")
    nodes[0].kill()
    state = locks._locker.settings.state_key
    nodes[1].client.hset(state, "open", (nodes[1].client.time()[0] + 600) * 1000)
    assert not locks._locker.quorum.run(lease._draw_token())
    nodes[1].client.hset(state, "open", 0)
    assert lease.token


def test_tokens_rise_though_the_only_node_forgets_everything(servers, connect):
    (node,) = servers(1)
    locks, tokens = connect([node], ttl=1), []
    for _ in range(2):
        with locks.lock("k") as lease:
            tokens.append(lease.token)
        node.restart()
    assert tokens[0] < tokens[1]


def test_a_short_guard_begins_only_once_a_snapshot_is_loaded(servers, connect, prefix):
    slow = (
        "key-load-delay 20000",
        "rdbcompression no",
    )
    (node,) = servers(1, *slow)
    node.client.mset({f"filler{n}": "x" * 100_000 for n in range(200)})
    node.client.save()
    node.restart()
    until(lambda: not node.client.info("persistence")["loading"])
    assert node.client.info()["uptime_in_seconds"] >= 3
    with pytest.raises(LockUnavailable, match="restart guard"):
        Redlock(node.url, restart_guard=2.9).try_lock("k")
