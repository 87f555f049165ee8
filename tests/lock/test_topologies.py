"""Each kind of node, on real servers."""

import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from celery_redlock import ConfigurationError, LockUnavailable, Redlock
from celery_redlock._node.dial import Dialer

from ..support.looking import granted, holders
from ..support.processes import ROOT
from ..support.proxy import Proxy
from ..support.topologies import PROMPT_SYNC, Cluster, Sentinel, in_sync, tls_server
from ..support.waiting import throughout, until


def exercise(locks):
    """Use every step: several keys, a token, renewal, the line and release."""
    with ThreadPoolExecutor() as pool, locks.lock("a", "{b}", wait=30) as lease:
        assert lease.token > 0
        waiter = pool.submit(lambda: locks.lock("a", wait=20).__enter__())
        throughout(2.2, lambda: lease.held and not granted(locks, "{b}"))
        lease.release()
        waiter.result().release()
    assert granted(locks, "a")


def test_tls(stack, tmp_path):
    _, port, certificate = tls_server(stack, tmp_path)
    exercise(Redlock(f"rediss://localhost:{port}?ssl_ca_certs={certificate}", ttl=2))
    with pytest.raises(ConfigurationError, match="CERTIFICATE_VERIFY_FAILED"):
        Redlock(f"rediss://localhost:{port}").try_lock("k")


def test_a_unix_socket(servers):
    (node,) = servers(1, "unixsocket redis.sock")
    exercise(Redlock(f"redis+socket://{node.folder}/redis.sock?virtual_host=3", ttl=2))
    assert "db3" in node.client.info("keyspace")


def minimal_acl():
    return re.search(r"ACL SETUSER locks (.*)", (ROOT / "docs/production.md").read_text())[1]


def test_the_documented_acl_is_enough(servers):
    (node,) = servers(1, f"user locks {minimal_acl()}")
    exercise(Redlock(f"redis://locks:PASSWORD@127.0.0.1:{node.port}/2", ttl=2))
    # redis-py offers its version with CLIENT SETINFO, and ignores a refusal.
    assert {entry["object"] for entry in node.client.acl_log()} <= {"client", "client|setinfo"}


def test_a_user_who_may_not_run_info_or_config_is_guarded_and_warned(servers, caplog):
    (node,) = servers(1, "user default on nopass ~* &* +@all -@dangerous")
    exercise(Redlock(node.url, ttl=2))
    assert "forbids INFO" in caplog.text


@pytest.fixture(params=[Sentinel, Cluster])
def service(request, stack):
    return request.param(stack)


def test_a_replicated_service_is_one_vote(service, servers, connect):
    exercise(connect([service], ttl=2))
    plain = servers(2)
    locks = connect([service, *plain], ttl=2)
    plain[0].kill()
    until(lambda: granted(locks))
    plain[1].kill()
    with pytest.raises(LockUnavailable, match="2 of 3"):
        locks.try_lock("k")


def test_a_replicated_service_works_with_acl_users(service):
    cluster = isinstance(service, Cluster)
    for server in service.servers if cluster else (service.primary, service.replica):
        rules = minimal_acl().split() + ["+cluster|slots"] * cluster
        server.client.execute_command("ACL", "SETUSER", "locks", *rules)
    for sentinel in getattr(service, "sentinels", ()):
        sentinel.client.execute_command("ACL", "SETUSER", "watcher", "on", ">other", "+@all")
    options = {"sentinel_kwargs": {"username": "watcher", "password": "other"}}
    exercise(Redlock(service.url.replace("://", "://locks:PASSWORD@"), ttl=5, node_options=options))
    with pytest.raises(ConfigurationError, match=r"(?i)password"):
        Redlock(service.url.replace("://", "://locks:wrong@"), node_options=options).try_lock("k")


def test_a_holder_follows_a_failover_to_a_replica_that_missed_its_write(service, connect, prefix):
    locks = connect([service], ttl=4)
    service.stop_replication()
    with locks.lock("k") as lease:
        token = lease.token
        service.fail_over()
        until(lambda: holders([service.replica], prefix, "k"))
        until(lambda: not granted(locks) and granted(locks, "other"))
        assert not granted(locks)
    with locks.lock("k") as lease:
        assert lease.token > token


