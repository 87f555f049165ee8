"""Promises 2 to 4: a call is dropped only on evidence, and nothing hangs for it."""

import threading

import pytest
from celery import chain, chord, group

from celery_redlock import DuplicateTask

from ..support.looking import await_guards
from ..support.site import results
from ..support.waiting import until

DROP = {"lock_key": "k", "lock_conflict": "drop"}


def test_a_dropped_task_ends_names_the_holder_and_is_routine(site):
    worker = site.declare(job={**DROP, "base": "hooked", "autoretry_for": (Exception,)}).start()
    site.witness.open("hook")
    first = site.job.delay(1, gate="go")
    site.witness.wait("start")

    for call in (site.job.delay(), site.app.send_task("job"), group(site.job.s()).delay()[0]):
        with pytest.raises(DuplicateTask, match=rf"held by job\[{first.id}\] on w0@test"):
            call.get(30)
    with pytest.raises(DuplicateTask, match=first.id):
        site.job()
    assert isinstance(site.job.apply().result, DuplicateTask)

    site.witness.open("go")
    assert first.get(30) == 1
    assert len(site.witness.events("start")) == 1
    assert "was dropped" in worker.logs()
    assert "ERROR" not in worker.logs()
    assert not site.witness.events("on_failure", pid=site.witness.wait("start").pid)


def test_members_of_workflows_wait_instead(site):
    site.declare(job=DROP).start()
    job, plain, lease = site.job, site.plain, site.locks.try_lock("k")
    calls = [
        chain(job.s(1), plain.s()).delay(),
        chain(plain.s(2), job.s()).delay(),
        chord([job.s(3), job.s(3)], plain.s()).delay(),
        chord([plain.s(4)], job.s()).delay(),
        chain(plain.s(5), group(job.s(), job.s())).delay(),
        chord([plain.s(0), plain.s(0)], group(job.si(5), job.si(5))).delay(),
        job.apply_async([6], link=plain.s()),
        job.apply_async([7], link_error=plain.s()),
        job.chunks([(8,), (9,)], 2).delay(),
    ]
    plain.apply_async([10], link=job.s())
    eager = []
    steps = chain(job.s(11), job.s())
    thread = threading.Thread(target=lambda: eager.append(steps.apply().get()), daemon=True)
    thread.start()
    until(lambda: len({event.id for event in site.witness.events("waiting")}) == 14)
    lease.release()

    assert results(calls) == [1, 2, [3, 3], [4], [5, 5], [5, 5], 6, 7, [[8, 9]]]
    site.witness.wait("end", task="job", key=10)
    thread.join()
    assert eager == [11]
    assert site.witness.peak(task="job") == 1


UNMARKED = """
from celery_redlock._celery import results
from celery_redlock._celery.run.body import Run
Run.finish = results.has_ended = lambda *_: False
"""


@pytest.mark.parametrize(
    ("sabotage", "dropped"),
    [
        ("", False),
        (UNMARKED, True),
    ],
    ids=["with the mark", "without it"],
)
def test_a_call_sent_after_get_is_not_dropped_as_the_finished_run(site, sabotage, dropped):
    site.declare(sabotage=sabotage, job={**DROP, "base": "hooked"}).start()
    site.job.delay().get(30)  # its on_success still holds the lock
    second = site.job.delay()
    until(lambda: second.ready() or site.witness.events("waiting"))
    site.witness.open("hook")
    assert isinstance(second.get(30, propagate=False), DuplicateTask) == dropped


@pytest.mark.parametrize("snapshot", [False, True])
def test_nor_as_one_that_was_put_back_on_a_restarted_node(site, servers, snapshot):
    (node,) = servers(1)
    site.declare({"redlock_nodes": node.url}, job={**DROP, "base": "hooked"}).start()
    first = site.job.delay(gate="go")
    site.witness.wait("start")
    if snapshot:
        node.client.save()
    site.witness.open("go")
    first.get(30)  # its on_success still holds the lock
    node.restart()
    await_guards(site.locks)
    second = site.job.delay()
    until(lambda: second.ready() or site.witness.events("waiting"))
    site.witness.open("hook")
    assert second.get(30) == 0


@pytest.mark.parametrize("moment", ["queued", "running"])
def test_nor_as_one_that_a_snapshot_brings_back(site, servers, moment):
    (node,) = servers(1)
    conf = {"redlock_nodes": node.url, "redlock_ttl": 12}
    site.declare(conf, job={"base": "singleton"})
    await_guards(site.locks)
    first = site.job.delay(gate="go")
    until(lambda: any(node.client.ttl(key) > 60 for key in node.client.keys("*:claim:*")))
    if moment == "queued":
        node.client.save()
    site.start(concurrency=1)
    site.witness.wait("start")
    if moment == "running":
        node.client.save()
    site.witness.open("go")
    first.get(30)
    until(lambda: not node.client.keys("*:lock:*"))
    node.restart()
    await_guards(site.locks)
    second = site.job.delay(gate="go")
    assert (second.deduplicated, second.get(30)) == (False, 0)


def test_a_cooldown_that_outlives_a_restart_still_drops(site, servers):
    (node,) = servers(1)
    conf = {"redlock_nodes": node.url, "redlock_ttl": 600}
    site.declare(conf, job={**DROP, "lock_cooldown": 300}).start(concurrency=1)
    site.job.delay().get(30)
    until(lambda: not node.client.keys("*:lock:*"))
    node.client.save()
    node.restart()
    with pytest.raises(DuplicateTask, match="cooling down"):
        site.job.delay().get(30)


def test_nor_as_a_run_that_was_killed_or_timed_out(site):
    site.declare(job=DROP).start()
    for _ in range(2):
        call = site.job.apply_async(kwargs={"do": "stuck_in_c"}, time_limit=0.5)
        call.get(30, propagate=False)
        assert site.job.delay(1).get(30) == 1


def test_a_retry_a_replacement_and_a_self_queued_call_are_not_dropped(site):
    site.declare(job=DROP).start()
    queued_id, _ = site.job.delay(1, do="queue_itself").get(30)
    assert site.app.AsyncResult(queued_id).get(30) == 1
    assert site.job.delay(2, do="retry_once").get(30) == 2
    assert site.job.delay(3, do="replace").get(30) == 3


def test_an_outage_is_no_evidence(site, servers):
    nodes = servers(3)
    site.declare({"redlock_nodes": [node.url for node in nodes]}, job=DROP).start()
    lease = site.locks.try_lock("k")
    nodes[0].freeze()
    nodes[1].freeze()
    call = site.job.delay(1)
    site.witness.wait("waiting")
    lease.release()
    nodes[0].thaw()
    nodes[1].thaw()
    assert call.get(30) == 1


def test_a_split_vote_is_no_evidence_but_a_holder_that_shows_later_is(site, servers, connect):
    nodes = servers(3)
    site.declare({"redlock_nodes": [node.url for node in nodes]}, job=DROP).start()
    prefix = site.app.conf.redlock_prefix
    parts = [type(site.locks)(node.url, prefix=prefix).try_lock("k") for node in nodes]
    call = site.job.delay(1)
    site.witness.wait("waiting", 2)
    assert not call.ready()
    for part in parts:
        part.release()
    assert call.get(30) == 1


def test_of_simultaneous_calls_on_a_quorum_one_runs(site, steady):
    site.declare({"redlock_nodes": [node.url for node in steady]}, job=DROP).start(workers=2)
    calls = [site.job.delay(gate="go") for _ in range(20)]
    until(lambda: sum(call.ready() for call in calls) == 19)
    site.witness.open("go")
    assert [call.get(30, propagate=False) for call in calls].count(0) == 1
