"""`list`, `show`, `top` and their Python forms."""

import os
import pty
import select
import signal
import subprocess
import sys
import threading

import pytest

from celery_redlock import ConfigurationError, LockUnavailable, Redlock
from celery_redlock._quorum.owner import Holder
from celery_redlock.inspect import Inspector

from ..support.site import results
from ..support.waiting import until
from .command import celery, for_site, redlock
from .tasks import declare

SECRET = "an-argument-nobody-may-see"


def names(states):
    return [state.key for state in states]


def plant(server, prefix, keys, lasts=600):
    """Write the records of holders that renew nothing."""
    now = server.client.time()[0] * 1000
    record = b"h %d %d 0 1 %024x %b\n" % (now + lasts * 1000, now, 1, Holder.label("planted", "1"))
    root = f"{prefix}:{{v1}}:"
    server.client.hset(f"{root}state", mapping={f"{root}lock:{key}": record for key in keys})


def test_a_running_task_its_waiters_and_claims_are_shown(site, steady):
    conf = {"redlock_nodes": [node.url for node in steady[:3]]}
    unique = {"lock_unique": "until_start", "lock_unique_key": "account:{key}"}
    site.declare(conf, job={"lock_key": "account:{key}"}, once=unique)
    site.start(concurrency=2)
    inspector = Inspector(site.app)
    running = site.job.delay(7, SECRET, gate="go")
    start = site.witness.wait("start")
    waiting = [site.job.delay(7, SECRET) for _ in range(3)]
    queued = site.once.apply_async([7, SECRET], queue="unread")
    site.witness.wait("waiting", 3)
    until(lambda: inspector.key("account:7").in_line == 3)

    as_json = celery(site, "redlock", "show", "account:7", "--json")
    shown, listed = redlock(site.app, "show", "account:7"), redlock(site.app, "list", "acc*")

    assert (as_json.code, shown.code, listed.code) == (0, 0, 0)
    (holder,), (claim,) = as_json.json["key"]["holders"], as_json.json["claims"]
    expected = {"task": "job", "task_id": running.id, "worker": "w0@test", "pid": start.pid}
    assert holder.items() >= {**expected, "state": "running", "nodes": 3}.items()
    assert 0 < as_json.json["key"]["longest_wait"] < 60
    assert 0 < holder["held_for"] < 60
    assert 0 < holder["lease_left"] <= 30
    assert claim.items() >= {"task": "once", "task_id": queued.id, "state": "queued"}.items()
    for fact in (running.id, "w0@test", str(start.pid), "3 of 3 agree", "3, the oldest", queued.id):
        assert fact in shown.out
    row = listed.row("running")
    assert row[:6] == ["account:7", "running", "job", running.id, "w0@test", str(start.pid)]
    assert row[-2:] == ["3/3", "3"]
    assert listed.row("queued")[:3] == ["once", "account:7", queued.id]
    assert SECRET not in as_json.out + shown.out + listed.out + redlock(site.app, "top").out

    site.witness.open("go")
    results([running, *waiting])
    until(lambda: redlock(site.app, "show", "account:7").code == 1)
    until(lambda: redlock(site.app, "list", "--json").json["keys"] == [], 3)


def test_a_call_is_followed_from_queued_to_running_to_done(site):
    site.declare(job={"base": "singleton"}, other={"lock_key": "other"})
    inspector = Inspector(site.app)

    def look():
        call = inspector.call(site.job, 1, gate="go")
        return call.locked, call.queued, call.pending_id, [h.task_id for h in call.holders]

    assert look() == (False, False, None, [])
    sent = site.job.delay(1, gate="go")
    until(lambda: look() == (False, True, sent.id, []))
    site.start("solo")
    site.witness.wait("start")
    until(lambda: look() == (True, False, sent.id, [sent.id]))
    assert inspector.call(site.job, gate="go", key=1).locked
    assert not inspector.call(site.job, 2, gate="go").locked
    assert inspector.call(site.other).queued is None
    with pytest.raises(ConfigurationError, match="base=LockedTask"):
        inspector.call(site.plain)
    site.witness.open("go")
    sent.get(30)
    until(lambda: look() == (False, False, None, []))


def test_a_call_is_locked_by_a_full_key_any_of_its_keys_or_a_cooldown(app):
    pool = declare(app, "pool", lock_key="pool", lock_limit=2)
    move = declare(app, "move", lock_keys=["account:{key}", "account:{other}"])
    mail = declare(app, "mail", lock_key="mail", lock_cooldown=600)
    locks, inspector = Redlock.for_app(app), Inspector(app)

    with locks.try_lock("pool", limit=2):
        assert not inspector.call(pool).locked
        with locks.try_lock("pool", limit=2):
            assert inspector.call(pool).locked
            assert len(inspector.call(pool).holders) == 2
    with locks.lock("account:2"):
        assert inspector.call(move, 1, 2).locked
        assert not inspector.call(move, 1, 3).locked
    mail()
    until(lambda: not inspector.key("mail").held)
    assert inspector.call(mail).locked
    assert 500 < inspector.key("mail").cooldown_left < 610
    assert redlock(app, "list", "mail").row("mail")[1] == "cooling"


