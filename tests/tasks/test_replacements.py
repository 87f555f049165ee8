"""The claim of an "until_done" call lasts as long as its replacement, and no longer."""

import re
import signal

import pytest

from celery_redlock.inspect import Inspector

from ..support.waiting import throughout, until
from .test_uniqueness import UNIQUE, collapses
from .test_waiting import resting

REPLACEMENTS = """
from celery import group
from tests.support.app import Deeds

def replace_with(do):
    return lambda task, key: task.replace(task.app.tasks["plain"].si(key, "replacement", do=do))

def send_again(task, key):
    task.app.witness.note("sent", deduplicated=task.app.tasks["job"].delay(key).deduplicated)

def to_group(task, key):
    plain = task.app.tasks["plain"]
    return task.replace(group(plain.si(key, gate, gate=gate) for gate in ("never", "go")))

Deeds.to_group, Deeds.twice = to_group, replace_with("replace_with_plain")
Deeds.to_ignore = replace_with("ignore")
Deeds.to_send_again, Deeds.send_again = replace_with("send_again"), send_again
"""


def test_a_replacement_that_ends_without_a_result_swallows_no_call(site):
    site.declare({}, REPLACEMENTS, job=UNIQUE).start()
    site.job.delay(7, do="to_ignore")
    site.witness.wait("end", tag="replacement")
    until(lambda: not site.job.delay(7).deduplicated, 5)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_replacement_whose_worker_dies_swallows_no_call(site):
    site.declare({"redlock_ttl": 2}, REPLACEMENTS, job=UNIQUE).start(concurrency=1, workers=2)
    first = site.job.delay(do="replace_with_plain")
    runner = site.witness.wait("start", tag="replacement").worker
    throughout(3, lambda: collapses(site, first))
    next(each for each in site.workers if each.name() in runner).container.kill_everything()
    until(lambda: not collapses(site, first), 10)


def test_nor_one_whose_other_tasks_go_on(site):
    conf = {"redlock_ttl": 2, "worker_disable_prefetch": True}
    site.declare(conf, REPLACEMENTS, job=UNIQUE).start(concurrency=1, workers=2)
    first = site.job.delay(do="to_group")
    runner = site.witness.wait("start", tag="never").worker
    site.witness.wait("start", tag="go")
    next(each for each in site.workers if each.name() in runner).container.kill_everything()
    site.witness.open("go")
    until(lambda: not collapses(site, first), 10)


SHAPES = """
from celery import chord, group
from tests.support.app import Deeds

def shaped(task, shape):
    s = task.app.tasks["plain"].si
    return task.replace({
        "group": group(s(1), s(2)),
        "failing group": group(s(1), s(do="fail")),
        "chord": chord([s(1), s(2)], s(3)),
        "gated chord": chord([s(1), s(2)], s(3, gate="body")),
        "chain into a group": s(1) | group(s(2), s(3)),
        "failing chain": s(do="fail") | s(2),
        "ignoring chain": s(do="ignore") | s(2),
        "expiring chain": s(1) | s(2).set(expires=-1) | s(3),
        "dying chain": s(do="exit") | s(2),
    }[shape])

Deeds.shaped = shaped
"""


def test_a_replacement_of_any_shape_ends_its_claim_however_it_ends(site):
    site.declare({}, SHAPES, job=UNIQUE).start()
    site.witness.open("body")
    shapes = re.findall(r'"([a-z ]+)":', SHAPES)
    for shape in shapes:
        site.job.delay(shape, do="shaped")
    site.witness.wait("end", len(shapes), task="job")
    for shape in shapes:
        until(lambda shape=shape: not site.job.delay(shape).deduplicated)
    until(lambda: not leftovers_of(site, "replacement"))


def test_a_replacement_keeps_its_claim_in_a_backlog(site):
    site.declare({"redlock_ttl": 2}, QUIET, job=UNIQUE, quiet={"lock_key": "k"}).start()
    with site.locks.lock("k"):
        first = site.job.delay(do="to_quiet")
        until(lambda: resting(site) == 1)
        throughout(3, lambda: collapses(site, first))
    assert first.get(30) == 0
    until(lambda: not leftovers_of(site, "claim", "replacement"))


def test_and_while_its_chord_is_polled_for(site):
    (results := site.folder / "results").mkdir()
    site.declare({"result_backend": f"file://{results}"}, SHAPES, job=UNIQUE).start()
    first = site.job.delay("gated chord", do="shaped")
    site.witness.wait("end", key=1)
    throughout(3, lambda: collapses(site, first, "gated chord"))


def test_a_replacement_that_replaces_itself_keeps_the_claim(site):
    site.declare({"redlock_ttl": 2}, REPLACEMENTS, job=UNIQUE).start()
    first = site.job.delay(do="twice")
    site.witness.wait("start", 2, tag="replacement")
    throughout(3, lambda: collapses(site, first))
    site.witness.open("replacement")
    assert first.get(30) == 0
    until(lambda: not leftovers_of(site, "claim", "replacement"))


