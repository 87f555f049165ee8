"""`release` stops a holder, and lets nobody in beside it."""

import pytest

from celery_redlock import LockLost, LockUnavailable, Redlock
from celery_redlock._quorum.inspection.lookup import Lookup
from celery_redlock._quorum.locking import RELEASE
from celery_redlock.inspect import Inspector

from ..support.waiting import throughout, until
from .command import redlock
from .tasks import declare


def delete_outright(lookup, name, _lease_ids):
    """Stand in for `Lookup.revoke` with what an operator would do by hand."""
    quorum = lookup._quorum
    key = quorum.key("lock", name)
    for seen in lookup._look([key])[0][0]:
        if seen.kind == b"h":
            lookup._poll(RELEASE((quorum.state_key, key), seen.owner))


def release_a_deaf_holder(site):
    """Release a holder that ends only when the gate opens. Return the call that waits for it."""
    options = {"lock_key": "k", "lock_lost": "continue"}
    site.declare({"redlock_ttl": 600}, job=options).start(concurrency=2)
    site.job.delay(gate="go")
    site.witness.wait("start")
    waiter = site.job.delay()
    until(lambda: Inspector(site.app).key("k").in_line)
    assert redlock(site.app, "release", "k", "--yes").code == 0
    return waiter


def test_the_key_stays_shut_until_the_holder_has_stopped(site):
    waiter = release_a_deaf_holder(site)
    assert redlock(site.app, "list").row("k")[1] == "stopping"
    throughout(1, lambda: len(site.witness.events("start")) == 1)
    site.witness.open("go")
    waiter.get(30)
    assert site.witness.peak() == 1


def test_deleting_the_lock_instead_would_overlap(site, monkeypatch):
    monkeypatch.setattr(Lookup, "revoke", delete_outright)
    release_a_deaf_holder(site).get(30)
    assert site.witness.peak() == 2


def test_a_running_task_is_interrupted_and_the_next_one_runs(site, steady):
    conf = {"redlock_ttl": 12, "redlock_nodes": [node.url for node in steady[:3]]}
    site.declare(conf, job={"lock_key": "k"}).start(concurrency=2)
    stuck = site.job.delay(gate="never")
    site.witness.wait("start")
    waiter = site.job.delay(5)

    released = redlock(site.app, "release", "k", "--wait", "--json", typed="y\n")

    assert stuck.id in released.err
    assert [holder["task_id"] for holder in released.json["told"]] == [stuck.id]
    assert (released.code, released.json["opens_within"]) == (0, 0)
    assert site.witness.events("error", id=stuck.id, kind="LockLost")
    with pytest.raises(LockLost):
        stuck.get(30)
    assert waiter.get(30) == 5
    assert site.witness.peak() == 1


def test_a_holder_that_never_releases_keeps_the_key_until_its_lease_is_over(make_app, steady):
    locks = Redlock.for_app(make_app(steady[:3], redlock_ttl=3))
    first = locks.try_lock("k")
    (told,) = Inspector(locks).release("k").holders
    assert told.state == "stopping"
    with locks.lock("k", wait=30):
        assert first.lost
    first.release()


@pytest.mark.parametrize("typed", ["n\n", "\n", ""])
def test_it_asks_first_and_does_nothing_without_a_yes(app, typed):
    with Redlock.for_app(app).lock("k"):
        outcome = redlock(app, "release", "k", typed=typed)
        assert (outcome.code, outcome.out.strip()) == (1, "Nothing was released.")
        assert "Go ahead?" in outcome.err
        assert Inspector(app).key("k").holders[0].state == "running"


def test_a_free_key_is_nothing_to_release(app):
    outcome = redlock(app, "release", "k", "--yes", "--json")
    assert (outcome.code, outcome.json["told"]) == (1, [])


def test_a_holder_that_came_after_the_question_is_spared(app):
    locks, inspector = Redlock.for_app(app), Inspector(app)
    with locks.try_lock("k"):
        seen = inspector.key("k")
    with locks.lock("k"):
        assert seen.held
        assert not inspector.release(seen).held
        assert "running" in [holder.state for holder in inspector.key("k").holders]


def test_an_order_that_reached_too_few_nodes_is_an_error(make_app, servers, prefix):
    nodes = servers(3)
    app = make_app(nodes, redlock_ttl=600)
    inspector, root = Inspector(app), f"{prefix}:{{v1}}:"
    with Redlock.for_app(app).lock("k"):
        until(lambda: inspector.key("k").holders[0].nodes == 3)
        # The holder could go on with the node that we cannot reach and the one that it refills.
        nodes[0].kill()
        nodes[1].client.hdel(f"{root}state", f"{root}lock:k")
        nodes[1].client.set(f"{root}lock:k", "in the way of a refill")
        with pytest.raises(LockUnavailable, match="Too few nodes were told"):
            inspector.release("k")


def test_it_works_on_a_node_that_is_out_of_memory(make_app, servers):
    (server,) = servers(1)
    app = make_app([server], redlock_ttl=600)
    lease = Redlock.for_app(app).try_lock("k")
    assert Inspector(app).key("k").held
    server.client.config_set("maxmemory", 1)
    assert Inspector(app).release("k").holders[0].state == "stopping"
    lease.release()


def test_claims_are_cleared_by_pattern(site):
    unique = {"lock_unique": "until_done"}
    site.declare(job=unique, other=unique)
    purged = [site.job.delay(n) for n in range(250)]
    site.other.delay()
    assert site.job.delay(0).id == purged[0].id

    outcome = redlock(site.app, "release", "--claims", "job", "--yes", "--json")

    assert {claim["task_id"] for claim in outcome.json["cleared"]} == {call.id for call in purged}
    assert not any(site.job.delay(n).deduplicated for n in range(250))
    assert site.other.delay().deduplicated


def test_a_claim_that_came_after_the_question_is_spared(app):
    task = declare(app, "once", lock_unique="until_start")
    inspector = Inspector(app)
    task.delay()
    seen = list(inspector.claims())
    inspector.clear_claims(seen)
    newer = task.delay()
    inspector.clear_claims(seen)
    assert inspector.call(task).pending_id == newer.id != seen[0].task_id
