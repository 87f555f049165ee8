"""Promise 7: the short guard is only for a server that shows it has no clients from elsewhere."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from celery_redlock import LockUnavailable, Redlock
from celery_redlock._node import dial, remote, server
from celery_redlock._node.greeting import Greeter

from ..support.looking import granted, holders, scripts_run
from ..support.proxy import Proxy
from ..support.waiting import throughout, until

LONG = 600


def guard_of(locks):
    """Say for how long the guard keeps a caller out, if it is too long to sit out."""
    try:
        locks.try_lock("other").release()
    except LockUnavailable as error:
        found = re.search(r"back for ([\d.]+) s", str(error))
        return float(found[1]) if found else guard_of(locks)
    return 0


def is_long(url, prefix="redlock"):
    return guard_of(Redlock(url, ttl=LONG, prefix=prefix)) > LONG / 2


def reports(monkeypatch, **settings):
    """Have CONFIG GET say this. The tests' servers listen on nothing but loopback."""

    def call(connection, *command, call=server.call):
        name = command[-1].replace("-", "_")
        return [name, settings[name].encode()] if name in settings else call(connection, *command)

    monkeypatch.setattr(server, "call", call)


@pytest.mark.parametrize(
    ("bind", "protected", "password", "long"),
    [
        ("127.0.0.1 -::1", "yes", "", False),  # Debian's package
        (None, "yes", "", False),  # no configuration
        ("127.0.0.1", "no", "secret", False),
        ("* -::*", "no", "", True),  # the Docker image
        ("* -::*", "yes", "secret", True),
        ("127.0.0.1 192.0.2.1", "no", "", True),
    ],
)
def test_the_server_shows_whom_it_lets_in(servers, monkeypatch, bind, protected, password, long):
    (node,) = servers(1, f'requirepass "{password}"')
    if bind is None:
        bind = "" if node.client.info()["redis_version"].startswith("6.") else "* -::*"
    reports(monkeypatch, bind=bind, protected_mode=protected)
    assert is_long(f"redis://:{password}@127.0.0.1:{node.port}") == long


@pytest.mark.parametrize("command", ["config", "client"])
def test_a_server_that_will_not_say_gets_the_long_guard(servers, command):
    assert is_long(servers(1, f"user default on nopass ~* &* +@all -{command}")[0].url)


def test_a_unix_socket_gets_the_short_guard(servers):
    (node,) = servers(1, "unixsocket redis.sock")
    assert not is_long(f"unix://{node.folder}/redis.sock")


def test_one_client_behind_a_proxy_lengthens_the_guard_for_all(servers, stack):
    (node,) = servers(1)
    assert not is_long(node.url)
    assert is_long(stack.enter_context(Proxy(node.port, visible=True)).url)
    assert is_long(f"redis://localhost:{node.port}")


@pytest.mark.parametrize("fault", ["restart", "flush"])
@pytest.mark.parametrize(
    ("rival_is", "overlap"), [("proxied", False), ("direct", False), ("forgetful", True)]
)
def test_a_holder_whose_proxy_is_down_is_waited_for(
    servers, stack, prefix, monkeypatch, fault, rival_is, overlap
):
    (node,) = servers(1)
    ours, theirs = (stack.enter_context(Proxy(node.port, visible=True)) for _ in range(2))
    rival = Redlock((theirs if rival_is == "proxied" else node).url, ttl=LONG, prefix=prefix)
    guard_of(rival)
    # The server is new, so the holder has to do without a guard.
    holder = Redlock(ours.url, ttl=LONG, prefix=prefix, restart_guard=False)
    node.client.hset(f"{prefix}:{{v1}}:state", "open", 0)
    lease = holder.try_lock("k")
    until(lambda: rival._locker.quorum.transport().connectors[0].dialer.greeter.remote)
    if rival_is == "forgetful":
        monkeypatch.setattr(Greeter, "is_remote", lambda _, server: not server.local)
    ours.refusing = True
    ours.cut()
    node.restart() if fault == "restart" else node.client.flushall()
    assert (guard_of(rival) < LONG / 2 and granted(rival)) == overlap
    assert lease.held


def guard_met_by_a_new_process(node, prefix):
    program = "import sys, celery_redlock as c; c.Redlock(sys.argv[1], ttl=600, prefix=sys.argv[2])"
    command = [sys.executable, "-c", f"{program}.resume('k')", node.url, prefix]
    subprocess.run(command, check=True, timeout=60)
    return int(node.client.hget(f"{prefix}:{{v1}}:state", "open")) / 1000 - node.client.time()[0]


@pytest.mark.parametrize(
    ("fault", "proxy_is", "long"),
    [
        ("restart", "here", True),
        ("restart", "elsewhere, and seen", True),
        ("flush", "elsewhere", True),
        ("restart", "elsewhere", False),  # the control: nothing is left to tell of it
    ],
)
def test_so_it_is_by_a_new_direct_process(
    servers, stack, prefix, monkeypatch, fault, proxy_is, long
):
    (node,) = servers(1)
    proxy, noted = stack.enter_context(Proxy(node.port, visible=True)), []

    def note(server, prefix, note=remote.note_on_host):
        if server.local or proxy_is == "here":
            note(server, prefix)
            noted.append(server)

    monkeypatch.setattr(remote, "note_on_host", note)
    direct = Redlock(node.url, ttl=LONG, prefix=prefix)
    if "seen" in proxy_is:
        guard_of(direct)
    guard_of(Redlock(proxy.url, ttl=LONG, prefix=prefix))
    until(lambda: noted or proxy_is == "elsewhere")
    direct.close()
    proxy.refusing = True
    proxy.cut()
    node.restart() if fault == "restart" else node.client.flushall()
    assert (guard_met_by_a_new_process(node, prefix) > LONG / 2) == long


