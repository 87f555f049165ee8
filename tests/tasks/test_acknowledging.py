"""Where the broker is the lock node, acknowledgements go on a link to it."""

import pytest

from ..support.proxy import Proxy
from ..support.site import results
from ..support.waiting import throughout, until
from .test_redelivery import restore

REFUSED_AFTER_THE_FIRST = """
from celery_redlock._celery.worker import acknowledger
scripts = [acknowledger._ACKNOWLEDGE]
acknowledger._ACKNOWLEDGE = lambda *args: scripts.pop()(*args) if scripts else b"NONSENSE\\r\\n"
"""
NEVER_REPEATED = REFUSED_AFTER_THE_FIRST + "acknowledger.Acknowledger.confirm = lambda _: None"

# These only time a fault, so that it meets the second acknowledgement.
AT_THE_SECOND = """
import signal, socket, threading, time
from kombu.transport import virtual
acks = []
def basic_ack(self, tag, *args, real=virtual.Channel.basic_ack, **kwargs):
    acks.append(tag)
    if len(acks) == 2:
        meanwhile()
    real(self, tag, *args, **kwargs)
virtual.Channel.basic_ack = basic_ack
"""
PAUSE = """
def meanwhile():
    app.witness.note("acknowledging")
    while not app.witness.is_open("acknowledge"):
        time.sleep(0.005)
"""
QUIT = """
def send(self, *args, real=socket.socket.send):
    if threading.current_thread() is threading.main_thread():
        del socket.socket.send
        signal.raise_signal(signal.SIGQUIT)
    return real(self, *args)
def meanwhile():
    socket.socket.send = send
"""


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


def test_one_that_a_broken_connection_swallows_leaves_a_mark(site, stack):
    proxy = stack.enter_context(Proxy(site.redis.port))
    worker = site.declare({"broker_url": proxy.url}, AT_THE_SECOND + PAUSE, job={}).start()
    site.job.delay(0).get(30)
    assert site.job.delay(1).get(30) == 1
    site.witness.wait("acknowledging")
    proxy.refusing = True
    proxy.cut()
    site.witness.open("acknowledge")
    worker.assert_log_exists("Cannot connect")
    proxy.heal()
    until(lambda: site.redis.client.keys("*:done:*"))
    restore(site)
    worker.assert_log_exists("has run already")
    assert len(site.witness.events("start", key=1)) == 1


def test_a_cold_shutdown_may_land_in_the_middle_of_one(site):
    worker = site.declare(sabotage=AT_THE_SECOND + QUIT, job={"base": "singleton"}).start()
    site.job.delay(0).get(30)
    site.job.delay(1, gate="never")
    until(lambda: worker.container.status == "exited")
