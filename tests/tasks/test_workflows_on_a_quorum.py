"""A workflow keeps its lock while the nodes fail one at a time."""

import json
import signal
import time

import pytest
from celery import chain, group

from celery_redlock import Limit, locked

from ..support.looking import await_guards, lock_key
from ..support.proxy import Proxy
from ..support.site import results
from ..support.waiting import throughout, until
from .test_waiting import ONE_KEY, resting


def declare(site, servers, ttl=3):
    nodes = servers(3)
    site.declare({"redlock_nodes": [node.url for node in nodes], "redlock_ttl": ttl}, job=ONE_KEY)
    return nodes


def has_workflow(site, node, key="k"):
    prefix = site.app.conf.redlock_prefix
    record = node.client.hget(f"{prefix}:{{v1}}:state", lock_key(prefix, key)) or b""
    return b"\nk " in b"\n" + record


def due_times(site, node):
    """Say, by task id, when each step that the node knows of is due."""
    texts = node.client.hvals(f"{site.app.conf.redlock_prefix}:{{v1}}:places:places")
    places = (text.split(b" ", 5) for text in texts)
    return {json.loads(sent)[1]: int(due) / 1000 for _, due, *_, sent in places}


def restart_in_turn(site, nodes, *steps):
    for node in nodes:
        node.restart()
        until(lambda node=node: has_workflow(site, node) and {*steps} <= {*due_times(site, node)})
        await_guards(site.locks)


def replace_worker(site, worker):
    worker.kill(signal.SIGTERM)
    worker.container.exit_code()
    site.start(concurrency=1)


def test_a_workflow_that_began_on_a_bare_majority_outlives_one_of_those_nodes(site, servers):
    nodes = declare(site, servers, ttl=30)
    site.start()
    key = f"{site.app.conf.redlock_prefix}:{{v1}}:lock:k"
    nodes[2].client.set(key, "a release that is late")
    call = locked(chain(site.plain.si(n, gate=f"go{n}") for n in range(3)), "k").delay()
    site.witness.wait("start")
    nodes[2].client.delete(key)
    site.witness.open("go0")
    site.witness.wait("start", key=1)
    nodes[0].kill()
    site.witness.open("go1")
    site.witness.open("go2")
    assert call.get(20) == 2


def test_a_node_that_is_in_its_restart_guard_gets_the_lock_too(site, servers):
    nodes = declare(site, servers, ttl=600)
    site.start()
    site.job.delay(0).get(20)
    state = f"{site.app.conf.redlock_prefix}:{{v1}}:state"
    nodes[2].client.hset(state, "open", int(time.time() + 600) * 1000)
    call = locked(site.plain.si(1).set(countdown=600), "k").delay()
    until(lambda: all(has_workflow(site, node) for node in nodes))
    assert not call.ready()


@pytest.mark.wide
@pytest.mark.parametrize("meanwhile", ["a deploy", "a sibling"])
def test_a_queued_step_outlives_a_restart_of_each_node(site, servers, meanwhile):
    nodes = declare(site, servers)
    worker, late = site.start(), site.plain.si(2).set(queue="late")
    if meanwhile == "a sibling":
        late_id = late.freeze().id
        call = locked(group(site.plain.si(1, gate="go"), late), "k").delay()
        site.witness.wait("start")
    else:
        late_id = (call := locked(site.plain.si(1) | late, "k").delay()).id
        site.witness.wait("end")
        replace_worker(site, worker)
    restart_in_turn(site, nodes, late_id)
    site.witness.open("go")
    throughout(4, lambda: not site.is_free("k"))
    site.start(args=["-Q", "late"])
    assert call.get(30) == ([1, 2] if meanwhile == "a sibling" else 2)
    until(lambda: not any(has_workflow(site, node) for node in nodes))


@pytest.mark.wide
@pytest.mark.parametrize("route", [{"queue": "late"}, {}], ids=["queued", "in a worker"])
def test_so_does_one_with_a_countdown_which_it_keeps(site, servers, route):
    nodes = declare(site, servers, ttl=3 if route else 9)  # so that the worker's report comes first
    site.start()
    call = locked(site.plain.si(1) | site.plain.si(2).set(**route, countdown=600), "k").delay()
    site.witness.wait("end")
    restart_in_turn(site, [*nodes, nodes[0]], call.id)  # at first it may be told of the step again
    assert all(due_times(site, node)[call.id] > time.time() + 300 for node in nodes)
    assert not site.is_free("k")


