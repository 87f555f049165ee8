"""The migration pages' code, run against the real old libraries."""

import itertools

import pytest

from celery_redlock import Redlock
from celery_redlock.testing import RedisServer

from ..support.processes import ROOT
from ..support.waiting import need, until
from ..support.witness import Witness
from .migration import STAGES, declare, make_app
from .programs import worker

OLD_KEYS = {"celery-once": "qo_*", "celery-singleton": "SINGLETONLOCK_*"}
#: The producer's and the worker's stage, for all that can meet if each step is finished in turn.
NEIGHBOURS = [
    (STAGES[i], STAGES[j]) for i, j in itertools.product(range(4), repeat=2) if abs(i - j) <= 1
]


class Deployment:
    def __init__(self, library, redis, folder):
        self.page, self.witness = f"migrate-from-{library}", Witness(folder)
        self._library, self._redis = library, redis

    def task(self, producer, consumer):
        app = make_app(self._redis.url)
        # A subscribed result that is collected later would try to reach a stopped server.
        app.backend.on_task_call = app.backend.remove_pending_result = lambda *_: None
        return declare(app, self.page, producer, consumer)

    def old_keys(self):
        return set(self._redis.client.keys(OLD_KEYS[self._library]))

    def finish(self, result):
        until(result.ready)
        return result.state


@pytest.fixture(scope="module", params=OLD_KEYS)
def deployment(request, tmp_path_factory):
    need("redis-server")
    folder = tmp_path_factory.mktemp("migration")
    with RedisServer() as redis, pytest.MonkeyPatch.context() as patch:
        # Both libraries keep their first connection for good.
        patch.setattr("celery_once.backends.redis.redis", None)
        patch.setattr("celery_singleton.backends._backend", None)
        deployment = Deployment(request.param, redis, folder)
        env = {"MIGRATION_PAGE": deployment.page, "REDIS_URL": redis.url, "PYTHONPATH": str(ROOT)}
        with worker(folder, "tests.examples.migration", **env) as deployment.worker:
            deployment.worker.says(" ready.")
            with Redlock(redis.url).lock("ready", wait=30):
                pass
            yield deployment


@pytest.mark.parametrize(("producer", "consumer"), NEIGHBOURS)
def test_duplicates_are_stopped_and_nothing_sticks(deployment, producer, consumer):
    task, witness = deployment.task(producer, consumer), deployment.witness
    shop, old_keys = f"{producer} to {consumer}", deployment.old_keys()

    first = task.delay(shop, "price changed")
    witness.wait("start", shop=shop)
    duplicate = task.delay(shop, "stock changed")
    assert duplicate.id in (first.id, None)  # celery-once answers with no id
    if producer in ("step-2", "after"):
        assert (first.deduplicated, duplicate.deduplicated) == (False, True)
    witness.open(shop)
    assert deployment.finish(first) == "SUCCESS"

    until(lambda: deployment.old_keys() <= old_keys)
    later = task.delay(shop)
    assert later.id not in (first.id, None)
    assert deployment.finish(later) == "SUCCESS"
    assert len(witness.events("start", shop=shop)) == 2


def test_calls_from_both_kinds_of_producer_do_not_overlap(deployment):
    old, new = (deployment.task(producer, "step-1") for producer in ("step-1", "step-2"))
    first = new.delay("both")
    deployment.witness.wait("start", shop="both")
    second = old.delay("both")
    assert second.id not in (first.id, None)
    until(lambda: second.ready() or deployment.witness.events("waiting", id=second.id))

    deployment.witness.open("both")
    assert deployment.finish(first) == "SUCCESS"
    deployment.finish(second)
    assert deployment.witness.peak(shop="both") == 1


def test_skipping_the_steps_leaves_an_old_key_that_swallows_calls(deployment):
    task = deployment.task("before", "after")
    deployment.witness.open("skipped")
    first = task.delay("skipped")
    assert deployment.finish(first) == "SUCCESS"
    deployment.worker.says(f"[{first.id}] succeeded")

    assert task.delay("skipped").id in (first.id, None)