def leftovers_of(site, *kinds):
    return [key for kind in kinds for key in site.redis.client.keys(f"*:{{v1}}:{kind}:*")]


def test_a_plain_replacement_does_not_swallow_the_call_that_it_sends(site):
    site.declare({}, REPLACEMENTS, job=UNIQUE).start()
    site.job.delay(7, do="to_send_again")
    assert not site.witness.wait("sent").deduplicated


PAGES = """
from tests.support.app import Deeds

def page(task, key):
    stamps = (task.request.stamps or {}).get("redlock_claim") or []
    task.app.witness.note("page", stamps=len(stamps))
    return task.replace(task.si(key - 1, do="page")) if key else key

Deeds.page = page
"""


@pytest.mark.parametrize("chained", [True, False])
def test_stamps_do_not_pile_up_as_a_call_replaces_itself(site, chained):
    site.declare({}, PAGES, job={"lock_unique": "until_done"}).start()
    pages = site.job.si(10, do="page")
    (pages | site.plain.si() if chained else pages).delay().get(40)
    counts = [page.stamps for page in site.witness.events("page")]
    assert max(counts) <= 4


STAGES = """
from celery import chain
from tests.support.app import Deeds

def stages(task, key):
    return task.replace(chain(task.app.tasks["plain"].si(n, do="stage") for n in range(7)))

def stage(task, key):
    task.app.witness.note("stage", stamps=len(task.request.stamps["redlock_claim"]))
    return task.replace(task.si(key))

Deeds.stages, Deeds.stage = stages, stage
"""


def test_nor_as_the_steps_of_its_replacement_replace_themselves(site):
    site.declare({}, STAGES, job=UNIQUE).start()
    call = site.job.delay(do="stages")
    assert call.get(30) == 6
    assert max(stage.stamps for stage in site.witness.events("stage")) == 1


MOVING = """
from tests.support.app import Deeds

def to_plain(task, key):
    return task.replace(task.app.tasks["plain"].si(key, "first", gate="move", do="move"))

def move(task, key):
    return task.replace(task.si(key, "second", gate="never"))

def move_and_linger(task, key):
    try:
        return move(task, key)
    finally:
        task.app.witness.wait("start", tag="second")

Deeds.to_plain, Deeds.move = to_plain, move_and_linger
"""


def test_a_replacement_that_moves_to_a_worker_that_dies_swallows_no_call(site):
    conf = {"redlock_ttl": 6, "worker_disable_prefetch": True}
    site.declare(conf, MOVING, job=UNIQUE).start(concurrency=1, workers=2)
    first = site.job.delay(do="to_plain")
    site.witness.wait("start", tag="first")
    site.witness.open("move")
    runner = site.witness.wait("start", tag="second").worker
    throughout(0.8, lambda: collapses(site, first))  # the first worker lets it go meanwhile
    next(each for each in site.workers if each.name() in runner).container.kill_everything()
    until(lambda: not collapses(site, first))


PUBLISHING = """
from celery import signals
from tests.support.app import wait_for

@signals.before_task_publish.connect(weak=False)
def slow_broker(sender, **_):
    from celery import current_task
    if sender == "plain":
        current_task.app.witness.note("publishing")
        wait_for(current_task, "never")
"""


def test_a_call_whose_worker_dies_as_it_publishes_its_replacement_swallows_no_call(site):
    site.declare({"redlock_ttl": 4}, PUBLISHING, job=UNIQUE).start(concurrency=1)
    first = site.job.delay(do="replace_with_plain")
    site.witness.wait("publishing")
    assert collapses(site, first)
    site.workers[0].container.kill_everything()
    until(lambda: not collapses(site, first))


OVERRIDING = """
from celery import Task
from tests.support.app import BASES, Deeds

class Routing(Task):
    def replace(self, sig, priority=0):
        return super().replace(sig.set(priority=priority))

BASES["plain"] = Routing
Deeds.urgently = lambda task, key: task.replace(task.si(key), priority=3)
"""


def test_a_plain_task_keeps_the_parameters_of_its_own_replace(site):
    site.declare({}, OVERRIDING, job=UNIQUE).start(concurrency=1)
    assert site.plain.delay(7, do="urgently").get(30) == 7


DEEDS = """
from tests.support.app import Deeds

def to_expiring(task, key):
    plain = task.app.tasks["plain"]
    return task.replace(plain.si(key).set(queue=key, expires=1))

def to_unknown(task, key):
    unknown = task.app.signature("not_deployed_yet", immutable=True)
    return task.replace(unknown | task.app.tasks["plain"].si(key))

def to_later(task, key):
    return task.replace(task.app.tasks["plain"].si(key).set(countdown=120))

Deeds.to_expiring, Deeds.to_unknown, Deeds.to_later = to_expiring, to_unknown, to_later
"""


