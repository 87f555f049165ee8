"""Where the broker is the lock node, acknowledgements go on the lock's link."""

import pytest

from ..support.site import results
from ..support.waiting import throughout, until

REFUSED_AFTER_THE_FIRST = """
from celery_redlock._celery.worker import acknowledger
scripts = [acknowledger._ACKNOWLEDGE]
acknowledger._ACKNOWLEDGE = lambda *args: scripts.pop()(*args) if scripts else b"NONSENSE\\r\\n"
"""
NEVER_REPEATED = REFUSED_AFTER_THE_FIRST + "acknowledger.Acknowledger.confirm = lambda _: None"


def run_twenty(site):
    """Return how many transactions that cost the broker. kombu makes one for each fetch."""

    def transactions():
        return site.redis.client.info("commandstats").get("cmdstat_exec", {}).get("calls", 0)

    site.job.delay(-1).get(30)
    before = transactions()
    assert results([site.job.delay(n) for n in range(20)]) == list(range(20))
    return transactions() - before


def unacknowledged(site):
    return site.redis.client.keys("*unacked") + site.redis.client.keys("*unacked_index")


@pytest.mark.parametrize("prefix", ["", "shop:"])
@pytest.mark.parametrize("late", [False, True])
def test_the_worker_does_not_wait_for_them(site, prefix, late):
    conf = {"broker_transport_options": {"global_keyprefix": prefix}}
    site.declare(conf, job={"acks_late": late}).start()
    assert run_twenty(site) < 30
    until(lambda: not unacknowledged(site))


def test_another_database_of_the_same_server_is_not_the_broker(site):
    site.declare({"redlock_nodes": f"redis://127.0.0.1:{site.redis.port}/5"}, job={}).start()
    assert run_twenty(site) > 30
    until(lambda: not unacknowledged(site))


def test_one_that_fails_is_made_again(site):
    site.declare(sabotage=REFUSED_AFTER_THE_FIRST, job={}).start()
    run_twenty(site)
    until(lambda: not unacknowledged(site))


def test_without_that_the_message_would_come_again(site):
    site.declare(sabotage=NEVER_REPEATED, job={}).start()
    run_twenty(site)
    throughout(0.5, lambda: site.redis.client.hlen("unacked") == 20)
