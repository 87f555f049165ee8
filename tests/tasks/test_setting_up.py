"""Where the locks live, and what stops a worker from starting."""

import asyncio
import subprocess
import sys
import time

import pytest
from celery import Celery

from celery_redlock import (
    ConfigurationError,
    LockedTask,
    LockLost,
    Redlock,
    RedlockError,
    SingletonTask,
    current_lease,
)

from ..support.looking import granted
from ..support.site import results
from ..support.topologies import Sentinel, tls_server


def settings_of(**conf):
    app = Celery(set_as_current=False)
    app.conf.update(conf)
    return Redlock.for_app(app)._locker.settings


def test_the_nodes_are_the_setting_or_the_broker_or_the_backend():
    def node(**conf):
        return str(*settings_of(**conf).nodes)

    redis = {"broker_url": "redis://broker", "result_backend": "redis://backend"}
    assert node(**redis, redlock_nodes="redis://own") == "own:6379"
    assert node(**redis) == "broker:6379"
    assert node(broker_url="amqp://", result_backend="rediss://backend:1") == "backend:1"
    assert str(*Redlock.for_app(Celery(backend="redis://b"))._locker.settings.nodes) == "b:6379"
    with pytest.raises(ConfigurationError, match="Set redlock_nodes"):
        node(broker_url="amqp://", result_backend="rpc://")


@pytest.mark.parametrize(
    ("conf", "cause"),
    [
        ({"redlock_node": "redis://a"}, "Did you mean 'redlock_nodes'"),
        ({"redlock_ttl": "long"}, "redlock_ttl must be"),
        ({"redlock_unique_ttl": -1}, "redlock_unique_ttl must be"),
        ({"redlock_nodes": ""}, "No lock nodes"),
    ],
)
def test_a_bad_setting_is_named(conf, cause):
    with pytest.raises(ConfigurationError, match=cause):
        settings_of(**{"broker_url": "redis://broker", **conf})


def test_the_brokers_tls_options_and_key_prefix_apply(site, stack, tmp_path):
    server, port, certificate = tls_server(stack, tmp_path)
    conf = {
        "broker_url": f"rediss://localhost:{port}/2",
        "broker_use_ssl": {"ssl_ca_certs": str(certificate), "ssl_cert_reqs": "required"},
        "broker_transport_options": {"global_keyprefix": "shop:"},
        "redlock_prefix": None,
    }
    site.declare(conf, job={"lock_key": "k"}).start()
    assert results([site.job.delay(n, sleep=0.02) for n in range(4)]) == [0, 1, 2, 3]
    assert site.witness.peak() == 1
    server.client.select(2)
    assert server.client.exists("shop:redlock:{v1}:state")


def test_a_sentinel_broker_is_the_node(site, stack):
    service = Sentinel(stack)
    conf = {
        "broker_url": service.broker_url,
        "broker_transport_options": {"master_name": "locks"},
        "redlock_ttl": 3,
    }
    site.declare(conf, job={"lock_key": "k"}).start()
    assert results([site.job.delay(n, sleep=0.02) for n in range(4)]) == [0, 1, 2, 3]
    assert site.witness.peak() == 1


@pytest.mark.parametrize(
    ("conf", "options", "cause"),
    [
        ({"broker_url": "memory://", "result_backend": "cache+memory://"}, {}, "Set redlock_nodes"),
        ({"redlock_nodes": "redis://a/0,redis://a/1"}, {}, "listed twice"),
        ({"task_annotations": {"job": {"lock_conflict": "skip"}}}, {}, "lock_conflict must be"),
        ({}, {"base": "plain", "lock_key": "k"}, "lacks base=LockedTask"),
    ],
)
def test_a_worker_refuses_to_start_and_names_the_cause(site, conf, options, cause):
    worker = site.declare(conf, job=options).launch()
    assert worker.container.exit_code() != 0
    assert cause in worker.logs()


