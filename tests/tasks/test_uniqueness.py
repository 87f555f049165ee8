"""Equal calls collapse inside `.delay()`, and no claim outlives its call."""

import os
import signal
import threading
import uuid

import celery
import pytest
from celery import chain, chord, group
from celery.contrib.testing.worker import start_worker
from celery.exceptions import TaskRevokedError
from celery.signals import before_task_publish
from kombu.exceptions import EncodeError

from celery_redlock import DuplicateTask, LockedTask, LockTimeout
from celery_redlock._base.clock import now
from celery_redlock._celery.header import Header
from celery_redlock.inspect import Inspector

from ..support.app import build
from ..support.looking import FORK, await_guards, leftovers
from ..support.proxy import Proxy
from ..support.site import results
from ..support.waiting import throughout, until

UNIQUE = {"lock_unique": "until_done", "lock_unique_key": ["key"]}


def collapses(site, into, key=0):
    call = site.job.delay(key)
    return call.deduplicated and call.id == into.id


def queued(site):
    return site.redis.client.llen(site.app.conf.task_default_queue)


@pytest.mark.parametrize("count", [1, 5])
def test_of_a_thousand_racing_calls_one_is_published(site, steady, count):
    site.declare({"redlock_nodes": [node.url for node in steady[:count]]}, job=UNIQUE)
    barrier = FORK.Barrier(8)

    def race():
        job = build(site.folder, dict(site.app.conf.changes), {"job": UNIQUE}).tasks["job"]
        job.delay("warm up")
        barrier.wait()
        calls = [job.delay(7) for _ in range(125)]
        sent = sum(not call.deduplicated for call in calls)
        site.witness.note("raced", ids=list({call.id for call in calls}), sent=sent)

    racers = [FORK.Process(target=race) for _ in range(8)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()

    reports = site.witness.events("raced")
    (task_id,) = {id_ for report in reports for id_ in report.ids}
    assert (len(reports), sum(report.sent for report in reports)) == (8, 1)
    site.start()
    assert site.job.AsyncResult(task_id).get(30) == 7
    assert len(site.witness.events("start", key=7)) == 1


def test_a_call_is_one_while_queued_waiting_and_running_and_no_longer(site):
    conf = {"redlock_unique_ttl": 60, "redlock_ttl": 2}
    site.declare(conf, job={**UNIQUE, "lock_key": "k", "base": "hooked"})
    with site.locks.lock("k"):
        first = site.job.delay(gate="go")
        assert not first.deduplicated
        assert collapses(site, first)
        site.start()
        site.witness.wait("waiting")
        throughout(3, lambda: collapses(site, first))
    site.witness.wait("start")
    throughout(3, lambda: collapses(site, first))
    sharer = site.job.delay()
    site.witness.open("go")
    assert results([sharer, first]) == [0, 0]

    after = site.job.delay()  # on_success of the first still holds the lock
    assert not after.deduplicated
    site.witness.open("hook")
    assert after.get(30) == 0


def test_calls_that_only_share_a_lock_are_not_equal(site):
    site.declare(job={"lock_unique": "until_done", "lock_key": "account:{key}"})
    calls = [site.job.delay(7, 100), site.job.delay(7, 250), site.job.delay(key=7, tag=100)]
    assert [call.deduplicated for call in calls] == [False, False, True]


def test_ten_triggers_during_a_run_give_one_more_run(site):
    site.declare(job={**UNIQUE, "lock_unique": "until_start", "lock_key": "k"}).start()
    first = site.job.delay(gate="go")
    site.witness.wait("start")
    triggers = [site.job.delay() for _ in range(5)]
    site.witness.wait("waiting")
    triggers += [site.job.delay() for _ in range(5)]
    site.witness.open("go")
    results([first, *triggers])
    assert len({call.id for call in triggers} - {first.id}) == 1
    assert len(site.witness.events("start")) == 2


@pytest.mark.parametrize("deed", ["retry_later", "fail_once"])
def test_a_retry_is_sent_and_keeps_duplicates_out_all_the_way(site, deed):
    retry = {"autoretry_for": (ValueError,), "default_retry_delay": 2}
    site.declare(job={**UNIQUE, **retry}).start()
    first = site.job.delay(do=deed)
    while not site.witness.events("start", retries=1):
        assert collapses(site, first) or site.witness.events("start", retries=1)
    assert first.get(30) == 0
    assert not collapses(site, first)


def test_a_replacement_keeps_duplicates_out_until_it_is_done(site):
    site.declare(job=UNIQUE).start()
    assert site.job.delay(1, do="replace").get(30) == 1
    first = site.job.delay(do="replace_with_plain")
    site.witness.wait("start", task="plain")
    assert collapses(site, first)
    site.witness.open("replacement")
    assert first.get(30) == 0
    assert not collapses(site, first)


@pytest.mark.skipif(celery.VERSION < (5, 6), reason="only the task's own worker stores REVOKED")
def test_a_terminated_run_swallows_no_call_though_its_own_worker_hears_last(site):
    site.declare(job=UNIQUE, single={"base": "singleton"}).start()
    calls = [task.delay(1, gate="never") for task in (site.job, site.single)]
    site.witness.wait("start", 2)
    other = site.start(args=("-Q", "elsewhere")).name()
    ids = [call.id for call in calls]
    site.app.control.revoke(ids, terminate=True, destination=[f"{other}@test"])
    for call in calls:
        with pytest.raises(TaskRevokedError):
            call.get(30)

    again = [site.job.delay(1), site.single.delay(1, gate="never")]
    assert not any(call.deduplicated for call in again)
    site.witness.wait("waiting", id=again[1].id)
    site.app.control.revoke(ids, terminate=True)
    site.witness.open("never")
    assert results(again) == [1, 1]


@pytest.mark.parametrize("end", [LockTimeout, TaskRevokedError])
@pytest.mark.wide
def test_a_call_that_ends_in_a_long_outage_leaves_no_claim(site, servers, stack, end):
    (node,) = servers(1)
    proxy = stack.enter_context(Proxy(node.port))
    conf = {"redlock_nodes": proxy.url, "redlock_ttl": 3}
    site.declare(conf, job={**UNIQUE, "lock_max_wait": 0.3}).start(args=("-Q", "elsewhere"))
    call, stem = site.job.delay(), f"{site.app.conf.redlock_prefix}:*:claim:*"
    until(lambda: [key for key in node.client.keys(stem) if node.client.ttl(key) > 60])
    proxy.refusing = True
    proxy.cut()
    if end is LockTimeout:
        site.app.control.add_consumer(site.app.conf.task_default_queue)
    else:
        assert site.app.control.revoke(call.id, reply=True, limit=1, timeout=30)
    with pytest.raises(end):
        call.get(30)
    throughout(7, lambda: node.client.keys(stem))  # a release would be given up after two TTLs
    proxy.heal()
    until(lambda: not node.client.keys(stem) or node.client.keys("*:revoked:"), 15)
    assert site.job.delay().id != call.id


def test_a_claim_ends_with_its_call_however_that_ends(site):
    site.declare(job={**UNIQUE, "autoretry_for": (ValueError,), "max_retries": 0}).start()

    def ended(key, call):
        call.get(30, propagate=False)
        return not collapses(site, call, key)

    assert ended(1, site.job.delay(1, do="fail"))
    assert ended(2, site.job.apply_async([2], countdown=1, expires=0.5))
    assert ended(3, site.job.apply_async([3], {"do": "stuck_in_c"}, time_limit=0.5))

    killed, terminated = site.job.delay(4, gate="never"), site.job.delay(5, gate="never")
    os.kill(site.witness.wait("start", key=4).pid, signal.SIGKILL)
    assert ended(4, killed)
    site.witness.wait("start", key=5)
    terminated.revoke(terminate=True)
    assert ended(5, terminated)

    scheduled = site.job.apply_async([6], countdown=600)
    assert site.job.apply_async([6], countdown=900).id == scheduled.id
    scheduled.revoke()
    until(lambda: not site.job.apply_async([6], countdown=900).deduplicated)


def test_a_revoked_waiters_claim_ends(site):
    site.declare(job={**UNIQUE, "lock_key": "k"}).start()
    with site.locks.lock("k"):
        call = site.job.delay()
        site.witness.wait("waiting")
        call.revoke()
        with pytest.raises(TaskRevokedError):
            call.get(30)
        assert not collapses(site, call)


def test_a_runs_claim_ends_with_its_worker_and_a_waiters_does_not(site):
    worker = site.declare({"redlock_ttl": 2}, job={**UNIQUE, "lock_key": "k"}).start()
    running = site.job.delay(0, gate="never")
    site.witness.wait("start")
    waiting = site.job.delay(1)
    until(lambda: Inspector(site.app).backlog() and not site.redis.client.exists("unacked"))
    worker.container.kill_everything()
    until(lambda: not collapses(site, running, 0), 10)
    assert collapses(site, waiting, 1)


def test_a_worker_that_predates_the_option_still_ends_the_claim(site):
    site.declare(job={}).start()
    newer = build(site.folder, dict(site.app.conf.changes), {"job": UNIQUE}).tasks["job"]
    site.app.AsyncResult(newer.apply_async(ignore_result=False).id).get(30)
    assert not newer.delay().deduplicated


def test_a_failed_publish_leaves_no_claim(site):
    site.declare(job=UNIQUE)
    with pytest.raises(EncodeError):
        site.job.delay(0, tag=object())
    assert not site.job.delay().deduplicated


def test_a_producer_killed_between_claim_and_publish_swallows_nothing(site):
    def die():
        before_task_publish.connect(lambda **_: os.kill(os.getpid(), signal.SIGKILL), weak=False)
        site.job.delay()

    site.declare(job=UNIQUE)
    producer = FORK.Process(target=die)
    producer.start()
    producer.join()
    assert producer.exitcode == -signal.SIGKILL
    assert not site.job.delay().deduplicated
    assert queued(site) == 1


def test_the_claim_of_a_vanished_message_ends_after_its_countdown_and_ttl(site):
    site.declare({"redlock_unique_ttl": 1}, job=UNIQUE)
    began = now()
    site.job.apply_async(countdown=1)
    until(lambda: not leftovers(site.redis, site.app.conf.redlock_prefix) and now() > began + 1, 10)
    assert now() - began >= 2


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_with_the_nodes_down_calls_are_published(site, servers, fault):
    (node,) = servers(1)
    site.declare({"redlock_nodes": node.url}, job=UNIQUE)
    getattr(node, fault)()
    began = now()
    assert not any(site.job.delay().deduplicated for _ in range(30))
    assert queued(site) == 30
    assert now() - began < 15  # not a timeout for each


def test_calls_that_someone_waits_for_by_id_are_never_collapsed(site):
    site.declare(job=UNIQUE)
    job, plain, first = site.job, site.plain, site.job.delay()
    calls = [
        job.apply_async(task_id="mine"),
        job.apply_async(link=plain.s()),
        chain(job.s(), job.s()).delay(),
        group(job.s(), job.s()).delay(),
        chord([job.s(), job.s()], plain.s()).delay(),
    ]
    site.start()
    assert results([first, *calls]) == [0, 0, 0, 0, [0, 0], [0, 0]]
    assert len(site.witness.events("start", task="job")) == 9


def test_a_call_is_not_collapsed_into_a_later_one_nor_into_its_sender(site):
    site.declare(job=UNIQUE).start()
    later = site.job.apply_async([1], countdown=600)
    sent_id, deduplicated = site.job.delay(1, do="queue_itself").get(30)
    assert not deduplicated
    assert sent_id != later.id
    assert site.app.AsyncResult(sent_id).get(30) == 1


def test_debounce_runs_only_the_last_of_a_burst(site):
    site.declare(job={"lock_debounce": 1, "lock_unique_key": ["key"]})
    burst = [site.job.delay(0, n) for n in range(5)]
    others = [site.job.delay(1), chain(site.job.s(0, "member"), site.plain.s()).delay()]
    sent = now()
    last = site.job.delay(0, "last")
    site.start()
    assert results([last, *others]) == [0, 1, 0]
    for call in burst:
        with pytest.raises(DuplicateTask, match=f"superseded by the later call {last.id}"):
            call.get(30)
    assert site.witness.wait("start", tag="last").at - sent >= 1
    assert len(site.witness.events("start", task="job")) == 3


def test_debounce_waits_for_quiet(site):
    site.declare(job={"lock_debounce": 1.5}).start()
    sent = now()
    assert site.job.delay().get(30) == 0
    assert site.witness.wait("start").at - sent >= 1.5


def test_cooldown_spaces_starts_or_drops_early_calls(site):
    cooling = {"lock_key": "{tag}", "lock_cooldown": 0.6}
    site.declare(job=cooling, hasty={**cooling, "lock_cooldown": 60, "lock_conflict": "drop"})
    site.start()
    first = site.hasty.delay(0, "other")
    first.get(30)
    with pytest.raises(DuplicateTask, match=f"cooling down after hasty.{first.id}"):
        site.hasty.delay(0, "other").get(30)

    bids = sorted(results([site.job.delay(n, "k", do="began") for n in range(4)]))
    starts = [start.at for start in site.witness.events("start", task="job")]
    assert all(start - bid > 0.595 for bid, start in zip(bids, starts[1:], strict=False))


def test_a_call_is_not_collapsed_into_one_that_a_run_has_superseded(site):
    site.declare(job={"base": "singleton"})
    other = f"{site.app.conf.task_default_queue}-unserved"
    oldest = site.job.delay()
    site.redis.client.delete(*until(lambda: site.redis.client.keys("*:claim:*")))  # as time would
    doomed = site.job.apply_async(queue=other)
    site.start()
    oldest.get(30)
    assert not collapses(site, doomed)


def test_a_caller_that_wants_no_result_leaves_one_for_those_who_do(site):
    site.declare(job=UNIQUE)
    first, second = site.job.apply_async([1], ignore_result=True), site.job.delay(1)
    assert second.id == first.id == site.job.apply_async([1], ignore_result=True).id
    site.start()
    assert second.get(30) == 1


def test_a_shared_result_resolves_after_another_wait_for_it_has_timed_out(site):
    site.declare(job=UNIQUE).start()
    first = site.job.delay(1, gate="go")
    with pytest.raises(celery.exceptions.TimeoutError):
        first.get(0.1)
    second = site.job.delay(1)
    threading.Timer(0.3, site.witness.open, ["go"]).start()
    assert second.get(30) == 1


def test_a_call_that_must_run_is_not_collapsed_into_one_that_may_expire(site):
    site.declare(job=UNIQUE)
    expiring = site.job.apply_async(expires=600)
    assert site.job.apply_async(expires=600).id == expiring.id
    lasting = site.job.delay()
    assert not lasting.deduplicated
    assert collapses(site, lasting)


SLOW_SUCCESS = """
from celery.signals import task_success
from tests.support.waiting import until

task_success.connect(lambda **_: until(lambda: app.witness.is_open("hook")), weak=False)
"""


def test_a_replaced_calls_claim_ends_before_its_result_can_be_forgotten(site):
    site.declare({}, SLOW_SUCCESS, job=UNIQUE).start()
    site.witness.open("replacement")
    first = site.job.delay(do="replace_with_plain")
    first.get(30)
    first.forget()
    assert not collapses(site, first)


def test_claims_of_messages_that_a_worker_holds_or_refuses_end(site):
    worker = site.declare({"redlock_ttl": 2}, job=UNIQUE).start()
    stranger = build(site.folder, dict(site.app.conf.changes), {"new": UNIQUE}).tasks["new"]
    first = stranger.delay()
    until(lambda: stranger.delay().id != first.id, 10)

    def scheduled(key):
        return site.job.s(key).stamp(batch=key).apply_async(countdown=600)

    held = scheduled("b")
    worker.assert_log_exists(f"{held.id}] received")
    throughout(3, lambda: scheduled("b").id == held.id)
    worker.container.kill_everything()
    until(lambda: scheduled("b").id != held.id, 10)


def send_tick(task, *args, **kwargs):
    header = Header(task.app.conf.redlock_prefix, "nonce", member=False, tick=True)
    return task.apply_async(args, kwargs, task_id=header.task_id, headers=header.added_to({}))


def test_a_tick_sent_again_after_its_run_claims_nothing(site):
    site.declare(job=UNIQUE).start()
    send_tick(site.job).get(30)
    until(lambda: site.redis.client.keys("*:done:*"))
    site.app.control.cancel_consumer(site.app.conf.task_default_queue, reply=True)
    assert not collapses(site, send_tick(site.job))


def test_a_debounced_tick_sent_again_does_not_supersede_itself(site):
    site.declare(job={"lock_debounce": 0.5})
    send_tick(site.job, 1)
    send_tick(site.job, 1)
    site.start()
    site.witness.wait("end", key=1)


def test_a_tick_that_publishes_itself_again_is_a_new_message(site):
    site.declare(job={}).start()
    send_tick(site.job, do="publish_again")
    site.witness.wait("end", 2)


def test_a_call_sent_from_a_nested_task_is_not_collapsed_into_the_outer_run(site):
    site.declare(job=UNIQUE, inner={}).start()
    site.job.delay(do="queue_through_inner").get(30)
    site.witness.wait("start", 2, task="job")


@pytest.mark.parametrize("limit", [{}, {"soft_time_limit": 3}], ids=["plain", "soft limit"])
def test_a_run_that_ends_cut_off_from_the_nodes_swallows_no_call(site, servers, stack, limit):
    (node,) = servers(1)
    proxy = stack.enter_context(Proxy(node.port))
    site.declare({"redlock_nodes": proxy.url, "redlock_ttl": 5}, job=UNIQUE | limit).start(
        concurrency=1
    )
    conf = {**site.app.conf.changes, "redlock_nodes": node.url}
    job = build(site.folder, conf, {"job": UNIQUE}).tasks["job"]
    first = site.job.delay(7, gate="go")
    site.witness.wait("start")
    assert job.delay(7).id == first.id
    proxy.refusing = True
    proxy.cut()
    site.witness.open("go")
    until(first.ready)
    assert not job.delay(7).deduplicated


ONLY_W0_BY_PROXY = """
import sys
if "w0@test" in sys.argv:
    conf["redlock_nodes"] = {url!r}
"""


@pytest.mark.parametrize("options", [UNIQUE, {"lock_key": "k", "lock_conflict": "drop"}])
def test_nor_does_one_that_is_killed_while_cut_off(site, servers, stack, options):
    (node,) = servers(1)
    proxy = stack.enter_context(Proxy(node.port))
    sabotage = ONLY_W0_BY_PROXY.format(url=proxy.url)
    site.declare({"redlock_nodes": node.url, "redlock_ttl": 6}, sabotage, job=options)
    worker = site.start(concurrency=1)
    first = site.job.delay(7, gate="never")
    child = site.witness.wait("start").pid
    site.app.control.cancel_consumer(site.app.conf.task_default_queue, reply=True, limit=1)
    site.start(concurrency=1)
    proxy.refusing = True
    proxy.cut()
    os.kill(child, signal.SIGKILL)
    until(first.ready)
    assert site.job.delay(7).get(30) == 7, worker.logs()


@pytest.mark.parametrize("end", ["killed", "timed out"])
def test_nor_on_rpc_where_no_worker_can_read_its_result(site, servers, stack, end):
    (node,) = servers(1)
    proxy = stack.enter_context(Proxy(node.port))
    conf = {"redlock_nodes": node.url, "redlock_ttl": 6, "result_backend": "rpc://"}
    options = {"lock_key": "k", "lock_conflict": "drop"}
    site.declare(conf, ONLY_W0_BY_PROXY.format(url=proxy.url), job=options).start(concurrency=1)
    site.start(concurrency=1, args=["-Q", spare := f"{site.app.conf.task_default_queue}.spare"])
    first = site.job.apply_async([7], {"gate": "never"}, time_limit=1 if end != "killed" else None)
    child = site.witness.wait("start").pid
    proxy.refusing = True
    proxy.cut()
    if end == "killed":
        os.kill(child, signal.SIGKILL)
    until(first.ready)
    assert site.job.apply_async([7], queue=spare).get(30) == 7


def test_a_call_is_collapsed_only_into_one_that_was_given_as_long(site):
    await_guards(site.declare(job=UNIQUE).locks)
    sent = [site.job.apply_async([7], expires=seconds) for seconds in (60, 60, 30, 3600, 3600)]
    assert [call.deduplicated for call in sent] == [False, True, True, False, True]


def test_a_call_is_not_collapsed_into_a_prefetched_one_that_has_expired(site):
    site.declare(job={**UNIQUE, "expires": 2}).start(concurrency=1)
    site.plain.delay("busy", gate="go")
    site.witness.wait("start")
    first = site.job.delay(7)
    throughout(2.5, lambda: not first.ready())
    assert not site.job.delay(7).deduplicated


def test_a_debounced_call_is_not_superseded_by_one_that_expires_sooner(site):
    site.declare(
        job={"lock_debounce": 1, "lock_unique_key": ["key"], "lock_key": "k", "expires": 3}
    ).start()
    with site.locks.lock("k"):
        calls = [site.job.apply_async([7], expires=3600), site.job.delay(7)]
        throughout(4, lambda: not site.witness.events("start"))
    until(lambda: all(call.ready() for call in calls))
    assert "SUCCESS" in [call.state for call in calls]


@pytest.mark.parametrize("task_id", ["report-zürich", 'report-"7"'])
def test_a_run_does_not_swallow_its_own_call_whatever_its_id(site, task_id):
    site.declare(job=UNIQUE).start()
    first = site.job.apply_async([7], {"do": "queue_itself"}, task_id=task_id)
    _, deduplicated = first.get(30)
    assert not deduplicated


def test_a_run_does_not_swallow_a_call_that_it_sends_through_an_applied_task(site):
    site.declare()
    sent = []

    @site.app.task(base=LockedTask, name="sender", lock_key="sender", shared=False)
    def sender():
        sent.append(outer.delay(7))

    @site.app.task(base=LockedTask, name="outer", shared=False, **UNIQUE)
    def outer(key):
        if not sent:
            sender.apply().get(disable_sync_subtasks=False)

    await_guards(site.locks)
    with start_worker(site.app, pool="solo", perform_ping_check=False):
        outer.delay(7)
        until(lambda: sent)
    assert not sent[0].deduplicated


def test_a_tick_that_is_sent_again_supersedes_no_debounced_call(site):
    site.declare(job={"lock_debounce": 1, "lock_unique_key": ["key"]}).start()
    name = uuid.uuid4()
    headers = Header(str(name), name.hex[:24], member=False, tick=True).added_to(None)

    def tick():
        return site.job.apply_async([7, "tick"], task_id=str(name), headers=dict(headers))

    results([tick()])
    call = site.job.delay(7, "user")
    tick()  # the first beat died before it recorded the run
    assert results([call]) == [7]


def test_a_unique_key_that_starts_with_the_tasks_name_is_another_call(site):
    await_guards(site.declare(job={**UNIQUE, "lock_unique_key": "{key}"}).locks)
    assert [site.job.delay(key).deduplicated for key in ("job:7", "7", "7")] == [False, False, True]


#: The background thread goes through the received requests while one is being built.
SLOW_ARRIVAL = """
import time
from celery_redlock._celery.worker.delivery import Delivery

def slowly(*args, original=Delivery.__init__):
    original(*args)
    time.sleep(1)

Delivery.__init__ = slowly
"""


def test_claims_are_kept_only_for_requests_that_are_whole(site):
    worker = site.declare(sabotage=SLOW_ARRIVAL, job={"lock_unique": "until_done"}).start()
    assert site.job.delay(1).get(30) == 1
    assert "cannot be used" not in worker.logs()
