"""Many threads or processes at once: one link for all, and a key that is always busy."""

import gc
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from celery_redlock import Redlock
from celery_redlock._node.script import pack

from ..support.looking import FORK, holders, leftovers, scripts_run
from ..support.proxy import Proxy
from ..support.topologies import tls_server
from ..support.waiting import until
from ..support.witness import Witness
from .test_interrupts import Stop, in_a_child
from .test_interrupts import stop as interrupt
from .test_line import in_line


def relock(locks, key, stop):
    """Fail unless every release is ahead of the next attempt."""
    while not stop.is_set():
        with locks.lock(key, wait=0):
            pass


@contextmanager
def crowd(locks, size):
    stop = threading.Event()
    with ThreadPoolExecutor(size) as pool:
        threads = [pool.submit(relock, locks, f"k{n}", stop) for n in range(size)]
        try:
            yield
        finally:
            stop.set()
    assert [future.exception() for future in threads] == [None] * size


def keeps_going(node):
    before = scripts_run(node)
    until(lambda: scripts_run(node) > before + 500)


def test_a_crowd_leaves_nothing_behind(steady, connect, prefix):
    with crowd(connect(steady[:1]), 32):
        keeps_going(steady[0])
    until(lambda: not leftovers(steady[0], prefix), 10)


def test_a_release_is_written_before_its_block_ends_though_others_wait(
    steady, connect, stack, prefix
):
    proxy = stack.enter_context(Proxy(steady[0].port))
    locks, asking, asked = connect([proxy], ttl=900, node_timeout=300), FORK.Event(), FORK.Event()

    def child():
        with locks.lock("k"):
            asking.set()
            asked.wait()
            threading.Thread(target=locks.try_lock, args=("other",), daemon=True).start()
            until(lambda: holders(steady[:1], prefix, "other"))
        os._exit(0)

    (process := FORK.Process(target=child)).start()
    assert asking.wait(60)
    proxy.replies.clear()
    asked.set()
    process.join()
    until(lambda: not holders(steady[:1], prefix, "k"))


def test_an_interrupt_in_one_thread_costs_the_others_nothing(steady, connect):
    locks, dice = connect(steady[:3]), random.Random(0)

    def child():
        signal.signal(signal.SIGALRM, interrupt)
        with crowd(locks, 8):
            for n in range(300):
                with suppress(Stop):
                    signal.setitimer(signal.ITIMER_REAL, dice.uniform(0.0002, 0.003))
                    for step in range(20):
                        with locks.lock(f"main:{n}:{step}"):
                            pass
                    signal.setitimer(signal.ITIMER_REAL, 0)

    in_a_child(child)


def test_callers_that_come_straight_back_take_turns(steady, connect, prefix, tmp_path):
    locks, witness, node = connect(steady[:1]), Witness(tmp_path), steady[0]

    def loop(name):
        for lap in range(30):
            with locks.lock("k"):
                witness.note("start", name=name)
                # The others are back in line, except on the last lap, when they are done.
                until(lambda lap=lap: lap == 29 or in_line(node, prefix) == 2)
                witness.note("end")

    lease, children = locks.try_lock("k"), []
    for name in range(3):
        children.append(FORK.Process(target=loop, args=(name,)))
        children[-1].start()
        until(lambda: in_line(node, prefix) == len(children))
    until(lambda: len(node.client.pubsub_channels(f"{prefix}:*")) == 3)
    lease.release()
    for child in children:
        child.join()
    assert [start.name for start in witness.events("start")] == [0, 1, 2] * 30
    assert witness.peak() == 1


def test_locks_that_are_made_anew_for_each_use_share_one_link(servers):
    (node,) = servers(1)
    before = node.client.info("stats")["total_connections_received"]
    for _ in range(10):
        with Redlock(node.url, restart_guard=False).lock("k", wait=0):
            pass
        gc.collect()
    assert node.client.info("stats")["total_connections_received"] - before == 1


def test_a_crowd_outlasts_a_broken_link_and_commands_too_long_for_one_write(servers, connect):
    (node,) = servers(1)
    locks, text = connect([node], node_timeout=10), os.urandom(8 * 2**20)
    with crowd(locks, 16):
        keeps_going(node)
        assert locks._locker.quorum.ask(pack((b"ECHO", text))) == [text]
        node.client.client_kill_filter(_type="normal", skipme=True)
        keeps_going(node)


def test_a_crowd_works_over_tls(stack, tmp_path):
    node, port, certificate = tls_server(stack, tmp_path)
    url = f"rediss://localhost:{port}?ssl_ca_certs={certificate}"
    with crowd(Redlock(url, restart_guard=False), 16):
        keeps_going(node)