def test_a_holder_looks_for_a_short_guard_whatever_it_calls_the_server(servers, connect, prefix):
    (node,) = servers(1)
    rival = connect([node], ttl=LONG)
    alias = SimpleNamespace(url=f"redis://127.1:{node.port}")
    lease = connect([alias], ttl=LONG).try_lock("k")
    throughout(0.5, lambda: lease.held)  # the first renewal is over
    node.client.flushall()
    until(lambda: granted(rival, "other"))
    assert not granted(rival)
    assert lease.held


NEWCOMER = """
import sys
from celery_redlock import LockUnavailable, Redlock
try:
    print(Redlock(sys.argv[1], ttl=600, restart_guard=3).try_lock("k"))
except LockUnavailable as error:
    print(error)
"""


@pytest.fixture
def old_server(servers):
    (node,) = servers(1)
    until(lambda: node.client.info()["uptime_in_seconds"] > 4)
    return node


@pytest.mark.parametrize("wipe", ["FLUSHALL", "FLUSHDB", "SWAPDB 0 1", "FLUSHDB;CONFIG RESETSTAT"])
def test_a_flush_that_a_new_process_meets_first_is_guarded(old_server, stack, wipe):
    proxy, rivals = (stack.enter_context(Proxy(old_server.port, visible=True)) for _ in range(2))
    lease = Redlock(proxy.url, ttl=LONG, restart_guard=False).try_lock("k")
    proxy.silence()
    for command in wipe.split(";"):
        old_server.client.execute_command(*command.split())
    before = old_server.client.time()[0]
    subprocess.run([sys.executable, "-c", NEWCOMER, rivals.url], check=True, timeout=60)
    assert int(old_server.client.hget("redlock:{v1}:state", "open")) >= (before + 3) * 1000
    assert lease.held


def since(node, prefix):
    """Say from when, in seconds, the node is trusted to have forgotten nothing."""
    return int(node.client.hget(f"{prefix}:{{v1}}:state", "since")) / 1000


def test_so_is_one_in_the_middle_of_its_greeting(old_server, prefix, monkeypatch):
    def examine_and_flush(*args, examine=dial.Dialer._examine):
        monkeypatch.undo()
        examined = examine(*args)
        old_server.client.flushall()
        return examined

    monkeypatch.setattr(dial.Dialer, "_examine", examine_and_flush)
    before = old_server.client.time()[0]
    granted(Redlock(old_server.url, prefix=prefix))
    assert since(old_server, prefix) >= before


def test_so_is_a_swap_that_brings_an_old_marker_back(old_server, prefix):
    assert granted(Redlock(old_server.url, prefix=prefix))
    old_server.client.copy(*[f"{prefix}:{{v1}}:state"] * 2, destination_db=1)
    old_server.client.swapdb(0, 1)
    before = old_server.client.time()[0]
    granted(Redlock(old_server.url, prefix=prefix, node_timeout=3))
    assert since(old_server, prefix) >= before


def test_a_flush_of_another_database_holds_nobody_back(old_server, prefix):
    lease = Redlock(old_server.url, prefix=prefix).try_lock("k")
    before = since(old_server, prefix)
    for command in ("SELECT 1", "FLUSHDB", "SELECT 0"):
        old_server.client.execute_command(*command.split())
    assert granted(Redlock(old_server.url, prefix=prefix, node_timeout=3), "other")
    assert since(old_server, prefix) == before
    assert holders([old_server], prefix, "k")
    lease.release()


def test_a_lone_node_that_may_have_changed_hosts_draws_no_token_under_the_guard(
    servers, stack, prefix
):
    (node,) = servers(1)
    proxy = stack.enter_context(Proxy(node.port, visible=True))
    locks = Redlock(proxy.url, ttl=LONG, prefix=prefix, restart_guard=False)
    lease, state = locks.try_lock("k"), f"{prefix}:{{v1}}:state"
    node.client.hset(state, "open", (node.client.time()[0] + LONG) * 1000)
    assert not locks._locker.quorum.run(lease._draw_token())
    node.client.hset(state, "open", 0)
    assert lease.token


def test_a_renewal_that_waits_for_a_hung_node_does_not_miss_the_guard(servers, connect, stack):
    *wiped, hanging = nodes = servers(3)
    proxies = [stack.enter_context(Proxy(node.port)) for node in wiped]
    lease, rival = connect([*proxies, hanging]).try_lock("k"), connect(nodes)
    for proxy in proxies:
        proxy.refusing = True
        proxy.cut()
    scripts = scripts_run(hanging)
    until(lambda: scripts_run(hanging) > scripts + 5)  # renewal is undecided, and is repeated
    hanging.client.execute_command("CLIENT", "PAUSE", 20_000, "WRITE")
    stack.callback(hanging.client.execute_command, "CLIENT", "UNPAUSE")
    until(lambda: hanging.client.info("clients")["blocked_clients"])
    for node, proxy in zip(wiped, proxies, strict=True):
        node.client.flushall()
        proxy.heal()
    until(lambda: granted(rival, "other"))
    assert not granted(rival)
    throughout(0.5, lambda: lease.held)