def test_a_replacement_that_expires_in_its_queue_swallows_no_call(site):
    site.declare({"redlock_ttl": 2}, DEEDS, job=UNIQUE).start(concurrency=1)
    queue = f"{site.app.conf.task_default_queue}.slow"
    first = site.job.delay(queue, do="to_expiring")
    site.witness.wait("end", task="job")
    until(lambda: not collapses(site, first, queue))


def test_a_replacement_whose_first_task_is_unknown_swallows_no_call(site):
    site.declare({"redlock_ttl": 2}, DEEDS, job=UNIQUE).start(concurrency=1)
    first = site.job.delay(do="to_unknown")
    site.witness.wait("end", task="job")
    until(lambda: not collapses(site, first))


def test_a_replacement_keeps_its_claim_through_a_warm_shutdown(site):
    site.declare({"redlock_ttl": 3}, DEEDS, job=UNIQUE).start(concurrency=1)
    first = site.job.delay(do="to_later")
    until(lambda: site.redis.client.keys("*:replacement:*"))
    old = site.workers[0]
    site.start(concurrency=1)
    assert collapses(site, first)
    old.container.kill(signal.SIGTERM)
    until(lambda: old.container.status != "running")
    throughout(5, lambda: collapses(site, first))


ODD_ENDS = """
from celery import group
from tests.support.app import Deeds

def to_generated(task, key):
    plain = task.app.tasks["plain"]
    options = [{}, {}, {}, {"queue": key, "expires": 1}]
    return task.replace(group(plain.si().set(**each) for each in options))

def to_repeated(task, key):
    return task.replace(group([task.app.tasks["plain"].si(do="count")] * key))

def to_stuck(task, key):
    return task.replace(task.app.tasks["plain"].si(key, "replacement", do="stuck_in_c"))

def count(task, key):
    return len(task.request.stamps["redlock_claim"])

Deeds.to_stuck = to_stuck
Deeds.to_generated, Deeds.to_repeated, Deeds.count = to_generated, to_repeated, count
"""


def test_a_replacement_that_is_killed_after_a_cold_shutdown_swallows_no_call(site):
    site.declare({"redlock_ttl": 2}, ODD_ENDS, job=UNIQUE).start(concurrency=1)
    first = site.job.delay(do="to_stuck")
    site.witness.wait("start", tag="replacement")
    until(lambda: any((site.app.control.inspect(limit=1).active() or {}).values()))
    site.workers[0].container.kill(signal.SIGQUIT)
    until(lambda: first.state == "RETRY")  # Celery has cancelled it, and sends no retry
    site.workers[0].container.kill_everything()
    assert not site.redis.client.llen(site.app.conf.task_default_queue)
    until(lambda: not collapses(site, first))


def test_a_generated_group_that_expires_in_its_queue_swallows_no_call(site):
    site.declare({"redlock_ttl": 2}, ODD_ENDS, job=UNIQUE).start(concurrency=1)
    queue = f"{site.app.conf.task_default_queue}.slow"
    first = site.job.delay(queue, do="to_generated")
    site.witness.wait("end", task="job")
    until(lambda: not collapses(site, first, queue))


def test_stamps_do_not_double_with_each_repeat_of_a_signature(site):
    site.declare({}, ODD_ENDS, job=UNIQUE).start(concurrency=1)
    assert max(site.job.delay(8, do="to_repeated").get(30)) <= 8


ELSEWHERE = """
from tests.support.app import Deeds

def to_queued(task, key):
    return task.replace(task.app.tasks["plain"].si(key).set(queue=key))

Deeds.to_queued = to_queued
"""


def test_a_purged_replacement_swallows_no_call(site):
    site.declare({"redlock_ttl": 2}, ELSEWHERE, job=UNIQUE).start(concurrency=1)
    queue = f"{site.app.conf.task_default_queue}.slow"
    first = site.job.delay(queue, do="to_queued")
    until(lambda: site.redis.client.llen(queue))
    throughout(3, lambda: collapses(site, first, queue))
    with site.app.connection_for_write() as connection:
        assert connection.default_channel.queue_purge(queue) == 1
    until(lambda: not collapses(site, first, queue))


QUIET = """
from tests.support.app import Deeds

Deeds.to_quiet = lambda task, key: task.replace(task.app.tasks["quiet"].si(key))
"""


def test_a_replacement_that_is_purged_from_a_backlog_swallows_no_call(site):
    quiet = {"lock_key": "k", "ignore_result": True}
    site.declare({"redlock_ttl": 2}, QUIET, job=UNIQUE, quiet=quiet).start(concurrency=1)
    with site.locks.lock("k"):
        first = site.job.delay(do="to_quiet")
        until(lambda: resting(site) == 1)
        assert Inspector(site.app).purge("k") == 1
    until(lambda: not collapses(site, first))
