"""Promise 11: a backlog rests in the broker, and costs nobody else anything."""

import json
import signal
import subprocess
import threading
import uuid

import pytest
from celery import chain, chord
from celery.exceptions import TaskRevokedError
from kombu import Exchange, Queue

from celery_redlock.inspect import Inspector

from ..operating.command import celery, redlock
from ..support import sqs
from ..support.processes import ROOT
from ..support.proxy import Proxy
from ..support.site import results
from ..support.waiting import throughout, until
from .test_waiting import ONE_KEY, park, resting, waiters

BY_TAG = {"lock_key": "{tag}"}
QUORUM = {"task_default_queue_type": "quorum"}
on_each_broker = pytest.mark.parametrize(
    ("broker", "conf"),
    [("redis", {}), ("rabbitmq", {}), ("rabbitmq", QUORUM)],
    ids=["redis", "rabbitmq", "rabbitmq-quorum"],
)


def started(site):
    return [start.key for start in site.witness.events("start", task="job")]


@on_each_broker
def test_a_killed_worker_strands_no_waiter_and_their_order_stays(site, conf):
    worker = site.declare(conf, job=ONE_KEY).start(concurrency=1)
    lease, calls = park(site, 200)
    assert site.plain.delay(1).get(30) == 1  # so it has acknowledged them all
    assert not site.redis or site.redis.client.hlen("unacked") <= 1
    worker.container.kill_everything()
    site.start(workers=2)
    lease.release()
    assert results(calls) == started(site) == list(range(200))


@on_each_broker
@pytest.mark.parametrize("late", [False, True])
def test_a_waiter_that_a_killed_worker_had_taken_runs_once_or_again(site, conf, late):
    conf = {**conf, "redlock_ttl": 2}
    worker = site.declare(conf, job={**ONE_KEY, "acks_late": late}).start()
    with site.locks.lock("k"):
        calls = [site.job.delay(n, gate="go") for n in range(3)]
        until(lambda: resting(site) == 3)
    site.witness.wait("start")
    assert site.plain.delay(1).get(30) == 1
    throughout(1.5, lambda: resting(site) == 2)  # its worker renews it
    worker.container.kill_everything()
    site.witness.open("go")
    site.start()
    assert results(calls[not late :]) == [0, 1, 2][not late :]
    assert sorted(started(site)) == [0] * late + [0, 1, 2]


DIE_AT = """
import os
from celery_redlock._celery.backlog import base, on_rabbitmq, on_redis
from tests.support.waiting import until
def dying(method, after):
    def die(*args, **kwargs):
        if app.witness.events("died"):
            return method(*args, **kwargs)
        until(lambda: app.witness.is_open("fetched"))
        if not after or method(*args, **kwargs) is not NotImplemented:
            app.witness.note("died")
            os.kill(os.getpid(), 9)
    return die
for kind in (on_redis._RedisBacklog, on_rabbitmq._RabbitBacklog):
    setattr(kind, "{step}", dying(getattr(kind, "{step}"), {after}))
"""


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.parametrize(
    ("step", "after"), [("_add", True), ("put", True), ("take", True), ("remove", False)]
)
def test_a_death_between_two_steps_loses_no_call_and_repeats_none(site, step, after):
    transport = {"visibility_timeout": 1, "unacked_mutex_expire": 1}
    conf = {"redlock_ttl": 2, "broker_transport_options": transport}
    sabotage = DIE_AT.format(step=step, after=after)
    first = site.declare(conf, sabotage, job={**ONE_KEY, "acks_late": True}).start(concurrency=1)
    with site.locks.lock("k"):
        calls = [site.job.delay(n) for n in range(3)]
        first.assert_log_exists(f"{calls[-1].id}] received")  # kombu loses what it is fetching
        site.witness.open("fetched")
        until(lambda: resting(site) == 3 or site.witness.events("died"))
    first.container.exit_code()
    if site.redis:  # Redis redelivers when a worker starts after the visibility timeout
        client = site.redis.client
        until(lambda: not client.zrangebyscore("unacked_index", client.time()[0] - 2, "inf"))
    site.start()
    assert results(calls) == [0, 1, 2]
    until(lambda: not resting(site))
    throughout(0.5, lambda: sorted(started(site)) == [0, 1, 2])


