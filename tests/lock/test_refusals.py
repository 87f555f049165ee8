"""Once a process has used a node, whatever that node refuses is an outage."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_redlock import ConfigurationError, LockUnavailable, Redlock
from celery_redlock._quorum.marks import Marks

from ..support.looking import FORK, granted
from ..support.proxy import Proxy
from ..support.topologies import PROMPT_SYNC, in_sync
from ..support.waiting import throughout, until

USER = "user locks on >secret ~* &* +@all"
#: How to refuse, and how to stop.
REFUSALS = {
    "password": ("ACL SETUSER locks resetpass >other", "ACL SETUSER locks >secret"),
    "permission": ("ACL SETUSER locks -@all", "ACL SETUSER locks +@all"),
    "maxclients": ("CONFIG SET maxclients 1", "CONFIG SET maxclients 100"),
    "eviction": ("CONFIG SET maxmemory-policy allkeys-lru", "CONFIG SET maxmemory 0"),
}


def signed_in(node, prefix, **settings):
    url = node.url.replace("://", "://locks:secret@")
    return Redlock(url, prefix=prefix, **{"restart_guard": False, **settings})


def run(node, command):
    return node.client.execute_command(*command.split())


@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_lock_waits_through_a_refusal(servers, prefix, refusal):
    (node,) = servers(1, USER, "maxmemory 1gb")
    locks, (refuse, relent) = signed_in(node, prefix), REFUSALS[refusal]
    assert granted(locks)
    run(node, refuse)
    node.client.client_kill_filter(user="locks")
    with pytest.raises(LockUnavailable), locks.lock("k", wait=0.3):
        pass

    def in_a_child():
        with pytest.raises(LockUnavailable):
            locks.try_lock("k")

    child = FORK.Process(target=in_a_child)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(lambda: locks.lock("k", wait=30).__enter__())
        throughout(0.3, lambda: not waiter.done())
        run(node, relent)
        waiter.result().release()


def test_a_first_contact_is_told_what_is_wrong(servers, prefix):
    (node,) = servers(1, USER)
    run(node, REFUSALS["password"][0])
    with pytest.raises(ConfigurationError, match="password"), signed_in(node, prefix).lock("k"):
        pass


def with_replica(servers):
    primary, replica = servers(2, USER, PROMPT_SYNC)
    replica.client.replicaof("127.0.0.1", primary.port)
    until(lambda: in_sync(replica) and primary.client.info()["slave0"]["state"] == "online")
    return primary, replica


@pytest.mark.parametrize("refusal", ["password", "maxclients"])
@pytest.mark.parametrize(("replicated", "ttl"), [(False, 3), (True, 12)])
def test_a_refused_new_connection_costs_no_lease(servers, prefix, refusal, replicated, ttl):
    node = with_replica(servers)[0] if replicated else servers(1, USER)[0]
    with signed_in(node, prefix, ttl=ttl).lock("k") as lease:
        run(node, REFUSALS[refusal][0])
        throughout(ttl if replicated else 2.2 * ttl, lambda: lease.held)


def test_nor_on_a_promoted_server_that_has_no_replica_yet(servers, prefix):
    _, promoted = with_replica(servers)
    promoted.client.replicaof("NO", "ONE")
    with signed_in(promoted, prefix, ttl=3).lock("k") as lease:
        run(promoted, REFUSALS["maxclients"][0])
        throughout(3.5, lambda: lease.held)


def test_a_primary_whose_replicas_follow_is_proved_without_new_connections(servers, prefix):
    node, _ = with_replica(servers)

    def stat(section, name):
        return node.client.info(section)[name]

    with signed_in(node, prefix, ttl=60).lock("k") as lease:
        connections, proofs = stat("stats", "total_connections_received"), []
        with node.client.monitor() as monitor:
            while len(proofs) < 2:
                proofs += [1] * (monitor.next_command()["command"] == "INFO replication")
        assert lease.held
        assert stat("stats", "total_connections_received") - connections <= 1  # the test's own


def test_a_lease_ends_once_a_replica_may_have_been_promoted(servers, stack, prefix):
    primary, replica = with_replica(servers)
    proxy = stack.enter_context(Proxy(primary.port))
    lease = signed_in(proxy, prefix, ttl=8).try_lock("k")
    run(replica, REFUSALS["password"][0])
    replica.client.replicaof("NO", "ONE")
    proxy.target = replica.port
    until(lambda: not lease.held)


def test_a_write_that_a_full_node_refuses_is_repeated_on_the_same_link(servers, prefix):
    (node,) = servers(1, USER)
    locks = signed_in(node, prefix)
    locker = locks._locker
    key = locker.quorum.key("done", "message")

    def connections():
        return node.client.info("stats")["total_connections_received"]

    def refusals():
        return node.client.info("commandstats")["cmdstat_evalsha"]["failed_calls"]

    with locks.lock("k") as lease:
        node.client.config_set("maxmemory", 1)
        before = connections()
        Marks(locker.quorum).write(key, "", 60)
        until(lambda: refusals() >= 4)
        assert connections() == before
        assert lease.held
    node.client.config_set("maxmemory", 0)
    until(lambda: node.client.exists(key))


def test_a_full_node_renews_every_slot(servers, prefix):
    (node,) = servers(1, USER)
    locks = signed_in(node, prefix, ttl=2)
    leases = [locks.try_lock("k", limit=2) for _ in range(2)]
    leases[0].release()
    node.client.config_set("maxmemory", 1)
    throughout(2.5, lambda: leases[1].held)
