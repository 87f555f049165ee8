"""Nodes that die, hang, lose messages or refuse commands."""

import logging
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_redlock import ConfigurationError, LockLost, LockUnavailable, Redlock
from celery_redlock._node.link import Link

from ..support.looking import FORK, granted, holders, leftovers
from ..support.proxy import Proxy
from ..support.waiting import throughout, until


def test_a_dead_and_a_hung_node_cost_nothing_and_rejoin(servers, connect, prefix):
    nodes = servers(5)
    locks = connect(nodes, ttl=900, node_timeout=300)  # one timeout would outlast the test
    nodes[0].kill()
    nodes[1].freeze()
    for _ in range(50):
        with locks.lock("k"):
            assert locks.try_lock("k") is None

    nodes[0].start()
    nodes[1].thaw()

    def everywhere():
        with locks.lock("k"):
            return holders(nodes, prefix, "k") == 5

    until(everywhere)
    until(lambda: not any(leftovers(node, prefix) for node in nodes), 10)


def test_no_quorum_is_an_outage_and_not_a_holder(servers, connect, prefix):
    nodes = servers(5)
    locks = connect(nodes, node_timeout=0.5)
    nodes[0].kill()
    nodes[1].kill()
    nodes[2].freeze()
    with pytest.raises(LockUnavailable, match=f"3 of 5.*{nodes[0].port}"):
        locks.try_lock("k")
    with pytest.raises(LockUnavailable), locks.lock("k", wait=0.2):
        pass
    until(lambda: not holders(nodes[3:], prefix, "k"))

    threading.Timer(0.2, nodes[2].thaw).start()
    with locks.lock("k") as lease:
        assert lease.held


def test_two_nodes_tolerate_no_failure(servers, connect):
    nodes = servers(2)
    locks = connect(nodes)
    nodes[0].kill()
    with pytest.raises(LockUnavailable):
        locks.try_lock("k")


def test_an_acquire_whose_reply_is_lost_is_not_mistaken_for_a_rival(steady, connect, stack, prefix):
    proxy = stack.enter_context(Proxy(steady[0].port))
    locks = connect([proxy], node_timeout=10)
    proxy.replies.clear()
    with ThreadPoolExecutor() as pool:
        attempt = pool.submit(locks.try_lock, "k")
        until(lambda: holders(steady[:1], prefix, "k"))
        proxy.cut()
        proxy.heal()
        assert attempt.result().held


def test_an_acquire_that_arrives_late_leaves_no_key(servers, connect, stack, prefix):
    (node,) = servers(1)
    proxy = stack.enter_context(Proxy(node.port))
    locks = connect([proxy], node_timeout=0.5)
    proxy.requests.clear()
    with pytest.raises(LockUnavailable):
        locks.try_lock("k")
    proxy.heal()
    until(lambda: granted(locks), 10)


def test_a_failed_release_is_repeated(steady, connect, stack, prefix):
    proxy = stack.enter_context(Proxy(steady[0].port))
    locks = connect([proxy])
    with locks.lock("k"):
        proxy.refusing = True
        proxy.cut()
    throughout(0.3, lambda: holders(steady[:1], prefix, "k"))
    proxy.heal()
    until(lambda: not holders(steady[:1], prefix, "k"), 10)


def test_a_closed_idle_connection_goes_unnoticed(servers, connect):
    (node,) = servers(1)
    locks = connect([node])
    node.client.client_kill_filter(_type="normal", skipme=True)
    assert locks.try_lock("k").held


def test_a_short_outage_interrupts_nothing(servers, connect):
    (node,) = servers(1)
    with connect([node], ttl=6).lock("k") as lease:
        node.freeze()
        throughout(2.5, lambda: lease.held)
        node.thaw()
        throughout(3, lambda: lease.held)


def test_a_holder_knows_of_its_loss_before_a_rival_can_start(steady, connect, stack):
    proxy, told = stack.enter_context(Proxy(steady[0].port)), []
    cut_off, rival = connect([proxy], ttl=2), connect(steady[:1], ttl=2)
    block = cut_off.lock("k", on_lost=told.append)
    lease = block.__enter__()
    proxy.silence()
    with rival.lock("k", wait=20):
        assert not lease.held
        proxy.heal()
        throughout(0.5, lambda: not lease.held)
        with pytest.raises(LockLost, match="'k' was lost"):
            _ = lease.token
        with pytest.raises(LockLost):
            block.__exit__(None, None, None)
        assert not granted(rival)
    assert until(lambda: told) == [lease]