@on_each_broker
def test_an_urgent_call_runs_next(site, broker, conf):
    low, high = (9, 0) if broker == "redis" else (0, 9)
    conf = conf or {"task_queue_max_priority": 9}
    site.declare(conf, job=ONE_KEY).start()
    lease, calls = park(site, 40, priority=low)
    urgent = site.job.apply_async([99], priority=high)
    assert until(lambda: Inspector(site.app).waiter(urgent.id)).ahead == 0
    lease.release()
    results(calls)
    assert started(site) == [99, *range(40)]


@on_each_broker
def test_a_worker_that_joins_takes_the_free_keys(site, conf):
    site.declare({**conf, "redlock_ttl": 600}, job=BY_TAG).start(concurrency=1)
    with site.locks.lock(list("abcdef")):
        calls = [site.job.delay(0, tag, gate="go") for tag in "abcdef" * 3]
        until(lambda: resting(site) == 18)
    site.witness.wait("start")
    throughout(0.3, lambda: resting(site) == 17)  # a full worker takes no more
    site.start(concurrency=5)
    site.witness.wait("start", 6)
    site.witness.open("go")
    results(calls)
    assert {site.witness.peak(tag=tag) for tag in "abcdef"} == {1}


@on_each_broker
def test_keys_take_turns(site, conf):
    site.declare(conf, job=BY_TAG).start(concurrency=1)
    with site.locks.lock(["deep", "quiet"]):
        calls = [site.job.delay(tag, tag) for tag in ["deep"] * 30 + ["quiet"] * 3]
        until(lambda: resting(site) == 33)
    results(calls)
    assert started(site)[:12].count("quiet") == 3


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent"])
def test_neither_a_backlog_nor_the_queue_starves_the_other(site, pool):
    site.declare(job=ONE_KEY).start(pool, concurrency=1)
    lease, calls = park(site, 30)
    plain = [site.plain.delay(n, gate="go", sleep=0.01) for n in range(150)]
    site.witness.wait("start")
    lease.release()
    site.witness.open("go")
    results(calls + plain)
    assert 3 <= [start.task for start in site.witness.events("start")][:100].count("job") <= 30
    assert [start.task for start in site.witness.events("start")][:20].count("plain") >= 5


def test_a_block_stands_in_the_same_line(site):
    site.declare(job=ONE_KEY).start()
    lease, calls = park(site, 1)

    def block():
        with site.locks.lock("k"):
            site.witness.note("start", task="job", key="block")

    thread = threading.Thread(target=block)
    thread.start()
    until(lambda: Inspector(site.app).key("k").in_line == 2)
    calls += [site.job.delay(n) for n in range(1, 4)]
    until(lambda: resting(site) == 4)
    lease.release()
    results(calls)
    thread.join()
    assert started(site).index("block") in (1, 2)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.wide
def test_many_keys_that_only_wait_cost_no_more_than_one(site, servers):
    (node,) = servers(1)
    site.declare({"redlock_nodes": node.url, "redlock_ttl": 600}, job=BY_TAG).start()
    leases = [site.locks.try_lock(f"k{n}") for n in range(150)]
    calls = [site.job.delay(n, f"k{n}") for n in range(150)]
    until(lambda: resting(site) == 150)

    def commands():
        watched = filter(None, (node, site.redis))
        return sum(each.client.info("stats")["total_commands_processed"] for each in watched)

    def is_quiet():
        before = commands()
        throughout(1, lambda: not site.witness.events("start"))
        return commands() - before < 50

    until(is_quiet, 10)
    for lease in reversed(leases):
        lease.release()
    assert results(calls) == list(range(150))


