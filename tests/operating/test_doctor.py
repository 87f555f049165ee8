"""`doctor` finds what is wrong, names the fix, and disturbs nothing."""

import re
from datetime import timedelta

import pytest
from celery import Task

from celery_redlock import LockedTask, Redlock, SingletonTask
from celery_redlock.inspect import Inspector

from ..support.processes import ROOT
from ..support.proxy import Nameless, Proxy
from ..support.waiting import until
from .command import celery, redlock
from .tasks import declare, echo

#: What docs/command-line.md says that the command needs.
#: What locks and the command line need: the documented ACL, up to the commands for places.
ACL = re.search(r"-@all (.*\+pttl)", (ROOT / "docs/production.md").read_text())[1]
ACL = ACL.replace("+select ", "")


def doctor(app):
    outcome = redlock(app, "doctor", "--json")
    assert all(finding["fix"] for finding in outcome.json["findings"])
    return outcome


def findings(outcome, subject):
    subject = f"127.0.0.1:{subject.port}" if hasattr(subject, "port") else subject
    return [f for f in outcome.json["findings"] if f["subject"] == subject]


def survived(outcome):
    return {fault["fault"]: fault["survived"] for fault in outcome.json["faults"]}


def limited_user(server, prefix, without=None):
    keys = (f"~{prefix}:*", "resetchannels", f"&{prefix}:*")
    commands = (rule for rule in ACL.split() if rule != f"+{without}")
    rules = ("reset", "on", ">hunter2", *keys, *commands)
    server.client.execute_command("ACL", "SETUSER", prefix, *rules)
    return f"redis://{prefix}:hunter2@127.0.0.1:{server.port}"


def test_it_describes_nodes_faults_and_tasks(site, steady):
    conf = {"redlock_nodes": [node.url for node in steady[:3]]}
    site.declare(conf, job={"lock_key": "a:{key}", "lock_max_wait": timedelta(minutes=1)})

    printed, outcome = celery(site, "redlock", "doctor"), doctor(site.app)

    assert (printed.code, outcome.code, outcome.json["quorum"]) == (0, 0, True)
    info = steady[0].client.info()
    node = outcome.json["nodes"][0]
    version = info.get("valkey_version", info["redis_version"])
    facts = {"version": version, "role": "primary", "eviction_policy": "noeviction"}
    assert node.items() >= {**facts, "reachable": True, "voting": True, "refused": []}.items()
    assert 0 < node["latency"] < 2
    assert 0 <= node["uptime"] <= info["uptime_in_seconds"]
    assert all(survived(outcome).values())
    assert outcome.json["tasks"]["job"] == {"lock_key": "a:{key}", "lock_max_wait": 60}
    assert "plain" not in outcome.json["tasks"]
    assert "3 of 3 nodes are on localhost" in findings(outcome, "redlock_nodes")[0]["problem"]
    for text in (*facts.values(), "lock_key='a:{key}'", "own host", "Quorum: 3 of 3"):
        assert text in printed.out


def test_it_fails_only_once_the_quorum_is_gone(make_app, servers):
    nodes = servers(3)
    app = make_app(nodes, redlock_node_timeout=1)
    nodes[0].kill()
    one_down = doctor(app)
    assert (one_down.code, survived(one_down)["A node goes down"]) == (0, False)
    assert findings(one_down, nodes[0])[0]["fix"].startswith("Start the server")

    nodes[1].freeze()
    two_down = doctor(app)
    assert (two_down.code, two_down.json["quorum"]) == (69, False)
    assert [node["reachable"] for node in two_down.json["nodes"]] == [False, False, True]


@pytest.mark.parametrize(
    ("config", "code", "fix"),
    [
        (["maxmemory 100mb", "maxmemory-policy allkeys-lru"], 69, "noeviction"),
        (["maxmemory-policy allkeys-lru"], 0, "noeviction"),
        (["maxmemory 1"], 69, "raise its maxmemory"),
        (["cluster-enabled yes"], 69, "redis+cluster://"),
    ],
)
def test_an_unfit_node_is_described_with_its_fix(make_app, servers, config, code, fix):
    (server,) = servers(1, *config)
    outcome = doctor(make_app([server]))
    (finding,) = findings(outcome, server)
    assert outcome.code == code
    assert fix in finding["fix"]
    assert outcome.json["nodes"][0]["version"]


