"""Promise 13 where hooks take time between a grant and its start."""

import pytest

from celery_redlock import Limit, Rate

from ..support.site import results
from ..support.waiting import throughout, until
from ..support.witness import most_in_a_window
from .test_waiting import resting

pytestmark = pytest.mark.wide

SLOW_HOOK = """
import time
from celery.signals import task_prerun

task_prerun.connect(lambda task, **_: time.sleep(2 * (task.name == "slow")), weak=False)
"""


def test_another_tasks_hooks_do_not_use_up_a_time_limit(site):
    rated = {"lock_key": Rate("k", (1, 3))}
    site.declare({}, SLOW_HOOK, slow=rated, quick=rated | {"soft_time_limit": 1})
    site.start(concurrency=1)
    site.locks.pause("k")
    calls = []
    for number, task in enumerate([site.slow, site.slow, site.quick]):
        calls.append(task.delay(number))
        until(lambda: resting(site) == len(calls))
    site.locks.resume("k")
    assert results(calls) == [0, 1, 2]


#: What the transport does when a link breaks before the reply.
SENT_AGAIN = """
from celery_redlock._quorum.locking import Grant, Locking

def twice(*args, acquire=Locking.acquire, **kwargs):
    outcome = yield from acquire(*args, **kwargs)
    return (yield from acquire(*args, **kwargs)) if isinstance(outcome, Grant) else outcome

Locking.acquire = twice
"""


def test_an_early_grant_that_is_asked_for_again_keeps_its_delay(site):
    rated = {"lock_key": Rate("k", (1, 3))}
    site.declare({}, SLOW_HOOK + SENT_AGAIN, slow=rated, quick=rated).start(concurrency=1)
    site.locks.pause("k")
    calls = []
    for number, task in enumerate([site.slow, site.slow, site.quick]):
        calls.append(task.delay(number))
        until(lambda: resting(site) == len(calls))
    site.locks.resume("k")
    results(calls)
    *_, before, last = sorted(start.at for start in site.witness.events("start"))
    assert last - before > 2.8


def test_an_ordered_call_that_is_granted_early_is_not_overtaken(site):
    rate, limit = Rate("k", (1, 3)), Limit("o", 5)
    site.declare(
        {},
        SLOW_HOOK,
        slow={"lock_key": rate},
        rated={"lock_keys": [limit, rate], "lock_ordered": True},
        free={"lock_key": limit, "lock_ordered": True},
    ).start("threads")
    site.locks.pause("k")
    calls = [site.slow.delay() for _ in range(3)]
    until(lambda: resting(site) == 3)
    site.locks.resume("k")
    site.witness.wait("start", 2)
    calls += [site.rated.delay(), site.free.delay()]
    results(calls)
    starts = sorted(site.witness.events("start"), key=lambda start: start.at)
    assert [start.task for start in starts if start.task != "slow"] == ["rated", "free"]


HOOK = """
import time
from celery.signals import task_prerun

task_prerun.connect(lambda **_: time.sleep({seconds}), weak=False)
"""


def test_time_in_hooks_neither_lengthens_a_period_nor_holds_up_the_next_call(site):
    site.declare(sabotage=HOOK.format(seconds=1), job={"lock_key": Rate("k", (2, 2))})
    site.start("threads")
    site.locks.pause("k")
    calls = [site.job.delay(n) for n in range(12)]
    until(lambda: resting(site) == 12)
    site.locks.resume("k")
    results(calls)
    starts = sorted(start.at for start in site.witness.events("start"))
    assert most_in_a_window(starts, 1.6) <= 2
    assert min(later - at for at, later in zip(starts[4:], starts[6:], strict=False)) < 2.8


GATED_HOOK = """
from celery.signals import task_prerun
from tests.support.waiting import until

@task_prerun.connect(weak=False)
def linger(**_):
    app.witness.note("prerun")
    until(lambda: app.witness.is_open("prerun"), 60)
"""


def test_a_call_whose_start_has_lapsed_in_an_outage_waits_again(site, servers):
    (node,) = servers(1)
    conf = {"redlock_nodes": node.url, "redlock_ttl": 2}
    site.declare(conf, GATED_HOOK, job={"lock_key": Rate("k", "1/s")}).start()
    call = site.job.delay(1)
    site.witness.wait("prerun")
    node.freeze()
    throughout(2.5, lambda: not call.ready())
    site.witness.open("prerun")
    node.thaw()
    assert call.get(30) == 1
    assert len(site.witness.events("prerun")) == 2