@on_each_broker
def test_waiters_are_counted_found_and_purged(site, conf):
    site.declare(conf, job=BY_TAG).start()
    job, app = site.job, site.app
    with site.locks.lock(["a:1", "b"]):
        calls = [job.delay(n, "a:1") for n in range(30)]
        workflows = [
            chain(job.s(0, "a:1"), site.plain.s()),
            chord([job.s(0, "a:1")], site.plain.s()),
        ]
        chained, chorded = (workflow.delay() for workflow in workflows)
        other = job.delay(7, "b")
        until(lambda: resting(site) == 33)
        assert [key["in_line"] for key in redlock(app, "list", "--json").json["keys"]] == [32, 1]
        assert redlock(app, "top", "--json").json["contended"][0]["in_line"] == 32
        assert redlock(app, "show", "a:1").row("Waiters")[1] == "32,"
        shown = redlock(app, "show", calls[20].id)
        assert (shown.row("Waits")[-1], shown.row("Ahead")[-1]) == ("a:1", "20")

        assert redlock(app, "purge", "a:*", typed="n\n").code == 1
        assert Inspector(app).backlog("a:*") == 32
        assert redlock(app, "purge", "a:*", "--json", typed="y\n").json == {"purged": 32}
    for call in (*calls, chained):
        with pytest.raises(TaskRevokedError, match="purged"):
            call.get(30)
    assert chorded.state == "FAILURE"
    assert other.get(30) == 7
    assert started(site) == [7]


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.parametrize("way", ["command", "control"])
def test_celerys_own_purge_empties_the_backlog(site, way):
    site.declare(job={**ONE_KEY, "lock_unique": "until_done"}).start()
    lease, calls = park(site, 10)
    if way == "command":
        assert "Purged 10 more" in celery(site, "purge", "-f").out
    else:
        assert site.app.control.purge() == 10
    lease.release()
    assert {call.state for call in calls} == {"REVOKED"}
    assert site.job.delay(0).get(30) == 0
    assert started(site) == [0]


REFUSE_ONE = """
from celery_redlock._celery.backlog import base
def add(self, entries, add=base.Backlog._add, **kwargs):
    entries = list(entries)
    if "too large" in [entry.task_id for entry, *_ in entries]:
        raise ValueError("refused")
    return add(self, entries, **kwargs)
base.Backlog._add = add
"""


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_one_message_that_cannot_be_stored_holds_up_no_other(site):
    site.declare({}, REFUSE_ONE, job=ONE_KEY).start()
    with site.locks.lock("k"):
        site.job.apply_async([99], task_id="too large")
        calls = [site.job.delay(n) for n in range(30)]
        until(lambda: resting(site) == 30)
    results(calls)
    site.witness.wait("end", key=99)
    assert sorted(started(site)) == [*range(30), 99]


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_a_rejected_waiter_is_dead_lettered_by_its_own_queue(site):
    name = uuid.uuid4().hex
    dead = Queue(f"{name}-dead", Exchange(f"{name}-dead", type="fanout"))
    conf = {
        "task_default_queue": name,
        "task_queues": [Queue(name, queue_arguments={"x-dead-letter-exchange": dead.name})],
    }
    site.declare(conf, job={**ONE_KEY, "acks_late": True}).start()
    with site.app.connection_for_write() as connection:
        dead(connection.default_channel).declare()
        with site.locks.lock("k"):
            call = site.job.delay(do="reject")
            until(lambda: resting(site))
        assert until(dead(connection.default_channel).get).headers["id"] == call.id
    assert started(site) == [0]


def test_the_claim_of_a_waiter_lasts_as_long_as_it_rests(site):
    conf = {"redlock_unique_ttl": 0.5, "redlock_ttl": 2}
    site.declare(conf, job={**ONE_KEY, "lock_unique": "until_start"}).start()
    site.locks.pause("k")
    call = site.job.delay(0)
    until(lambda: resting(site))
    throughout(4, lambda: site.job.delay(0).id == call.id)


TRACING = """
import sentry_sdk
from celery import signals
from sentry_sdk.transport import Transport
class Nowhere(Transport):
    def capture_envelope(self, envelope): pass
sentry_sdk.init("http://key@127.0.0.1/1", transport=Nowhere, traces_sampler=lambda context: (
    app.witness.note("transaction") if "celery_job" in context else None) or 1.0)
signals.task_prerun.connect(lambda **_: app.witness.note("prerun"), weak=False)
"""


def same_key(key):
    return "k"


@pytest.mark.parametrize("key", ["k", same_key], ids=["template", "callable"])
def test_a_call_is_one_transaction_however_long_it_waited(site, key):
    site.declare({}, TRACING, job={"lock_key": key}).start()
    lease, calls = park(site, 5)
    lease.release()
    results(calls)
    assert [len(site.witness.events(event)) for event in ("transaction", "prerun")] == [5, 5]


TENANT_BY_PRERUN = """
import os
from celery import signals
signals.task_prerun.connect(lambda kwargs, **_: os.environ.update(TENANT=kwargs["tag"]), weak=False)
signals.task_postrun.connect(lambda **_: os.environ.pop("TENANT"), weak=False)
tasks["job"]["lock_key"] = lambda: os.environ.get("TENANT", "public")
"""


