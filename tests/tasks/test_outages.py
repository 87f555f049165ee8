"""What goes wrong around a worker costs time, and no call."""

import json
import subprocess
import sys
import uuid

import pytest
from kombu import Exchange, Queue

from celery_redlock import LockLost, LockTimeout, LockUnavailable
from celery_redlock.testing.servers import reserved_port

from ..support import sqs
from ..support.app import build
from ..support.proxy import Proxy
from ..support.site import results
from ..support.waiting import throughout, until

OPTIONS = {
    "single": {"base": "singleton"},
    "unique": {"lock_unique": "until_start"},
    "cooling": {"lock_cooldown": 0.1, "acks_late": True},
    "debounced": {"lock_debounce": 0.1},
}


@pytest.mark.wide
def test_a_password_that_is_wrong_for_a_while_fails_no_task(site, servers):
    (node,) = servers(1, "user locks on >right ~* &* +@all")
    conf = {"redlock_nodes": node.url.replace("//", "//locks:right@")}
    site.declare({**conf, "worker_max_tasks_per_child": 1}, **OPTIONS).start(args=["-Q", "other"])
    calls = [site.app.tasks[name].delay(1) for name in OPTIONS]
    chunk = site.single.starmap([(2,)]).delay()
    node.client.execute_command("ACL", "SETUSER", "locks", "resetpass", ">wrong")
    node.client.client_kill_filter(user="locks")
    site.app.control.add_consumer(site.app.conf.task_default_queue)
    until(
        lambda: (
            len({e.id for e in site.witness.events("waiting")}) == 5
            or any(c.ready() for c in calls)
        )
    )
    node.client.execute_command("ACL", "SETUSER", "locks", "resetpass", ">right")
    assert results([*calls, chunk]) == [1, 1, 1, 1, [2]]


@pytest.mark.parametrize("how", ["autoretry", "in the body"])
def test_a_retry_goes_out_when_the_broker_is_back(site, how):
    conf = {"redlock_ttl": 3, "result_backend": site.broker_url}
    options = {"autoretry_for": (LockLost,), "default_retry_delay": 0} if how == "autoretry" else {}
    worker = site.declare(conf, job=options).start()
    deed = {"do": "retry_once"} if how == "in the body" else {}
    site.job.apply_async([1], {"gate": "go", **deed}, task_id="id")
    site.witness.wait("start")
    site.redis.kill()
    if deed:
        site.witness.open("go")
    site.witness.wait("end")
    site.witness.open("go")
    until(lambda: "Reject" in worker.logs() or "when the broker is back" in worker.logs())
    site.redis.start()
    site.witness.wait("start", retries=1)
    until(lambda: site.app.backend.get_state("id") == "SUCCESS")


TORN_CHANNEL = """
from celery.signals import task_prerun

@task_prerun.connect(weak=False)
def tear(task, **_):
    with task.app.producer_pool.acquire() as producer:
        producer.channel.client.ping()
        producer.connection.default_channel.connection = None
        producer.connection.default_channel._pool = None
"""


def test_so_it_does_if_kombu_has_left_a_broken_channel_in_its_pool(site):
    worker = site.declare({}, TORN_CHANNEL, job={}).start(concurrency=1)
    assert site.job.delay(1, do="retry_once").get(30) == 1
    worker.assert_log_exists("when the broker is back")


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_late_acknowledgement_after_a_restart_does_not_end_the_worker(site, pool):
    worker = site.declare(job={"acks_late": True}).start(pool)
    call = site.job.delay(1, gate="go")
    site.witness.wait("start")
    site.redis.restart()
    worker.assert_log_exists("Connection to broker lost")
    site.witness.open("go")
    assert call.get(30) == 1
    assert results([site.job.delay(n) for n in range(3)]) == [0, 1, 2]
    assert worker.container.status == "running"


def test_revoked_countdowns_leave_a_worker_without_prefetch_its_slots(site):
    worker = site.declare({"worker_disable_prefetch": True}, job={}).start(concurrency=2)
    calls = [site.job.apply_async([n], countdown=2) for n in range(2)]
    later = site.job.apply_async([2], countdown=2.5)
    worker.assert_log_exists(f"{later.id}] received")
    site.app.control.revoke([call.id for call in calls])
    assert later.get(30) == 2
    assert results([site.job.delay(n) for n in range(3)]) == [0, 1, 2]


def test_an_unsound_header_counts_as_none(site):
    site.declare(job={"lock_key": "k", "lock_unique": "until_done"}).start()
    odd = [[], {}, None, "text", -1, 1e400, "\ud800 \n", [1, 2]]
    names = ["nonce", "member", "call", "stamp", "since", "also", "tenant", "route"]
    headers = ["[" * 2000, "[]", "7", 7, {"task_id": "id"}, "null"]
    headers += [{name: value} for name in names for value in odd]
    calls = []
    with site.locks.lock("k"):
        for header in headers:
            task_id = str(uuid.uuid4())
            if isinstance(header, dict):
                header = json.dumps({"task_id": task_id, "nonce": "n", **header})  # noqa: PLW2901
            calls.append(site.app.send_task("job", task_id=task_id, headers={"redlock": header}))
        site.witness.wait("waiting", len(calls))
    assert results(calls) == [0] * len(calls)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.parametrize("consumed", [1, 2])