def test_every_step_of_a_large_workflow_is_copied(site, servers):
    nodes = declare(site, servers, ttl=6)
    site.start(concurrency=1)
    call = locked(site.plain.si(1) | site.plain.si(2).set(queue="late"), "k").delay()
    site.witness.wait("end")
    stem = f"{site.app.conf.redlock_prefix}:{{v1}}:places:"
    until(lambda: all(node.client.zcard(stem + "sequences") == 2 for node in nodes))
    member = nodes[0].client.zrange(stem + "sequences", -1, -1)[0].decode()
    text = nodes[0].client.hget(stem + "places", member[:16] + member[32:])
    nonces = [f"{n:012x}" for n in range(12_000)]  # a group this large takes long to send
    for node in nodes:
        node.client.hset(stem + "places", mapping={member[:16] + each: text for each in nonces})
        node.client.zadd(stem + "sequences", {member[:32] + each: 0 for each in nonces})
    nodes[0].restart()
    until(lambda: has_workflow(site, nodes[0]) and call.id in due_times(site, nodes[0]))
    until(lambda: nodes[0].client.zcard(stem + "sequences") == 12_002)
    nodes[1].client.zrem(stem + "sequences", last := member[:32] + nonces[-1])
    nodes[1].client.hdel(stem + "places", member[:16] + nonces[-1])
    until(lambda: nodes[1].client.zscore(stem + "sequences", last) is not None)


@pytest.mark.wide
def test_a_node_that_comes_back_with_an_earlier_step_gets_the_present_one(site, servers):
    nodes = declare(site, servers, ttl=2)
    site.start("threads", concurrency=6)
    step, keys = site.plain.si, "kabcde"  # several, as the stale nonce must sort after the live one
    calls = [locked(step(k, gate="go") | step(k).set(queue="late"), k).delay() for k in keys]
    site.witness.wait("start", 6)
    for node in nodes:
        node.client.save()
    site.witness.open("go")
    site.witness.wait("end", 6)
    throughout(5, lambda: not site.is_free("k"))  # until the worker repeats nothing to a node
    restart_in_turn(site, nodes, *(call.id for call in calls))
    site.start(args=["-Q", "late"])
    assert results(calls) == [*keys]


@pytest.mark.wide
def test_a_worker_that_has_met_no_workflow_frees_the_key_of_a_dead_one(site):
    worker = site.declare({"redlock_ttl": 3}, job=ONE_KEY).start(concurrency=1)
    locked(site.plain.si(1) | site.plain.si(2).set(queue="late"), "k").delay()
    site.witness.wait("end")
    replace_worker(site, worker)
    until(lambda: site.redis.client.delete("late"))
    assert site.job.delay(3).get(30) == 3


@pytest.mark.wide
def test_it_outlives_a_restart_though_a_node_was_outvoted_on_its_slot(site, servers):
    nodes = declare(site, servers)
    site.start()
    prefix, moment = site.app.conf.redlock_prefix, int(time.time() * 1000)
    late_release = f'h {moment + 3000} {moment} 0 2 {"0" * 32} ["host", 1, null, null]\n'
    nodes[2].client.hset(f"{prefix}:{{v1}}:state", lock_key(prefix, "k"), late_release)
    call = locked(site.plain.si(1) | site.plain.si(2).set(queue="late"), Limit("k", 2)).delay()
    site.witness.wait("end")
    until(lambda: all(has_workflow(site, node) for node in nodes))
    restart_in_turn(site, nodes[:1], call.id)
    site.start(args=["-Q", "late"])
    assert call.get(30) == 2


@pytest.mark.wide
def test_workflows_are_copied_while_the_broker_is_down(site, servers):
    broker, *nodes = servers(4)
    conf = {"redlock_nodes": [node.url for node in nodes], "redlock_ttl": 3}
    site.declare({**conf, "broker_url": broker.url}, job=ONE_KEY).start(concurrency=1)
    for key in "abcd":
        locked(site.plain.si(key) | site.plain.si(key).set(queue="late"), key).delay()
    until(lambda: broker.client.llen("late") == 4 and not broker.client.hlen("unacked"))
    broker.kill()
    nodes[0].restart()
    until(lambda: all(has_workflow(site, nodes[0], key) for key in "abcd"))