def test_only_a_star_is_special_in_a_pattern_and_nothing_in_a_key_or_prefix(
    make_app, steady, prefix
):
    app = make_app(steady[:1], redlock_prefix=f"{prefix}[a]*\\")
    keys = ["job1", "job[1]", "job?", "job*", "job\\", "job.", "a:b:c", "é\udcff"]
    inspector = Inspector(app)
    with Redlock.for_app(app).lock(keys):
        assert names(inspector.keys()) == sorted(keys)
        assert names(inspector.keys("job*")) == sorted(keys[:6])
        assert names(inspector.keys("*:b*")) == ["a:b:c"]
        assert names(inspector.keys("job")) == []
        for key in set(keys) - {"job*"}:
            assert names(inspector.keys(key)) == [key]
        assert redlock(app, "show", "j*").code == 1


def test_control_characters_and_markup_are_shown_not_obeyed(app):
    key = "[red]a[/]:smile:\x1b[2J\x07\r\n\x9b\u202e[/x]"
    with Redlock.for_app(app).lock(key):
        outputs = [
            redlock(app, "list").out,
            redlock(app, "show", key).out,
            redlock(app, "top").out,
            redlock(app, "release", key, typed="n").err,
        ]
        as_json = redlock(app, "list", "--json")
    for output in outputs:
        assert r"[red]a[/]:smile:\x1b[2J\x07\r\n\x9b\u202e[/x]" in output
        assert output.replace("\n", "").isprintable()
    assert as_json.json["keys"][0]["key"] == key
    assert as_json.out.strip().isprintable()


def test_leftovers_on_a_minority_and_dead_records_hold_nothing(app, steady, prefix):
    plant(steady[2], prefix, ["leftover"])
    for node in steady[:3]:
        plant(node, prefix, ["dead"], lasts=-5)
    (state,) = Inspector(app).keys()
    assert (state.key, state.held) == ("leftover", False)
    assert (state.holders[0].state, state.holders[0].nodes) == ("minority", 1)


def test_an_older_leftover_is_not_taken_for_the_holder(app, steady, prefix):
    plant(steady[2], prefix, ["k"])
    until(lambda: Inspector(app).key("k").holders[0].held_for > 0.05)
    with Redlock.for_app(app).lock("k"):
        assert [h.state for h in Inspector(app).key("k").holders] == ["running", "minority"]
        assert "planted" not in redlock(app, "top").out


def test_a_waiter_that_goes_first_has_not_waited_since_1970(app):
    locks, inspector = Redlock.for_app(app), Inspector(app)

    def nest():
        with locks.lock("outer"), locks.lock("inner", wait=30):
            pass

    thread = threading.Thread(target=nest)
    with locks.lock("inner"):
        thread.start()
        until(lambda: inspector.key("inner").in_line)
        waited = inspector.key("inner").longest_wait
    thread.join()
    assert waited < 60


def test_show_lists_the_claims_that_its_key_names(app):
    declare(app, "plain", lock_unique="until_done").delay(1)
    declare(app, "own", lock_key="a:{key}", lock_unique="until_done").delay(1)
    declare(app, "named", lock_unique="until_done", lock_unique_key="b:{key}").delay(1)

    def shown(key):
        return [claim["task"] for claim in redlock(app, "show", key, "--json").json["claims"]]

    (default_key,) = names(Inspector(app).call(app.tasks["plain"], 1).keys)
    assert shown(default_key) == ["plain"]
    assert shown("named") == shown("b:1") == shown("named:b:1") == ["named"]
    assert shown("a:1") == shown("b:*") == []


def test_a_minority_may_be_down_but_without_a_quorum_nothing_is_called_free(make_app, servers):
    nodes = servers(3)
    app = make_app(nodes)
    with Redlock.for_app(app).lock("k"):
        until(lambda: Inspector(app).key("k").holders[0].nodes == 3)
        nodes[0].kill()
        assert redlock(app, "list").row("k")[-2] == "2/3"
    nodes[1].kill()

    with pytest.raises(LockUnavailable):
        Inspector(app).keys()
    for arguments in (["list"], ["show", "k"], ["release", "k", "--yes"]):
        outcome = redlock(app, *arguments, "--json")
        assert (outcome.code, outcome.json["error"]) == (69, "LockUnavailable")
        assert "No quorum" in outcome.err
    top = redlock(app, "top")
    assert (top.code, top.row(f"127.0.0.1:{nodes[1].port}")[1]) == (69, "down")