def test_a_waiter_under_topic_routing_comes_back_to_its_own_queue(site, consumed):
    name = uuid.uuid4().hex
    exchange = Exchange(name, type="topic")
    queues = [Queue(f"{name}-{word}", exchange, f"{word}.#") for word in ("feed", "task")]
    conf = {
        "task_queues": queues,
        "task_default_exchange_type": "topic",
        "task_routes": {"job": {"queue": queues[0].name, "routing_key": "feed.import"}},
        "broker_transport_options": {"visibility_timeout": 1},
    }
    site.declare(conf, job={"lock_key": "k"})
    site.start(args=["-Q", ",".join(queue.name for queue in queues[:consumed])])
    with site.locks.lock("k"):
        call = site.job.apply_async(kwargs={"do": "describe"}, headers={"custom": 1})
        site.witness.wait("waiting")
        throughout(2, lambda: not call.ready())
    assert call.get(30)["queue"] == "feed.import"


def test_on_sqs_a_prefetched_call_that_comes_again_runs_once(site, stack):
    conf = {**sqs.queue(stack, "jobs", VisibilityTimeout="1"), "worker_prefetch_multiplier": 10}
    worker = site.declare(conf, sqs.WITHOUT_CURL, job={}).start("threads", 1)
    site.job.delay(0, gate="go")
    site.witness.wait("start")
    calls = [site.job.delay(1), site.app.send_task("job", [2])]
    until(lambda: all(worker.logs().count(f"{call.id}] received") > 1 for call in calls))
    site.witness.open("go")
    assert results(calls) == [1, 2]
    assert site.job.delay(3).get(30) == 3
    assert [len(site.witness.events("start", key=key)) for key in (1, 2)] == [1, 1]


def test_a_first_locked_task_may_arrive_by_a_reload(steady, prefix):
    program = f"""
import threading
from celery import Celery
from celery.contrib.testing.worker import start_worker
app = Celery(broker="{steady[0].url}", backend="{steady[0].url}")
app.conf.update(redlock_prefix="{prefix}", task_default_queue="{prefix}")
with start_worker(app, perform_ping_check=False) as worker:
    from celery_redlock import LockedTask, Redlock, current_lease, signals
    @app.task(base=LockedTask, lock_key="k")
    def job():
        return current_lease().held
    worker.reload()
    waiting = threading.Event()
    signals.lock_waiting.connect(lambda **_: waiting.set(), weak=False)
    with Redlock.for_app(app).lock("k"):
        call = job.delay()
        assert waiting.wait(30)
    assert call.get(30, disable_sync_subtasks=False)"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)


def test_an_eager_call_with_no_redis_says_what_to_do(tmp_path):
    with reserved_port() as port:
        conf = {"broker_url": f"redis://127.0.0.1:{port}", "task_always_eager": True}
        job = build(tmp_path, conf, {"job": {}}).tasks["job"]
        for call in (job, lambda: job.delay().get()):
            with pytest.raises(LockUnavailable, match="memory://"):
                call()


SENTRY = """
import sentry_sdk
from sentry_sdk.transport import Transport
class Noting(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            app.witness.note("sentry", kind=event["exception"]["values"][-1]["type"])
sentry_sdk.init("http://key@127.0.0.1/1", transport=Noting)
"""


@pytest.mark.parametrize("base", ["locked", "overriding"])
def test_sentry_hears_of_a_timeout_and_of_a_bad_key(site, base):
    site.declare(
        {}, SENTRY, job={"base": base, "lock_key": "{key[id]}", "lock_max_wait": 0.2}
    ).start()
    with site.locks.lock("7"), pytest.raises(LockTimeout):
        site.job.delay({"id": 7}).get(30)
    site.job.delay({})
    site.witness.wait("sentry", 2)
    kinds = [event.kind for event in site.witness.events("sentry")]
    assert kinds == ["LockTimeout", "ConfigurationError"]


def test_task_ids_come_from_the_systems_generator(site, monkeypatch):
    known = uuid.uuid4()
    monkeypatch.setattr(uuid, "uuid4", lambda: known)
    assert site.declare(job={}).job.delay().id == str(known)


ASYNC_JOB = """
import asyncio
from celery import shared_task
from celery_redlock import LockedTask

class Awaiting(LockedTask):
    def __call__(self, *args, **kwargs):
        return asyncio.run(self.run(*args, **kwargs))

@shared_task(name="awaited", base=Awaiting, bind=True, lock_key="k", soft_time_limit=3)
async def awaited(self):
    self.app.witness.note("start")
    while not self.app.witness.is_open("go"):
        await asyncio.sleep(0.005)
    self.app.witness.note("end")
    return 0
"""


@pytest.mark.parametrize("name", ["awaited", "job"])
def test_a_short_outage_fails_no_body_that_has_ended(site, servers, stack, name):
    (node,) = servers(1)
    proxy = stack.enter_context(Proxy(node.port))
    options = {"lock_key": "k", "soft_time_limit": 3}
    site.declare({"redlock_nodes": proxy.url}, ASYNC_JOB, job=options).start(concurrency=1)
    call = site.app.send_task(name, kwargs={"gate": "go"} if name == "job" else {})
    site.witness.wait("start")
    proxy.refusing = True
    proxy.cut()
    site.witness.open("go")
    site.witness.wait("end")
    throughout(3.5, lambda: not call.ready())  # past its soft time limit
    proxy.refusing = False
    assert call.get(30) == 0