def test_a_lease_on_a_bare_majority_outlives_one_of_its_nodes(servers, connect, prefix):
    nodes = servers(3)
    locks = connect(nodes, ttl=2)
    with connect(nodes[2:], ttl=2).lock("k"):
        lease = locks.try_lock("k")
    nodes[0].kill()
    throughout(2.5, lambda: lease.held)
    assert holders(nodes[1:], prefix, "k") == 2


def test_an_interrupted_read_never_gives_one_request_anothers_reply(steady, connect, monkeypatch):
    locks, read = connect(steady[:1]), Link._read
    held = locks.try_lock("held")
    main, interrupted = threading.get_ident(), []

    def lose_the_reply(link):
        replies = read(link)
        if replies and threading.get_ident() == main and not interrupted:
            interrupted.append(True)
            raise KeyboardInterrupt
        return replies

    monkeypatch.setattr(Link, "_read", lose_the_reply)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        while True:
            granted(locks, "free")
    assert locks.try_lock("held") is None
    assert granted(locks, "free")
    assert held.held


def test_signals_at_any_moment_leave_the_lock_usable(steady, connect):
    locks = connect(steady[:3])

    class Stop(BaseException):
        pass

    def stop(*_):
        raise Stop

    def child():
        held = locks.try_lock("held")
        signal.signal(signal.SIGALRM, stop)
        for n in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0005 + n * 1e-5)
                for _ in range(100):  # bounded, since a finalizer can swallow the exception
                    with locks.lock(f"k{n}", wait=0):
                        assert not granted(locks, "held")
                signal.setitimer(signal.ITIMER_REAL, 0)
            except Stop:
                pass
            except LockUnavailable:
                signal.setitimer(signal.ITIMER_REAL, 0)
        until(lambda: granted(locks, "fresh"))
        assert held.held

    process = FORK.Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_flushed_scripts_are_loaded_again(servers, connect):
    (node,) = servers(1)
    locks = connect([node], ttl=2)
    with locks.lock("k") as lease:
        node.client.script_flush()
        assert granted(locks, "other")
        throughout(2, lambda: lease.held)
    assert granted(locks)


def test_a_node_that_turns_read_only_does_not_vote_until_it_is_a_primary_again(servers, connect):
    node, other = servers(2)
    locks = connect([node], ttl=1)
    node.client.replicaof("127.0.0.1", other.port)
    with pytest.raises(LockUnavailable):
        locks.try_lock("k")
    node.client.replicaof("NO", "ONE")
    until(lambda: granted(locks))


def test_a_loading_node_is_an_outage_that_passes(servers, connect):
    slow = (
        "key-load-delay 10000",
        "rdbcompression no",
    )
    (node,) = servers(1, *slow)
    locks = connect([node])
    node.client.mset({f"filler{n}": "x" * 100_000 for n in range(200)})
    node.client.save()
    node.restart()
    seen = []

    def attempt():
        try:
            return locks.try_lock("k")
        except LockUnavailable as error:
            seen.append(str(error))

    assert until(attempt).held
    assert any("loading" in message.lower() for message in seen)


def test_a_full_node_grants_nothing_but_renews_and_releases(servers, connect, prefix):
    (node,) = servers(1)
    locks = connect([node], ttl=2)
    with locks.lock("k") as lease:
        node.client.config_set("maxmemory", 1)
        with pytest.raises(LockUnavailable, match="OOM"):
            locks.try_lock("other")
        throughout(2.5, lambda: lease.held)
    until(lambda: not leftovers(node, prefix), 10)


def test_a_dead_holders_record_is_swept(steady, connect, prefix):
    locks = connect(steady[:1], ttl=3)
    child = FORK.Process(target=lambda: [locks.try_lock(f"k{n}") for n in range(500)])
    child.start()
    child.join()
    assert leftovers(steady[0], prefix)
    with locks.lock("k"):
        until(lambda: len(leftovers(steady[0], prefix)) == 2)


def test_one_server_under_two_names_has_one_vote(steady, stack):
    proxy = stack.enter_context(Proxy(steady[0].port))
    with pytest.raises(ConfigurationError, match="one server, listed twice"):
        Redlock([steady[0].url, proxy.url]).try_lock("k")


@pytest.mark.parametrize("config", ["requirepass right", 'rename-command AUTH ""'])
def test_a_wrong_password_is_named_and_not_shown(servers, caplog, config):
    (node,) = servers(1, config)
    locks = Redlock(f"redis://:s3cret@127.0.0.1:{node.port}")
    with pytest.raises(ConfigurationError, match=r"(?i)password|auth") as caught, locks.lock("k"):
        pass
    until(lambda: any(record.levelno == logging.WARNING for record in caplog.records))
    assert "s3cret" not in f"{caught.value} {locks!r} {caplog.text} {locks._locker.settings}"
