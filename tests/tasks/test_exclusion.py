"""Promise 1: bodies on one key never overlap, however they are sent and run."""

import threading

import pytest
from celery import chain, chord, group
from celery._state import _set_task_join_will_block

from ..support.site import POOLS, results
from ..support.waiting import until

ONE_KEY = {"lock_key": "k"}


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.parametrize("pool", POOLS)
def test_no_way_of_sending_overlaps(site, pool):
    site.declare(job=ONE_KEY).start(pool, workers=2)
    job, slow = site.job, {"sleep": 0.01}

    calls = [
        *(job.delay(n, **slow) for n in range(8)),
        *(site.app.send_task("job", [n], slow) for n in range(4)),
        chain(job.s(1, **slow), job.s(**slow), job.s(**slow)).delay(),
        group(job.s(n, **slow) for n in range(3)).delay(),
        chord([job.s(n, **slow) for n in range(3)], job.s(**slow)).delay(),
        job.chunks([(n, None, 0.01) for n in range(4)], 2).delay(),
    ]
    here = [job(7, **slow), job.apply([8], slow).get(), job.run(9, **slow)]

    assert here == [7, 8, 9]
    assert results(calls) == [*range(8), *range(4), 1, [0, 1, 2], [0, 1, 2], [[0, 1], [2, 3]]]
    assert len(site.witness.events("start")) == 29
    assert site.witness.peak() == 1


def test_the_witness_sees_an_overlap_once_the_lock_is_removed(site):
    site.declare().start()
    calls = [site.plain.delay(gate="go") for _ in range(2)]
    site.witness.wait("start", 2)
    site.witness.open("go")
    results(calls)
    assert site.witness.peak() == 2


def test_different_keys_run_side_by_side(site):
    site.declare(job={}).start()
    calls = [site.job.delay(n, gate="go") for n in range(3)]
    site.witness.wait("start", 3)
    site.witness.open("go")
    assert results(calls) == [0, 1, 2]


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_every_outcome_releases(site, pool):
    site.declare(job={**ONE_KEY, "base": "locked"}, auto={**ONE_KEY, **AUTORETRY}).start(pool)
    outcomes = {
        None: "SUCCESS",
        "fail": "FAILURE",
        "retry_once": "SUCCESS",
        "ignore": "PENDING",
        "reject": "FAILURE",
        "replace": "SUCCESS",
        "exit": None,
    }
    for deed, state in outcomes.items():
        call = site.job.delay(do=deed)
        site.witness.wait("end", id=call.id)
        if state and deed != "reject":
            until(lambda call=call, state=state: call.state == state)
        until(lambda: site.is_free("k"), 5)  # far less than the TTL
    assert site.auto.delay(5, do="fail_once").get(30) == 5
    until(lambda: site.is_free("k"), 5)
    assert site.witness.peak() == 1


AUTORETRY = {"autoretry_for": (Exception,), "default_retry_delay": 0}


def test_overrides_without_super_leave_the_lock_on(site):
    site.declare(job={**ONE_KEY, "base": "overriding"}).start()
    calls = [site.job.delay(n, sleep=0.02) for n in range(8)]
    site.job(sleep=0.05)

    assert results(calls) == list(range(8))
    assert site.witness.peak() == 1
    site.witness.wait("after_return", 8, held=True)
    assert len(site.witness.events("before_start")) == 8
    until(lambda: site.is_free("k"), 5)


def test_a_body_may_enter_its_own_lock_and_its_leases_end_with_it(site):
    site.declare(job=ONE_KEY).start()
    assert site.job.delay(do="lock_more").get(30) == [True, True]
    assert site.is_free("forgotten")
    assert site.job.delay(4, do="call_directly").get(30) == 4


def test_eager_calls_wait_in_place(site):
    site.declare({"task_always_eager": True}, job=ONE_KEY)
    threads = [
        threading.Thread(target=site.job.delay, kwargs={"sleep": 0.01, "do": deed})
        for deed in (None, "fail", "retry_once", "ignore", "replace", None)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    _set_task_join_will_block(False)  # Celery's flag for eager calls is not thread-safe
    site.app.conf.task_eager_propagates = True
    with pytest.raises(ValueError, match="3"):
        site.job.delay(3, do="fail")

    assert len(site.witness.events("start")) == 9
    assert site.witness.peak(tag=None) == 1
    assert site.is_free("k")


def test_a_quorum_serves_tasks_with_a_node_down(site, servers):
    nodes = servers(3)
    site.declare({"redlock_nodes": " , ".join(node.url for node in nodes)}, job=ONE_KEY)
    site.start(workers=2)
    calls = [site.job.delay(n, sleep=0.01) for n in range(40)]
    site.witness.wait("end", 10)
    nodes[0].kill()
    assert results(calls) == list(range(40))
    assert site.witness.peak() == 1