def test_a_key_may_depend_on_what_task_prerun_does(site):
    site.declare({}, TENANT_BY_PRERUN, job={}).start()
    calls = [site.job.delay(0, tag=tag, gate="go") for tag in "abab"]
    until(lambda: resting(site) == len(site.witness.events("start")) == 2)
    assert {key.key for key in Inspector(site.app).keys("*") if key.held} == {"a", "b"}
    site.witness.open("go")
    results(calls)
    assert site.witness.peak(tag="a") == site.witness.peak(tag="b") == 1


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGQUIT])
def test_stopping_a_worker_with_waiters_logs_no_traceback(site, stop):
    worker = site.declare(job=ONE_KEY).start()
    _lease, _calls = park(site, 50)
    worker.kill(stop)
    worker.container.exit_code()
    assert "Traceback" not in worker.logs()
    assert resting(site) == 50


def test_a_plain_task_does_not_wait_for_the_nodes(site, servers):
    (node,) = servers(1)
    conf = {"redlock_nodes": node.url, "redlock_ttl": 600, "redlock_node_timeout": 200}
    site.declare(conf, job={}).start()
    assert site.job.delay(1).get(30) == 1
    node.freeze()
    site.app.control.terminate("some plain task")
    site.witness.open("replacement")
    calls = [site.plain.delay(n, do="replace_with_plain") for n in range(10)]
    assert results(calls, 20) == list(range(10))


def attempts_after(site, moment):
    moments = [event.at for event in site.witness.events("waiting") if event.at > moment]
    return moments[1:] and moments[:2]