def test_sentinels_own_failover_after_a_crash_causes_no_overlap(stack, connect):
    service = Sentinel(stack)
    locks = connect([service], ttl=3)
    for sentinel in service.sentinels:
        call = sentinel.client.execute_command
        until(lambda call=call: len(call("SENTINEL", "SENTINELS", "locks")) == 2)
        call("SENTINEL", "SET", "locks", "down-after-milliseconds", 500, "failover-timeout", 2000)
    service.stop_replication()
    lease = locks.try_lock("k")
    service.primary.kill()
    until(lambda: granted(locks, "other"), 60)
    assert not (granted(locks) and lease.held)


class Endpoint:
    """A managed service: one address that is moved to the promoted replica."""

    def __init__(self, stack, servers):
        self.primary, self.replica = servers(2, PROMPT_SYNC)
        self.replica.client.replicaof("127.0.0.1", self.primary.port)
        until(lambda: in_sync(self.replica))
        self.proxy = stack.enter_context(Proxy(self.primary.port))
        self.url = self.proxy.url

    stop_replication = Sentinel.stop_replication

    def fail_over(self):
        self.replica.client.replicaof("NO", "ONE")
        self.proxy.target = self.replica.port


@pytest.mark.parametrize(("proof", "overlap"), [(True, False), (False, True)])
@pytest.mark.parametrize("kind", [Sentinel, Endpoint])
def test_a_holder_still_attached_to_the_old_primary_causes_no_overlap(
    kind, proof, overlap, stack, servers, connect, monkeypatch
):
    service = Sentinel(stack) if kind is Sentinel else Endpoint(stack, servers)
    if not proof:
        monkeypatch.setattr(Dialer, "still_primary", lambda *_: True)
    holder = connect([service], ttl=2)
    service.stop_replication()
    lease = holder.try_lock("k")
    service.fail_over()
    rival = connect([service], ttl=2, node_timeout=0.6)  # other settings, so other connections
    assert (granted(rival) and lease.held) == overlap


def test_a_holder_cut_off_with_the_old_primary_loses_its_lease_in_time(stack, connect):
    service = Sentinel(stack)
    proxies = [stack.enter_context(Proxy(sentinel.port)) for sentinel in service.sentinels]
    url = ";".join(f"sentinel://127.0.0.1:{proxy.port}" for proxy in proxies)
    holder = connect([SimpleNamespace(url=f"{url}?master_name=locks")], ttl=2)
    service.stop_replication()
    lease = holder.try_lock("k")
    for proxy in proxies:
        proxy.silence()
    service.fail_over()
    with connect([service], ttl=2).lock("k"):
        assert not lease.held


def test_a_holder_cut_off_with_the_old_cluster_master_loses_its_lease_in_time(
    stack, connect, monkeypatch
):
    service = Cluster(stack)
    holder = connect([service], ttl=2)
    service.stop_replication()
    lease = holder.try_lock("k")
    # The old master hears no more gossip, and the holder reaches only that master.
    locator = holder._locker.quorum.transport().connectors[0].dialer.locator
    call = locator._call

    def only_the_old_master(witness, *command):
        if witness[1] != service.primary.port:
            raise ConnectionRefusedError
        return call(witness, *command)

    monkeypatch.setattr(locator, "_call", only_the_old_master)
    until(lambda: not lease.held, 10)
    assert service.primary.client.ping()


@pytest.mark.wide
def test_a_lease_moves_with_its_slot(stack, connect, prefix):
    service = Cluster(stack)
    locks = connect([service], ttl=4)
    with locks.lock("a", "b") as lease:
        service.move_slot(service.others[0])
        until(lambda: not granted(locks, "a") and granted(locks, "other"))
        throughout(1, lambda: lease.held and not granted(locks, "b"))
    assert granted(locks, "a")


def test_a_url_of_the_wrong_kind_says_which_is_right(stack, servers):
    sentinel = Sentinel(stack)
    mistakes = {
        sentinel.sentinels[0].url: "sentinel://",
        f"{sentinel.broker_url}?master_name=other": "no Sentinel service is named 'other'",
        servers(1, "cluster-enabled yes")[0].url: r"redis\+cluster://",
        f"redis+cluster://127.0.0.1:{sentinel.primary.port}": "cluster support disabled",
    }
    for url, advice in mistakes.items():
        with pytest.raises(ConfigurationError, match=advice):
            Redlock(url).try_lock("k")