@pytest.mark.wide
def test_and_by_a_busy_solo_worker_that_has_met_none(site, servers):
    nodes = declare(site, servers)
    site.start("solo")
    site.job.delay(0, gate="never")
    site.witness.wait("start")
    first = site.start(concurrency=1, args=["-Q", "early"])
    locked(site.plain.si(1).set(queue="early") | site.plain.si(2).set(queue="late"), "w").delay()
    until(lambda: site.redis.client.exists("late"))
    first.kill(signal.SIGTERM)
    first.container.exit_code()
    nodes[0].restart()
    until(lambda: has_workflow(site, nodes[0], "w"))


@pytest.mark.wide
def test_a_slow_node_does_not_keep_a_dead_workflows_key(site, servers, stack):
    *quick, slow = servers(3)
    proxy = stack.enter_context(Proxy(slow.port))
    site.declare({"redlock_nodes": [node.url for node in (*quick, proxy)]}, job=ONE_KEY)
    site.start(concurrency=1)
    locked(site.plain.si(1) | site.plain.si(2).set(queue="late"), "k").delay()
    site.witness.wait("end")
    proxy.delay = 0.6  # each way, so it answers within the node timeout
    until(lambda: site.redis.client.delete("late"))
    assert site.job.delay(3).get(60) == 3


@pytest.mark.wide
def test_a_step_that_one_node_has_given_up_is_not_copied_back(site, servers):
    first, second, down = declare(site, servers, ttl=30)
    site.start(concurrency=1)
    call = locked(site.plain.si(1) | site.plain.si(2).set(queue="late"), "k").delay()
    site.witness.wait("end")
    down.kill()
    until(lambda: site.redis.client.delete("late"))
    places = f"{site.app.conf.redlock_prefix}:{{v1}}:places:places"
    ((id_, text),) = (
        p
        for p in second.client.hgetall(places).items()
        if b'"plain"' in p[1] and call.id.encode() in p[1]
    )

    def is_given_up():
        second.client.hset(places, id_, text)  # as if no verdict had reached this node
        return not first.client.hexists(places, id_)

    until(is_given_up)
    throughout(4, is_given_up)
    until(lambda: site.is_free("k"))


def test_a_node_that_has_missed_a_workflows_end_lets_go_of_its_key(site, servers):
    *others, behind = nodes = declare(site, servers)
    worker = site.start(concurrency=1)
    locked(site.plain.si(1) | site.plain.si(2).set(queue="late"), "k").delay()
    site.witness.wait("end")
    worker.kill(signal.SIGTERM)  # or it could copy between two of the next commands
    worker.container.exit_code()
    assert all(has_workflow(site, node) for node in nodes)
    prefix = site.app.conf.redlock_prefix
    for node in others:
        node.client.hdel(f"{prefix}:{{v1}}:state", lock_key(prefix, "k"))
        node.client.delete(*node.client.keys(f"{prefix}:{{v1}}:places:*"))
    site.start(concurrency=1)
    until(lambda: not has_workflow(site, behind))


def test_a_node_that_has_lost_only_the_key_gets_it_back(site, servers):
    nodes = declare(site, servers)
    site.start(concurrency=1)
    locked(site.plain.si(1) | site.plain.si(2).set(queue="late"), "k").delay()
    site.witness.wait("end")
    prefix = site.app.conf.redlock_prefix
    for _ in range(2):  # the step's own end may still put it back once
        until(lambda: has_workflow(site, nodes[2]))
        nodes[2].client.hdel(f"{prefix}:{{v1}}:state", lock_key(prefix, "k"))
    until(lambda: has_workflow(site, nodes[2]))


SLOW_COPY = """
from celery_redlock._celery.run import workflow_keys
from celery_redlock._quorum.places import Places
import time

def restore(context, lease, places, original=workflow_keys.restore):
    if b"copy" in lease._entry.attempt.owner:
        context.app.witness.note("copying")
        time.sleep(600)
    original(context, lease, places)

workflow_keys.restore, Places.differences = restore, lambda *_: iter([[]])
"""


def test_no_call_is_dropped_for_the_worker_that_copies(site, servers):
    conf = {"redlock_nodes": [node.url for node in servers(3)]}
    site.declare(conf, SLOW_COPY, job={**ONE_KEY, "lock_conflict": "drop"}).start()
    locked(site.plain.si(1) | site.plain.si(2).set(queue="late"), "k").delay()
    site.witness.wait("copying")
    call = site.job.delay()
    until(lambda: call.ready() or resting(site))
    assert not call.ready()
