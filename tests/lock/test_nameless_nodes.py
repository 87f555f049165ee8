"""Promise 7 where INFO has no `run_id`, has a 0 for it, or is forbidden."""

import pytest

from celery_redlock import LockUnavailable, Redlock
from celery_redlock._node.greeting import Greeter

from ..support.looking import granted, holders
from ..support.proxy import Nameless, Proxy
from ..support.topologies import PROMPT_SYNC, in_sync
from ..support.waiting import until

TTL = 600


class Service:
    """A primary and its replica, which each process reaches through a proxy of its own."""

    def __init__(self, stack, servers, prefix, kind):
        self._stack, self._prefix, self._kind = stack, prefix, kind
        self._proxies = []
        user = "user locks on >secret ~* &* +@all" + " -info" * (kind == "forbidden")
        self.primary, self.replica = servers(2, PROMPT_SYNC, user)
        self.replica.client.replicaof("127.0.0.1", self.primary.port)
        until(lambda: in_sync(self.replica))
        until(lambda: not self.primary.client.info("persistence")["rdb_bgsave_in_progress"])
        self.serving = self.primary

    def process(self, **settings):
        """Return locks that share nothing with others of this process, and their proxy."""
        port, run_id = self.serving.port, b"run_id:0\r\n" * (self._kind == "zero")
        proxy = Proxy(port) if self._kind == "forbidden" else Nameless(port, run_id)
        self._proxies.append(self._stack.enter_context(proxy))
        url = proxy.url.replace("://", "://locks:secret@")
        return Redlock(url, prefix=self._prefix, **{"ttl": TTL, **settings}), proxy

    def end_guard(self):
        self.serving.client.hset(f"{self._prefix}:{{v1}}:state", mapping={"since": 0, "open": 0})

    def used_by(self, **settings):
        """Return a process, once the guard of first use is over and the replica knows it."""
        locks, proxy = self.process(**settings)
        granted(locks)
        self.end_guard()
        self.primary.client.set("last", 1)
        until(lambda: self.replica.client.get("last"))
        return locks, proxy

    def stop_replication(self):
        self.replica.client.config_set("masterauth", "wrong")
        self.primary.client.client_kill_filter(_type="slave")

    def fail_over(self):
        self.replica.client.replicaof("NO", "ONE")
        self.serving = self.replica
        for proxy in self._proxies:
            proxy.target = self.replica.port


@pytest.fixture(params=["absent", "zero", "forbidden"])
def service(request, stack, servers, prefix):
    return Service(stack, servers, prefix, request.param)


def copy_scripts(monkeypatch):
    """Behave as if the service gave its scripts to the process that takes over."""
    monkeypatch.setattr(Greeter, "_has_receipt", lambda *_: True)


@pytest.mark.parametrize("fault", ["failover", "snapshot"])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_new_process_that_meets_the_loss_first_is_held_back(service, monkeypatch, fault, overlap):
    if service.primary.client.info()["redis_version"].startswith("6."):
        pytest.skip("Redis 6 gives its scripts to replicas and snapshots")
    holder, proxy = service.used_by()
    service.stop_replication()
    service.primary.client.save()
    lease = holder.try_lock("k")
    proxy.refusing = True
    proxy.cut()
    service.fail_over() if fault == "failover" else service.primary.restart()
    if overlap:
        copy_scripts(monkeypatch)
    assert granted(service.process()[0]) == overlap
    assert lease.held


def test_where_scripts_are_copied_a_broken_link_sets_the_guard_off(service, monkeypatch, prefix):
    copy_scripts(monkeypatch)
    holder, proxy = service.used_by()
    service.stop_replication()
    lease = holder.try_lock("k")
    service.fail_over()
    proxy.cut()
    until(lambda: holders([service.replica], prefix, "k"))
    with pytest.raises(LockUnavailable, match="restart guard"):
        service.process()[0].try_lock("other")
    assert lease.held


@pytest.mark.parametrize("copied", [False, True])
def test_a_holder_still_attached_to_the_old_primary_leaves_it(service, monkeypatch, prefix, copied):
    if copied:
        copy_scripts(monkeypatch)
    holder, _ = service.used_by(ttl=12)
    service.stop_replication()
    lease = holder.try_lock("k")
    service.fail_over()
    until(lambda: holders([service.replica], prefix, "k"))
    assert lease.held


def test_new_processes_come_and_go_with_no_delay(service, prefix):
    holder, _ = service.used_by(ttl=30, node_timeout=10)
    with holder.lock("k") as lease:
        for _ in range(5):
            newcomer, _ = service.process(ttl=30, node_timeout=10)
            newcomer.try_lock("other").release()
            assert newcomer.try_lock("k") is None
        assert lease.held


def test_two_such_nodes_are_no_twins(servers, stack, prefix):
    urls = [stack.enter_context(Nameless(node.port, b"run_id:0\r\n")).url for node in servers(2)]
    assert granted(Redlock(urls, prefix=prefix, restart_guard=False))