@pytest.mark.wide
def test_a_hundred_thousand_keys_are_read_in_small_steps(make_app, servers, prefix):
    (server,) = servers(1, "slowlog-log-slower-than -1")
    for start in range(0, 100_000, 10_000):
        numbers = range(start, start + 10_000)
        plant(server, prefix, [f"key:{n:06}" for n in numbers])
        server.client.mset({f"unrelated:{n}": "" for n in numbers})
    app = make_app([server])
    server.client.config_resetstat()

    assert sum(1 for _ in Inspector(app).keys("*")) == 100_000
    first = redlock(app, "list", "key:05*")

    assert first.out.count("key:05") == 100
    assert "There are more" in first.out
    # Counts, not times, which a loaded machine would stretch: no step can have been a large one.
    calls = {name[8:]: stat["calls"] for name, stat in server.client.info("commandstats").items()}
    assert not calls.keys() & {"keys", "hgetall", "hkeys", "hvals"}
    assert min(calls["hscan"] / 2, calls["scan"]) > 90
    assert calls["evalsha"] >= 500


def test_look_ups_work_on_a_cluster(make_app, servers):
    (server,) = servers(1, "cluster-enabled yes")
    server.client.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
    until(lambda: "ok" in str(server.client.execute_command("CLUSTER INFO")["cluster_state"]))
    app = make_app([f"redis+cluster://127.0.0.1:{server.port}"])
    task = declare(app, "once", lock_unique="until_done")
    sent = task.delay()
    with Redlock.for_app(app).lock("k"):
        listed = redlock(app, "list", "--json").json
    assert (listed["keys"][0]["key"], listed["claims"][0]["task_id"]) == ("k", sent.id)
    assert redlock(app, "doctor").code == 0


def test_top_ranks_by_the_line_and_by_time_held(site):
    site.declare(job={"lock_key": "{key}"}).start("threads")
    inspector = Inspector(site.app)
    with site.locks.lock("oldest"):
        until(lambda: inspector.key("oldest").holders[0].held_for > 0.01)
        with site.locks.lock("busy", "busiest"):
            calls = [site.job.delay(key) for key in ("busy", "busiest", "busiest")]
            until(lambda: inspector.key("busy").in_line == 1)
            until(lambda: inspector.key("busiest").in_line == 2)
            top = redlock(site.app, "top", "--json").json
    assert [key["key"] for key in top["contended"]] == ["busiest", "busy"]
    assert (top["longest"][0]["key"], top["held"]) == ("oldest", 3)
    assert [node["voting"] for node in top["nodes"]] == [True]
    results(calls)


def test_top_follows_changes_in_a_terminal_until_ctrl_c(site, stack):
    site.declare({"redlock_restart_guard": False})
    ours, theirs = pty.openpty()
    stack.callback(os.close, ours)
    stack.callback(os.close, theirs)
    command = for_site(site, "redlock", "top", "--interval", "0.1")
    command["env"] |= {"TERM": "xterm", "COLUMNS": "120", "LINES": "30"}
    process = stack.enter_context(subprocess.Popen(**command, stdout=theirs, stderr=theirs))
    stack.callback(process.kill)
    screen = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return text in screen

    until(lambda: shows(b"Keys held: 0"))
    with site.locks.lock("newcomer"):
        until(lambda: shows(b"newcomer"))
    site.redis.kill()
    until(lambda: shows(b"No quorum"))
    process.send_signal(signal.SIGINT)
    until(lambda: shows(b"\x1b[?1049l"))  # the screen is given back
    assert process.wait(30) == 0


def test_bad_usage_and_bad_settings_have_their_own_exit_codes(app, make_app):
    assert redlock(app, "release").code == 2
    broken = redlock(make_app(["redis://:hunter2@127.0.0.1:port"]), "list", "--json")
    assert (broken.code, broken.json["error"]) == (78, "ConfigurationError")
    assert "hunter2" not in broken.out + broken.err


def test_an_apps_preload_options_are_accepted(site):
    site.declare(
        sabotage="import click\n"
        "def build(*given, build=build, **more):\n"
        "    app = build(*given, **more)\n"
        "    app.user_options['preload'].add(click.Option(['--stage']))\n"
        "    return app"
    )
    assert celery(site, "redlock", "--stage", "a", "list", "--json").json["keys"] == []


@pytest.mark.parametrize("module", ["celery.bin.celery", "celery_redlock.testing.plugin"])
def test_the_entry_points_load_nothing_heavy(module):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "celery_redlock" in loaded
    assert not loaded & {"rich", "celery_redlock._node", "celery_redlock.testing.servers"}


def test_holders_are_shown_while_the_broker_is_down(make_app, steady, servers, caplog):
    (broker,) = servers(1)
    app = make_app(steady[:1], broker_url=broker.url)
    broker.kill()
    with Redlock.for_app(app).lock("k"):
        assert redlock(app, "show", "k").code == 0
        assert redlock(app, "list").row("k")[1] == "running"
        assert redlock(app, "purge", "k", "-y").code == 69
    assert "Calls that wait are left out" in caplog.text
