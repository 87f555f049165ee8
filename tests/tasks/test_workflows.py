"""Promise 14: a workflow's lock covers it from first step to last."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery, chain, chord, group

from celery_redlock import (
    ConfigurationError,
    Limit,
    LockLost,
    Shared,
    current_lease,
    locked,
)
from celery_redlock._lease import waiters
from celery_redlock.inspect import Inspector

from ..operating.command import redlock
from ..support.site import POOLS, results
from ..support.waiting import throughout, until
from .test_order import ORDERED, on_both, places_left
from .test_waiting import ONE_KEY, resting

BY_KEY = {"lock_key": "{key}"}


def spells(site):
    """List the tags in the order in which their bodies started and ended, without repeats."""
    tags = (event.tag for event in site.witness.events() if event.event in ("start", "end"))
    return [tag for tag, _ in itertools.groupby(tags)]


def imports(site, tag):
    step = site.plain.si(1, tag, 0.02)
    return chain(
        step.clone(),
        site.plain.si(1, tag, do="retry_once"),
        chord([step.clone(), chain(step.clone(), step.clone())], step.clone()),
        site.plain.si(1, tag, do="replace_here"),
        site.plain.si(tag, tag),
    )


@on_both
@pytest.mark.parametrize("pool", POOLS)
def test_workflows_and_tasks_on_one_key_never_interleave(site, pool):
    site.declare(job=ONE_KEY).start(pool)
    calls = [locked(imports(site, tag), "k").delay() for tag in "abc"]
    calls.append(site.job.delay("d", "d"))
    assert results(calls) == list("abcd")
    assert sorted(spells(site)) == list("abcd")
    until(lambda: site.is_free("k"), 3)
    assert not site.witness.events("vanished")


def test_without_the_lock_they_do(site):
    site.declare(job=ONE_KEY).start()
    results([imports(site, tag).delay() for tag in "abc"])
    assert len(spells(site)) > 3


@pytest.mark.parametrize("backend", ["redis", "file"])
def test_results_and_arguments_pass_through(site, backend):
    conf = {"result_backend": f"file://{site.folder}"} if backend == "file" else {}
    site.declare(conf, job=ONE_KEY).start()
    s = site.plain.s
    shapes = {
        "task": (s(), 7),
        "immutable": (site.plain.si(1), 1),
        "chain": (s() | s(), 7),
        "group": (group(s(), s() | s()), [7, 7]),
        "chord": (chord([s(), s()], s()), [7, 7]),
        "ends in a group": (s() | group(s(), s()), [7, 7]),
        "two groups": (group(s(), s()) | group(site.plain.si(1), site.plain.si(2)), [1, 2]),
        "empty": (group(app=site.app), []),
        "chunks": (site.plain.chunks([(1, 0, 0, None, "keys")] * 2, 1), [[["k"]]] * 2),
        "nested": (locked(s() | locked(s(), "k", "other"), "k"), 7),
    }
    calls = {name: locked(shape, "k").delay(7) for name, (shape, _) in shapes.items()}
    assert {name: call.get(60) for name, call in calls.items()} == {
        name: result for name, (_, result) in shapes.items()
    }
    assert chain(s(3), locked(s() | s(), "k"), s()).delay().get(30) == 3
    assert chord([locked(s(n) | s(), "k") for n in range(3)], s()).delay().get(60) == [0, 1, 2]
    until(lambda: not places_left(site))


def test_steps_share_the_token_and_locked_ones_enter_in_turn(site):
    site.declare(job=ONE_KEY, ordered={**ONE_KEY, "lock_ordered": True}).start()
    before = site.job.delay(do="token").get(30)
    steps = [task.si(0, "step", 0.05, do="token") for task in [site.job] * 3 + [site.ordered]]
    workflow = site.plain.si(do="lock_more") | group(*steps, site.plain.si(do="token"))
    tokens = locked(workflow, "k").delay().get(30)
    assert len(set(tokens)) == 1
    assert before < tokens[0] < site.job.delay(do="token").get(30)
    assert site.witness.peak(tag="step") == 1


@on_both
def test_it_keeps_its_lock_in_a_queue_for_many_ttls_and_others_wait_in_the_backlog(site):
    site.declare({"redlock_ttl": 1}, job=ONE_KEY).start()
    late = f"{site.app.conf.task_default_queue}-late"
    calls = [locked(site.plain.si(1, "a") | site.plain.si(1, "a").set(queue=late), "k").delay()]
    site.witness.wait("end")
    calls.append(locked(site.plain.si(2, "b"), "k").delay())
    until(lambda: resting(site) == 1)
    throughout(7, lambda: not site.is_free("k"))
    assert "between steps" in redlock(site.app, "list").out
    site.start(args=["-Q", late])
    assert results(calls) == [1, 2]
    assert spells(site) == ["a", "b"]


def test_a_failure_frees_it_once_no_step_runs(site):
    site.declare(job=ONE_KEY).start()
    steps = group(site.plain.si(do="fail"), site.plain.si(gate="go")) | site.plain.si("never")
    call = locked(steps, "k").delay()
    site.witness.wait("error")
    throughout(0.5, lambda: not site.is_free("k"))
    site.witness.open("go")
    with pytest.raises(Exception, match="ValueError"):
        call.get(30)
    until(lambda: site.is_free("k"), 3)


@pytest.mark.parametrize("end", ["revoke", "purge", "kill", "terminate"])
def test_every_other_end_frees_it(site, end):
    site.declare(job=ONE_KEY).start()
    queue = "unread" if end == "purge" else site.app.conf.task_default_queue
    second = site.plain.si(2, gate="never").set(task_id="second", queue=queue)
    if end == "revoke":
        site.app.control.revoke("second", reply=True, limit=1, timeout=30)
    locked(site.plain.si(1) | second | site.plain.si(3), "k").delay()
    site.witness.wait("end")
    if end == "purge":
        until(lambda: site.redis.client.delete("unread"))
    elif end == "kill":
        os.kill(site.witness.wait("start", key=2).pid, 9)
    elif end == "terminate":
        site.witness.wait("start", key=2)
        site.app.control.terminate("second")
    until(lambda: site.is_free("k"))
    assert not site.witness.events("start", key=3)
    until(lambda: not places_left(site))


@pytest.mark.parametrize("task", ["plain", "job"])
@pytest.mark.parametrize("loss", ["release", "wipe"])
def test_no_step_starts_after_the_lock_is_lost(site, servers, task, loss):
    (node,) = servers(1)
    site.declare({"redlock_nodes": node.url}, job=ONE_KEY).start()
    call = locked(site.plain.si(1) | site.app.tasks[task].si(2).set(queue="late"), "k").delay()
    until(
        lambda: (
            [h.state for h in Inspector(site.app).key("k").holders] == ["between steps"]
            and site.redis.client.exists("late")
        )
    )
    Inspector(site.app).release("k") if loss == "release" else node.restart()
    site.start(args=["-Q", "late"])
    with pytest.raises(LockLost, match="does not start"):
        call.get(30)
    assert not site.witness.events("start", key=2)


def test_running_steps_put_the_lock_back_on_a_wiped_node(site, servers):
    (node,) = servers(1)
    site.declare({"redlock_nodes": node.url}, job=ONE_KEY).start()
    steps = group(site.plain.si(n, gate="go") for n in range(2)) | site.plain.s()
    call = locked(steps, "k").delay()
    site.witness.wait("start", 2)
    node.restart()
    with site.locks.lock("other"):
        assert not site.is_free("k")
    site.witness.open("go")
    assert call.get(30) == [0, 1]
    until(lambda: site.is_free("k"), 3)


def test_a_running_step_is_interrupted_by_a_release(site):
    site.declare({"redlock_ttl": 2}, job=ONE_KEY).start()
    call = locked(site.plain.si(gate="never"), "k").delay()
    site.witness.wait("start")
    assert redlock(site.app, "release", "k", "-y", "--wait").code == 0
    with pytest.raises(LockLost):
        call.get(30)
    until(lambda: site.is_free("k"), 3)


def test_what_follows_it_and_what_a_step_sends_are_outside(site):
    site.declare(job=ONE_KEY).start()
    (locked(site.plain.si(do="send_plain"), "k") | site.plain.si(tag="after", gate="never")).delay()
    site.witness.wait("start", 3)
    until(lambda: site.is_free("k"), 3)


def test_a_limit_admits_so_many_workflows(site):
    site.declare(job=ONE_KEY).start()
    workflow = site.plain.si(1, "first") | site.plain.si(2, gate="go")
    calls = [locked(workflow, Limit("k", 2)).delay() for _ in range(3)]
    site.witness.wait("start", 2, key=2)
    until(lambda: resting(site) == 1)
    site.witness.open("go")
    assert results(calls) == [2, 2, 2]


def test_it_runs_eagerly_and_refuses_bad_input():
    app = Celery(set_as_current=False)
    app.conf.update(redlock_nodes="memory://", task_always_eager=True)

    @app.task(shared=False)
    def step(so_far):
        return [*so_far, *current_lease().keys]

    assert locked(step.s() | step.s(), "k").delay([]).get() == ["k", "k"]
    for bad in [(step, "k"), (step.s(), ""), (step.s(), 7), (chain(app=app), "k")]:
        with pytest.raises(ConfigurationError):
            locked(*bad)


@pytest.mark.wide
def test_a_step_that_keeps_its_worker_from_reporting_keeps_the_lock(site):
    site.declare({"redlock_ttl": 2}, job=ONE_KEY).start()
    site.start("threads", args=["-Q", "stuck"])
    steps = site.plain.si(10, do="hold_gil").set(queue="stuck") | site.plain.s()
    assert locked(steps, "k").delay().get(60) is True


@pytest.mark.parametrize("base", ["in own context", "cached", "hesitant"])
def test_the_lock_outlasts_a_step_whatever_its_class_does_around_the_body(site, base):
    site.declare(job=ONE_KEY, step={"base": base}).start()
    call = locked(site.step.si(0) | site.plain.si(2, gate="go"), "k").delay()
    site.witness.wait("start", key=2)
    throughout(0.5, lambda: not site.is_free("k"))
    site.witness.open("go")
    assert call.get(30) == 2
    until(lambda: site.is_free("k") and not places_left(site))
    assert not site.witness.events("vanished")


def test_a_revoked_step_frees_the_key_before_its_countdown_ends(site):
    worker = site.declare(job=ONE_KEY).start()
    second = site.plain.si(2).set(task_id="second", countdown=600)
    locked(site.plain.si(1) | second | site.plain.si(3), "k").delay()
    worker.assert_log_exists("second] received")
    site.app.control.revoke("second", reply=True, limit=1, timeout=10)
    until(lambda: site.is_free("k"))


def test_a_wipe_while_a_step_runs_fails_no_other_step(site, servers):
    (node,) = servers(1)
    site.declare({"redlock_nodes": node.url}, job=ONE_KEY).start()
    late = f"{site.app.conf.task_default_queue}-late"
    call = locked(group(site.plain.si(1, gate="go"), site.plain.si(2).set(queue=late)), "k").delay()
    site.witness.wait("start")
    node.restart()
    site.start(args=["-Q", late])
    site.witness.wait("start", key=2)
    site.witness.open("go")
    assert call.get(30) == [1, 2]


@pytest.mark.parametrize("end", ["revoked", "expired"])
def test_a_countdown_that_is_ended_early_keeps_no_pool_slot(site, end):
    worker = site.declare(job=ONE_KEY).start(concurrency=1)
    expiry = {"expires": 1} if end == "expired" else {}
    second = site.plain.si(2).set(task_id="second", countdown=5, **expiry)
    locked(site.plain.si(1) | second | site.plain.si(3), "other").delay()
    worker.assert_log_exists("second] received")
    if end == "revoked":
        site.app.control.revoke("second", reply=True, limit=1, timeout=10)
    with site.locks.lock("k"):
        throughout(7, lambda: not site.witness.events("start", key=2))  # the countdown ends
        call = site.job.delay(7)
        until(lambda: resting(site) == 1)
    until(call.ready, 20)


def test_a_nested_workflow_that_lost_its_key_does_not_use_its_siblings(site):
    site.declare(job=ONE_KEY).start()
    late = f"{site.app.conf.task_default_queue}-late"
    si = site.plain.si
    first = locked(chain(si("a1"), si("a2").set(queue=late)), "inner")
    second = locked(si("b", gate="end"), "inner")
    locked(group(first, si("pause", gate="second") | second), "outer").delay()
    site.witness.wait("end", key="a1")
    throughout(0.5, lambda: not site.is_free("inner"))
    assert redlock(site.app, "release", "inner", "-y").code == 0
    site.witness.open("second")
    site.witness.wait("start", key="b")
    site.start(args=["-Q", late])
    throughout(3, lambda: not site.witness.events("end", key="b"))
    assert not site.witness.events("start", key="a2")


def test_a_retry_after_a_lost_child_stays_in_its_workflow(site):
    site.declare(job={**ORDERED, "retry_on_worker_lost": True, "default_retry_delay": 0}).start()
    locked(site.job.si(0, gate="go") | site.plain.si(1), "workflow").delay()
    os.kill(site.witness.wait("start").pid, signal.SIGKILL)
    site.witness.wait("start", retries=1)
    throughout(6, lambda: not site.is_free("workflow"))


@pytest.mark.parametrize("rival", ["task", "lock"])
def test_a_call_that_waits_for_a_workflow_keeps_no_turn_that_a_step_needs(site, monkeypatch, rival):
    monkeypatch.setattr(waiters, "PASSED_OVER", 1)
    sabotage = "from celery_redlock._lease import waiters; waiters.PASSED_OVER = 0"
    site.declare({}, sabotage, job=BY_KEY, both={"lock_keys": ["b", "a"]}).start()
    workflow = locked(site.plain.si(gate="go") | site.job.si("b"), "a").delay()
    site.witness.wait("start")
    with ThreadPoolExecutor() as pool:
        with site.locks.lock("b"):
            send = site.both.delay if rival == "task" else site.both.apply
            call = pool.submit(send)
            site.witness.wait("waiting")
        site.witness.wait("waiting", 2)
        site.witness.open("go")
        assert workflow.get(30) == "b"
        assert call.result(30).get(30) == 0


@pytest.mark.wide
def test_a_step_behind_a_running_ordered_call_is_in_no_deadlock(site):
    site.declare(job=BY_KEY | {"lock_ordered": True, "acks_late": True}).start()
    site.job.delay("b", "first", gate="first")
    site.witness.wait("start", tag="first")
    site.job.delay("b", "second", gate="second")
    until(lambda: resting(site) == 1)
    site.witness.open("first")
    site.witness.wait("start", tag="second")
    workflow = locked(site.job.si("b"), "a").delay()
    try:
        until(lambda: site.witness.events("waiting", id=workflow.id))
        throughout(12, lambda: not workflow.ready())
    finally:
        site.witness.open("second")
        assert workflow.get(30) == "b"


@pytest.mark.wide
def test_a_deadlock_through_a_waiting_writer_is_broken(site):
    site.declare(job=BY_KEY, read={"lock_key": Shared("{key}")}).start()
    older = locked(site.plain.si(gate="go") | site.read.si("b"), "a").delay()
    site.witness.wait("start")
    younger = locked(site.job.si("a"), Shared("b")).delay()
    until(lambda: resting(site) == 1)
    writer = site.job.delay("b")
    until(lambda: resting(site) == 2)
    site.witness.open("go")
    until(lambda: older.ready() or younger.ready() or writer.ready(), 40)