def test_a_node_that_lacks_its_replicas_votes_only_if_it_takes_locks(make_app, servers):
    (server,) = servers(1, "min-replicas-to-write 1")
    app = make_app([server])
    outcome = doctor(app)
    if outcome.json["nodes"][0]["version"].startswith("6."):  # its scripts ignore the setting
        assert (outcome.code, findings(outcome, server)) == (0, [])
        Redlock.for_app(app).try_lock("k").release()
    else:
        assert outcome.code == 69
        assert "replicas back" in findings(outcome, server)[0]["fix"]


def test_a_replica_has_no_vote(make_app, servers):
    (primary,) = servers(1)
    (replica,) = servers(1, f"replicaof 127.0.0.1 {primary.port}")
    outcome = doctor(make_app([replica]))
    assert (outcome.code, outcome.json["nodes"][0]["role"]) == (69, "replica")
    assert findings(outcome, replica)[0]["fix"] == "List its primary instead."


def test_one_server_counted_twice_is_found(make_app, servers, steady):
    (server,) = servers(1, "unixsocket socket")
    path = str(server.folder / "socket")
    until((server.folder / "socket").exists)
    outcome = doctor(make_app([server, f"unix://{path}", steady[0]]))
    assert outcome.code == 78
    assert [node["voting"] for node in outcome.json["nodes"]] == [True, False, True]
    assert f"same server as 127.0.0.1:{server.port}" in findings(outcome, path)[0]["problem"]


def test_the_documented_acl_is_enough_for_every_command(make_app, servers, prefix):
    (server,) = servers(1)
    app = make_app([limited_user(server, prefix)], redlock_ttl=600)
    declare(app, "once", base=SingletonTask).delay()
    lease = Redlock.for_app(app).try_lock("k")
    assert findings(doctor(app), server) == []
    for arguments in (["list"], ["show", "k"], ["top"], ["release", "k", "--claims", "*", "-y"]):
        outcome = redlock(app, *arguments)
        assert outcome.code == 0
        assert "hunter2" not in outcome.out + outcome.err
    lease.release()
    # redis-py sends CLIENT SETINFO on connecting, and ignores a refusal.
    refused = {entry["object"] for entry in server.client.acl_log()}
    assert refused <= {"client", "client|setinfo"}


def test_each_missing_permission_is_named(make_app, servers, prefix):
    (server,) = servers(1)
    dispensable = {"info", "ping", "publish", "subscribe", "scan", "pttl"}
    for command in [rule[1:] for rule in ACL.split()]:
        outcome = doctor(make_app([limited_user(server, prefix, without=command)]))
        (finding,) = findings(outcome, server)
        assert f"+{command} " in finding["fix"]
        assert outcome.code == (0 if command in dispensable else 69)
    until(lambda: server.client.dbsize() == 0)


def test_the_acl_names_every_command_of_every_script():
    def used(files):
        text = "".join(file.read_text() for file in files)
        return {f"+{name.lower()}" for name in re.findall(r"redis\.p?call\('(\w+)'", text)}

    files = set(ROOT.glob("celery_redlock/**/*.lua"))
    further = {file for file in files if "place" in file.name or "_celery" in file.parts}
    assert "+hset" in used(files - further) <= set(ACL.split())
    assert used(further) <= set(re.findall(r"\+\w+", (ROOT / "docs/production.md").read_text()))


def test_a_wrong_password_is_reported_and_never_shown(make_app, servers):
    (server,) = servers(1, "requirepass right")
    app = make_app([f"redis://:hunter2@127.0.0.1:{server.port}"])
    assert "credentials" in findings(doctor(app), server)[0]["fix"]
    for arguments in (["doctor"], ["doctor", "--json"], ["top"], ["list"], ["list", "--json"]):
        outcome = redlock(app, *arguments)
        assert outcome.code in (69, 78)
        assert "hunter2" not in outcome.out + outcome.err