@pytest.mark.parametrize("name", ["jobs", "jobs.fifo"])
def test_on_another_transport_the_back_off_grows(site, stack, name):
    site.declare(sqs.queue(stack, name), sqs.WITHOUT_CURL, job=ONE_KEY).start("gevent", 1)
    with site.locks.lock("k"):
        call = site.job.delay(1)
        first = site.witness.wait("waiting").at
        # By time, not by count: a slow first attempt would double with each further one.
        before, last = until(lambda: attempts_after(site, first + 3), 60)
        assert site.plain.delay(2).get(30) == 2
    assert call.get(60) == 1
    assert last - before > (before - first) / 2
    assert started(site) == [1]


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_no_index_stays_on_a_node_that_stood_in_for_the_first(site, servers):
    first, second, _ = nodes = servers(3)
    conf = {"redlock_nodes": [node.url for node in nodes], "redlock_ttl": 3}
    site.declare(conf, job=ONE_KEY).start()
    first.kill()
    lease, calls = park(site, 5)
    assert second.client.keys("*:backlog:*")
    first.start()
    until(lambda: first.client.keys("*:backlog:*"))
    lease.release()
    assert results(calls) == list(range(5))
    until(lambda: not any(node.client.keys("*:backlog:*") for node in nodes), 10)


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The package as it was when format 1 was fixed."""
    folder = tmp_path_factory.mktemp("released")
    command = ["git", "archive", "98e774e", "celery_redlock"]
    if not (archive := subprocess.run(command, cwd=ROOT, check=False, capture_output=True).stdout):
        pytest.skip("this checkout lacks the history")
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_workers_and_producers_of_the_first_release_run_beside_these(site, released):
    options = {**ONE_KEY, "acks_late": True}
    site.declare(job=options, limited={"lock_key": "n", "lock_limit": 2}).start()
    old = site.start(package=released)
    sent = old.container.python(
        "from celery_redlock import __file__ as where; from tests.support.worker_app import app\n"
        f"assert where.startswith({str(released)!r})\n"
        "print([app.tasks['job'].delay(n, sleep=0.01).id for n in range(20)])"
    )
    calls = [site.app.AsyncResult(task_id) for task_id in json.loads(sent.replace("'", '"'))]
    calls += [site.job.delay(n, sleep=0.01) for n in range(20, 40)]
    limited = [site.limited.delay(n, sleep=0.02) for n in range(20)]
    assert results(calls) == sorted(started(site)) == list(range(40))
    assert results(limited) == list(range(20))
    assert (site.witness.peak(task="job"), site.witness.peak(task="limited")) == (1, 2)
    assert {start.worker for start in site.witness.events("start")} == {"w0@test", "w1@test"}


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_the_way_back_with_a_backlog_at_rest(site, released):
    worker = site.declare(job=ONE_KEY).start()
    lease, calls = park(site, 10)
    worker.kill(signal.SIGTERM)
    worker.container.exit_code()
    assert redlock(site.app, "requeue").out.strip() == "Calls requeued: 10."
    lease.release()
    site.start(package=released)
    assert results(calls) == sorted(started(site)) == list(range(10))


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_a_call_stored_in_an_outage_does_not_wait_for_another_keys_run(site, servers, stack):
    (node,) = servers(1)
    proxy = stack.enter_context(Proxy(node.port, visible=True))
    site.declare({"redlock_nodes": proxy.url}, job={**BY_TAG, "acks_late": True}).start()
    with site.locks.lock("long"):
        long = site.job.delay(0, "long", gate="go")
        until(lambda: resting(site) == 1)
    site.witness.wait("start")
    until(lambda: not resting(site))
    throughout(0.5, lambda: started(site) == [0])
    proxy.refusing = True
    proxy.cut()
    other = site.job.delay(1, "other")
    until(lambda: other.id in waiters(site))
    throughout(2, lambda: started(site) == [0])
    proxy.heal()
    try:
        until(lambda: started(site) == [0, 1], 35)  # three surveys
    finally:
        site.witness.open("go")
        assert results([long, other]) == [0, 1]


def test_a_debounced_call_is_not_superseded_by_one_purged_from_its_backlog(site):
    job = {"lock_debounce": 0.5, "lock_unique_key": ["key"], "lock_key": "to:{tag}"}
    site.declare(job=job).start()
    with site.locks.lock(["to:a", "to:b"]):
        first = site.job.delay(7, "a")
        until(lambda: resting(site) == 1)
        site.job.delay(7, "b")
        until(lambda: resting(site) == 2)
        assert Inspector(site.app).purge("to:b") == 1
    assert results([first]) == [7]


def test_purging_a_waiting_copy_leaves_the_running_original_alone(site):
    site.declare(job={"lock_key": "k", "acks_late": True})
    call, queue = site.job.delay(7, gate="go"), site.app.conf.task_default_queue
    message = site.redis.client.lindex(queue, 0)
    site.start()
    site.witness.wait("start")
    site.redis.client.lpush(queue, message)  # as after the visibility timeout
    until(lambda: resting(site) == 1)
    Inspector(site.app).purge("*")
    state = call.state
    site.witness.open("go")
    assert state == "PENDING"


COUNT_SEARCHES = """
from celery_redlock._celery.backlog.on_rabbitmq import _RabbitBacklog as Backlog
def get(*args, get=Backlog._get):
    return get(*args) or app.witness.note("missed")
Backlog._get = get
"""


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_an_index_that_comes_back_stale_costs_no_search_for_each_entry(site, servers):
    nodes = servers(3)
    site.declare({"redlock_nodes": [node.url for node in nodes]}, COUNT_SEARCHES, job=ONE_KEY)
    site.start()
    with site.locks.lock("k"):
        calls = [site.job.delay(n) for n in range(100)]
        until(lambda: resting(site) == 100)
        nodes[0].client.save()
    results(calls)
    with site.locks.lock("k"):
        last = site.job.delay(100)
        until(lambda: resting(site) == 1)
        nodes[0].restart()
        until(lambda: resting(site) >= 100)
    assert last.get(60) == 100
    assert len(site.witness.events("missed")) < 30


REFUSE_ONCE = """
from celery_redlock._celery.backlog import base, stored
def refusing_once(method):
    def refuse(*args, **kwargs):
        if not app.witness.events(method.__name__):
            app.witness.note(method.__name__)
            raise OSError("refused")
        return method(*args, **kwargs)
    return refuse
base.Backlog._add = refusing_once(base.Backlog._add)
stored.Stored.publish = refusing_once(stored.Stored.publish)
"""


def test_a_waiter_that_the_broker_refused_is_stored_later(site):
    site.declare({"redlock_ttl": 6}, REFUSE_ONCE, job=ONE_KEY).start()
    with site.locks.lock("k"):
        call = site.job.delay(1)
        site.witness.wait("publish")
        until(lambda: resting(site) == 1)
    assert call.get(30) == 1


SLOW_SEARCH = """
from celery_redlock._celery.backlog.side_queues import Search
from tests.support.waiting import until

