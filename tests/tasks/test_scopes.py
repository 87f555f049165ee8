"""Promise 2: a call never gives way to one that will not do its work."""

import contextvars
import subprocess
import sys

import pytest

from celery_redlock import ConfigurationError, DuplicateTask

from ..support.app import build
from ..support.looking import await_guards
from ..support.processes import ROOT, Process
from ..support.site import results
from ..support.waiting import throughout, until

UNIQUE = {"lock_unique": "until_done", "lock_unique_key": ["key"]}
SINGLETON = {"base": "singleton", "lock_key": ["key"], "lock_unique_key": ["key"]}
tenant = contextvars.ContextVar("tenant")


def current_tenant():
    return tenant.get()


def command(site, *arguments):
    process = Process(site.folder, "command")
    process.start(*arguments)
    assert process.exit_code() == 0, process.logs()


REVOKES = {
    "result": lambda site, call: call.revoke(),
    "terminate": lambda site, call: site.app.control.terminate([call.id]),
    "stamp": lambda site, call: site.app.control.revoke_by_stamped_headers({"batch": "b"}),
    "command": lambda site, call: command(site, "control", "-t", "3", "revoke", call.id),
}


@pytest.mark.parametrize("revoke", REVOKES.values(), ids=REVOKES)
def test_a_call_is_not_collapsed_into_one_that_was_just_revoked(site, revoke):
    worker = site.declare(job=UNIQUE).start(args=["-Q", "elsewhere"])
    if revoke is not REVOKES["command"]:  # that one needs an answer
        worker.kill("SIGSTOP")  # so it has not heard of the revoke
    for options in ({}, {"countdown": 600}):
        call = site.job.s(len(options)).stamp(batch="b").apply_async(**options)
        assert site.job.apply_async([len(options)], **options).deduplicated
        revoke(site, call)
        assert not site.job.apply_async([len(options)], **options).deduplicated


def test_nor_dropped_for_a_run_that_is_being_terminated(site):
    site.declare(job=SINGLETON).start()
    first = site.job.delay(gate="go")
    site.witness.wait("start")
    site.app.control.terminate(first.id, destination=["a worker that is slow to hear"])
    second = site.job.delay()
    site.witness.wait("waiting", id=second.id)
    site.witness.open("go")
    assert second.get(30) == 0


def test_a_revoked_call_supersedes_nothing(site):
    site.declare(job={"lock_debounce": 0.2, "lock_unique_key": ["key"]})
    first = site.job.delay(0, "first")
    site.job.delay(0, "last").revoke()
    site.start()
    assert first.get(30) == 0


PURGES = {
    "control": lambda site: site.app.control.purge(),
    "command": lambda site: command(site, "purge", "-f"),
}


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.parametrize("purge", PURGES.values(), ids=PURGES)
def test_a_purged_call_swallows_none(site, purge):
    site.declare(job=UNIQUE)
    site.job.delay(0)
    site.job.apply_async([1], countdown=600)
    purge(site)
    site.plain.delay()
    assert not site.job.apply_async([1], countdown=600).deduplicated
    assert not site.job.delay(0).deduplicated
    until(lambda: site.job.apply_async([1], countdown=600).deduplicated)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_nor_for_long_does_one_that_has_vanished_in_another_way(site):
    first = site.declare(job=UNIQUE).job.delay()
    throughout(3, lambda: site.job.delay().id == first.id)
    with site.app.connection_for_write() as connection:
        connection.default_channel.queue_purge(site.app.conf.task_default_queue)
    until(lambda: not site.job.delay().deduplicated, 10)


def by_tag(name, args, kwargs, options, task):
    return {"queue": kwargs["tag"]} if "tag" in kwargs else None


def test_calls_to_other_queues_or_with_other_priorities_are_all_sent(site):
    await_guards(site.declare({"task_routes": [by_tag]}, job=UNIQUE).locks)
    ways = [{}, {"queue": "eu"}, {"queue": "us"}, {"queue": "us", "priority": 9}]
    calls = [site.job.apply_async(**way) for way in ways]
    assert not any(call.deduplicated for call in calls)
    assert [site.job.apply_async(**way).id for way in ways] == [call.id for call in calls]
    assert site.job.delay(tag="eu").id == calls[1].id


@pytest.mark.parametrize("differing", ["queue", "database"])
def test_two_apps_with_one_singletons_name_both_run_it(site, differing):
    conf = {"redlock_nodes": site.broker_url}
    site.declare(conf, job=SINGLETON).start()
    ours, conf = site.job, dict(site.app.conf.changes)
    first = ours.delay(gate="go")
    site.witness.wait("start")
    with pytest.raises(DuplicateTask):
        site.app.send_task("job").get(30)

    change = {
        "queue": {"task_default_queue": "b"},
        "database": {"broker_url": f"{site.broker_url}/2"},
    }
    site.declare(conf | change[differing], job=SINGLETON).start()
    second = site.job.delay()
    site.witness.wait("waiting", id=second.id)
    site.witness.open("go")
    assert results([first, second]) == [0, 0]
    assert site.witness.peak() == 1


def test_tenants_share_locks_and_nothing_else(site):
    conf = {"redlock_scope": f"{__name__}:current_tenant"}
    site.declare(conf, job=SINGLETON, shared={"lock_key": "k", "lock_conflict": "drop"}).start()

    def send(name, task=site.job, **kwargs):
        context = contextvars.Context()
        if name:
            context.run(tenant.set, name)
        return context.run(task.delay, **kwargs)

    first = send("a", gate="go")
    site.witness.wait("start")
    others = [send("b"), send(None), send(None), site.app.send_task("job")]
    until(lambda: len({event.id for event in site.witness.events("waiting")}) == 4)
    assert [send(name).id for name in "ab"] == [first.id, others[0].id]

    send("a", site.shared, gate="go")
    site.witness.wait("start", task="shared")
    with pytest.raises(DuplicateTask):
        send("b", site.shared).get(30)
    site.witness.open("go")
    assert results([first, *others]) == [0] * 5
    assert site.witness.peak(task="job") == 1


@pytest.mark.parametrize("given", ["tenant", "no.such:function", 7, object])
def test_a_bad_scope_is_named(tmp_path, given):
    app = build(tmp_path, {"broker_url": "redis://", "redlock_scope": given}, {"job": UNIQUE})
    with pytest.raises(ConfigurationError, match="redlock_scope"):
        app.tasks["job"].delay()


def test_django_tenants_need_no_setting(servers):
    command = [sys.executable, "-m", "tests.tasks.tenants", servers(1)[0].url]
    subprocess.run(command, check=True, cwd=ROOT, timeout=100)


def test_a_collapsed_call_does_not_wait_for_a_result_that_rpc_will_not_bring(site):
    site.declare({"result_backend": "rpc://"}, job=UNIQUE)
    first, second = site.job.delay(), site.job.delay()
    assert (second.deduplicated, second.id) == (True, first.id)
    with pytest.raises(DuplicateTask, match="rpc://"):
        second.get(5)