def test_a_password_that_the_server_quotes_is_not_shown(make_app, servers):
    (server,) = servers(1, 'rename-command AUTH ""')
    outcome = doctor(make_app([f"redis://:hunter2@127.0.0.1:{server.port}"]))
    assert "AUTH" in findings(outcome, server)[0]["problem"]
    assert "hunter2" not in outcome.out


def test_it_leaves_nothing_behind_and_sets_off_no_restart_guard(make_app, servers):
    (server,) = servers(1)
    cautious = make_app([server], redlock_restart_guard=3600)
    outcome = doctor(cautious)
    assert 3500 < outcome.json["nodes"][0]["guarded_for"] <= 3600
    assert "restart guard holds" in findings(outcome, server)[0]["problem"]
    assert server.client.dbsize() == 0

    # Had the doctor greeted the node, its guard would bind every user of the prefix.
    locks = Redlock.for_app(make_app([server]))
    locks.try_lock("k").release()
    Inspector(cautious).doctor()
    locks.try_lock("k").release()


@pytest.mark.parametrize("lazy", [True, False])
def test_a_task_that_cannot_be_declared_is_one_finding_among_the_rest(app, monkeypatch, lazy):
    def load():
        app.task(echo, name="bad", base=LockedTask, shared=False, lazy=lazy, lock_conflict="?")

    monkeypatch.setattr(app.loader, "import_default_modules", load)
    outcome = doctor(app)
    assert (outcome.code, outcome.json["quorum"]) == (78, True)
    assert "Task bad: lock_conflict must be" in findings(outcome, "tasks")[0]["problem"]


def test_it_works_on_a_node_in_memory(make_app):
    assert doctor(make_app(["memory://"])).code == 0


def test_risky_settings_and_tasks_are_found(make_app, steady):
    app = make_app(steady[:2], result_backend="rpc://")
    declare(app, "unique", base=SingletonTask)
    options = {"lock_lost": "continue", "lock_key": lambda: "k"}
    declare(app, "deaf", **options)
    warned = doctor(app)
    assert (warned.code, survived(warned)["A node restarts or fails over"]) == (0, False)
    assert warned.json["tasks"]["deaf"] == {"lock_key": "<lambda>()", "lock_lost": "continue"}
    assert "overlap" in findings(warned, "redlock_restart_guard")[0]["problem"]
    assert "no more failures than 1" in findings(warned, "redlock_nodes")[0]["problem"]
    assert "token" in findings(warned, "deaf")[0]["fix"]
    assert "rpc://" in findings(warned, "unique")[0]["problem"]

    declare(app, "baseless", base=Task, lock_key="k")
    refused = doctor(app)
    assert refused.code == 78
    assert "base=LockedTask" in findings(refused, "baseless")[0]["fix"]


@pytest.mark.parametrize("run_id", [b"", b"run_id:0\r\n"])
def test_a_node_without_a_run_id_is_not_called_safe(make_app, servers, stack, run_id):
    proxies = [stack.enter_context(Nameless(node.port, run_id)) for node in servers(3)]
    outcome = doctor(make_app(proxies, redlock_restart_guard=True))
    assert (outcome.code, survived(outcome)["A node restarts or fails over"]) == (0, False)
    assert all(node["voting"] for node in outcome.json["nodes"])
    assert "no run_id" in findings(outcome, proxies[0])[0]["problem"]


def test_a_node_that_is_local_only_to_some_is_found(make_app, servers, stack):
    (server,) = servers(1)
    proxy = stack.enter_context(Proxy(server.port, visible=True))
    Redlock.for_app(make_app([proxy])).try_lock("k").release()
    outcome = doctor(make_app([server], redlock_restart_guard=True))
    assert "not to all its clients" in findings(outcome, server)[0]["problem"]