def test_a_worker_refuses_a_node_that_may_evict_locks_but_not_one_that_is_down(site, servers):
    nodes = servers(3)
    nodes[0].kill()
    site.declare({"redlock_nodes": [node.url for node in nodes]}, job={}).start()
    nodes[1].client.config_set("maxmemory", "64mb")
    nodes[1].client.config_set("maxmemory-policy", "allkeys-lru")
    worker = site.launch()
    assert worker.container.exit_code() != 0
    assert "allkeys-lru" in worker.logs()


def test_a_key_that_cannot_be_built_fails_that_task_alone(site):
    site.declare(job={"lock_key": "{key[id]}"}).start()
    with pytest.raises(ConfigurationError, match=r"no \{key\[id\]\}"):
        site.job.delay({}).get(30)
    with pytest.raises(ConfigurationError, match="at most 1024 bytes"):
        site.job.delay({"id": "x" * 2000}).get(30)
    assert site.job.delay({"id": 1}).get(30) == {"id": 1}
    assert len(site.witness.events("start")) == 1


@pytest.fixture
def app(steady, prefix):
    app = Celery(set_as_current=False, broker=steady[0].url)
    app.conf.redlock_prefix = prefix
    return app


def test_a_class_based_task_is_locked(app):
    class Report(LockedTask):
        name = "report"
        lock_key = "report:{day}"

        def __init__(self):
            self.seen = []

        def run(self, day):
            return granted(Redlock.for_app(app), f"report:{day}")

    assert app.register_task(Report())(3) is False


def test_a_coroutine_holds_its_lock_while_it_runs(app):
    @app.task(base=LockedTask, lock_key="k", shared=False)
    async def job():
        await asyncio.sleep(0)
        return current_lease().held and not granted(Redlock.for_app(app))

    assert asyncio.run(job())
    assert granted(Redlock.for_app(app))


def test_a_worker_in_a_thread_of_the_users_tests_takes_locks(steady, prefix):
    program = f"""
import threading
from celery import Celery
from celery.contrib.testing.worker import start_worker
from celery_redlock import LockedTask, Redlock, current_lease
app = Celery(broker="{steady[0].url}", backend="{steady[0].url}")
app.conf.update(redlock_prefix="{prefix}", task_default_queue="{prefix}")
@app.task(base=LockedTask, lock_key="k")
def job():
    return current_lease().held
with Redlock.for_app(app).lock("k") as lease, start_worker(app, perform_ping_check=False):
    threading.Timer(0.5, lease.release).start()
    assert job.delay().get(30, disable_sync_subtasks=False)
    assert not lease.held"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_lock_options_belong_to_the_task_and_leases_to_a_body(app):
    @app.task(base=LockedTask, shared=False)
    def job():
        pass

    with pytest.raises(ConfigurationError, match="lock_key is an option of the task"):
        job.apply_async(lock_key="k")
    with pytest.raises(RedlockError, match="only inside"):
        current_lease()


def test_a_task_called_inside_a_block_on_its_key_is_still_interrupted(app):
    @app.task(base=LockedTask, lock_key="k", shared=False)
    def job():
        current_lease()._entry.valid_until = 0.001  # as the watchdog does on a loss
        time.sleep(60)

    with pytest.raises(LockLost), Redlock.for_app(app).lock("k"):
        job()


def test_a_call_is_eager_by_the_settings_that_its_task_has_now():
    class Job(SingletonTask):
        name = "job"

        def run(self, number):
            return number

    def make(**conf):
        app = Celery(broker="memory://", set_as_current=False)
        app.conf.update(redlock_nodes="memory://", **conf)
        return app

    job = make().register_task(Job())
    job.delay(0)
    job.app.config_from_object({"CELERY_TASK_ALWAYS_EAGER": True}, namespace="CELERY")
    assert [job.delay(1).deduplicated for _ in range(2)] == [False, False]
    make().register_task(job).delay(2)
    make(task_always_eager=True).register_task(job)
    assert [job.delay(3).deduplicated for _ in range(2)] == [False, False]


def test_a_producer_loads_nothing_of_celerys_worker():
    program = (
        "import sys; from celery_redlock import LockedTask; print('celery.worker' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], timeout=60) == b"False\n"