def slowly(search, each=Search.__iter__):
    yield from each(search)
    app.witness.note("searched")
    until(lambda: app.witness.is_open("search"), 60)

Search.__iter__ = slowly
"""


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_an_outage_of_the_nodes_in_a_repair_strands_no_call(site, servers):
    (node,) = servers(1)
    conf = {"redlock_nodes": node.url, "redlock_ttl": 3}
    site.declare(conf, SLOW_SEARCH, job={"lock_key": "k"}).start()
    site.locks.pause("k")
    calls = [site.job.delay(n) for n in range(3)]
    until(lambda: resting(site) == 3)
    throughout(1, lambda: resting(site) == 3)
    node.client.delete(*node.client.keys("*:backlog:*"))
    site.witness.wait("searched")
    node.freeze()
    site.witness.open("search")
    throughout(3, lambda: not calls[0].ready())
    node.thaw()
    with site.locks.lock("reconnected", wait=30):
        site.locks.resume("k")
    until(lambda: all(call.ready() for call in calls), 20)
    assert results(calls) == [0, 1, 2]


def test_a_rate_limited_backlog_holds_up_no_other_tasks_waiter(site):
    slow = {"lock_key": "slow:{key}", "rate_limit": "1/m"}
    brisk = {"lock_key": "brisk:{key}", "rate_limit": "20/s"}
    site.declare(slow=slow, brisk=brisk, job={"lock_key": "k"}).start("threads", 1)
    with site.locks.lock("k"):
        site.witness.wait("waiting", id=(other := site.job.delay()).id)
        with site.locks.lock([f"slow:{n}" for n in range(8)]):
            for n in range(8):
                site.witness.wait("waiting", id=site.slow.delay(n).id)
            until(lambda: resting(site) == 9)
        site.witness.wait("end", task="slow")
        until(lambda: resting(site) <= 4)
    assert results([other], 20) == [0]
    with site.locks.lock([f"brisk:{n}" for n in range(12)]):
        calls = [site.brisk.delay(n) for n in range(12)]
        until(lambda: resting(site) >= 15)
    assert results(calls) == [*range(12)]


def test_nor_does_its_rate_limit_delay_a_waiters_deadline(site):
    slow = {"lock_key": "slow", "lock_max_wait": 4}
    site.declare(slow=slow, job={"lock_key": "k"}).start("threads", 1)
    with site.locks.lock("slow"):
        with site.locks.lock("k"):
            site.witness.wait("waiting", id=(other := site.job.delay()).id)
            calls = [site.slow.apply_async([n], countdown=n % 2 / 10) for n in range(20)]
            for call in calls:
                site.witness.wait("waiting", id=call.id)
            site.app.control.rate_limit("slow", "1/h", reply=True, limit=1, timeout=30)
            until(lambda: all(call.failed() for call in calls))
        assert results([other]) == [0]


def test_nor_does_a_deadline_let_one_run_past_that_limit(site):
    ordered = {"lock_key": "k:{key}", "lock_ordered": True}
    site.declare(first=ordered, job={**ordered, "lock_max_wait": 6}).start("threads", 1)
    elsewhere = f"{site.app.conf.task_default_queue}.other"
    for n in range(8):
        site.first.apply_async([n], queue=elsewhere)
    calls = [site.job.delay(n) for n in range(8)]
    site.witness.wait("waiting", id=calls[-1].id)
    site.app.control.rate_limit("job", "1/h", reply=True, limit=1, timeout=30)
    site.app.control.add_consumer(elsewhere)
    # One has the token, four wait for the next, and three reach their deadline in the backlog.
    throughout(8, lambda: len(site.witness.events("start", task="job")) <= 1)
    with site.locks.lock([f"k:{n}" for n in range(8)]):
        until(
            lambda: sum(call.ready() for call in calls) >= 4
        )  # they fail once their keys are held


def test_nor_fail_one_whose_key_is_free(site):
    options = {"lock_ordered": True, "lock_max_wait": 0, "rate_limit": "100/s"}
    site.declare(job=options).start("threads", 1)
    assert results([site.app.send_task("job", [n]) for n in range(3)]) == [0, 1, 2]
