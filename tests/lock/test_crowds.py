"""Many threads or processes at once: shared writes, spinning, and a key that is always busy."""

import gc
import math
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from celery_redlock import Redlock
from celery_redlock._base.clock import now
from celery_redlock._node.poller import Poller
from celery_redlock._node.request import Request
from celery_redlock._node.script import pack
from celery_redlock._node.wiring import Wiring

from ..support.looking import FORK, granted, leftovers
from ..support.topologies import tls_server
from ..support.waiting import until
from ..support.witness import Witness
from .test_interrupts import Stop, in_a_child
from .test_interrupts import stop as interrupt
from .test_line import in_line


def relock(locks, key, stop):
    """Fail unless every release is written by the end of its block, and ahead of the next bid."""
    outbox = locks._locker.quorum.fanout.wiring.outbox
    while not stop.is_set():
        with locks.lock(key, wait=0) as lease:
            pass
        assert not any(lease._card.bid.owner in left.command for left in outbox.copy())


def test_a_crowd_shares_writes_and_leaves_none_behind(steady, connect, prefix, monkeypatch):
    locks, stop, batches, write = connect(steady[:1]), threading.Event(), [], Wiring._write_outbox
    monkeypatch.setattr(
        Wiring, "_write_outbox", lambda w: (batches.append(len(w.outbox)), write(w))
    )
    with ThreadPoolExecutor(32) as pool:
        crowd = [pool.submit(relock, locks, f"k{n}", stop) for n in range(32)]
        try:
            until(lambda: sum(size > 1 for size in batches) > 20)
        finally:
            stop.set()
    assert [future.exception() for future in crowd] == [None] * 32
    assert not locks._locker.quorum.fanout.wiring.outbox
    until(lambda: not leftovers(steady[0], prefix), 10)


def test_an_interrupt_in_one_thread_costs_the_others_nothing(steady, connect):
    locks, stop, dice = connect(steady[:3]), threading.Event(), random.Random(0)

    def child():
        signal.signal(signal.SIGALRM, interrupt)
        with ThreadPoolExecutor(8) as pool:
            crowd = [pool.submit(relock, locks, f"k{n}", stop) for n in range(8)]
            for n in range(300):
                with suppress(Stop):
                    signal.setitimer(signal.ITIMER_REAL, dice.uniform(0.0002, 0.003))
                    for step in range(20):
                        with locks.lock(f"main:{n}:{step}"):
                            pass
                    signal.setitimer(signal.ITIMER_REAL, 0)
            stop.set()
        assert [future.exception() for future in crowd] == [None] * 8

    in_a_child(child)


def test_a_node_that_never_answers_within_a_spin_is_seldom_spun_for():
    silent, _ = ends = os.pipe()
    poller, spun = Poller([silent]), set()
    for wait in range(1000):
        poller._poll = lambda ms, wait=wait: spun.add(wait) if ms == 0 else []
        poller.wait(0.05, eager=True)
    assert 0 < len(spun) < 15
    for end in ends:
        os.close(end)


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


def test_a_wake_up_that_an_interrupt_cut_short_delays_no_write(steady, connect):
    fanout = connect(steady[:1])._locker.quorum.fanout
    gone, left = (Request(pack((b"PING",)), 1, now() + 60, None, math.inf) for _ in range(2))
    fanout._woken.add(gone)
    fanout.wiring.leave(left)
    fanout._post()
    assert not fanout.wiring.outbox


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
    locks, stop = connect([node], node_timeout=10), threading.Event()
    until(lambda: granted(locks))
    (state,) = locks._locker.quorum.fanout.wiring.nodes
    with ThreadPoolExecutor(16) as pool:
        crowd = [pool.submit(relock, locks, f"k{n}", stop) for n in range(16)]
        try:
            until(lambda: state.link._direct)
            text = os.urandom(8 * 2**20)
            assert locks._locker.quorum.poll(pack((b"ECHO", text))) == [text]
            broken = state.link
            node.client.client_kill_filter(_type="normal", skipme=True)
            until(lambda: (link := state.link) and link is not broken and link._direct)
        finally:
            stop.set()
    assert [future.exception() for future in crowd] == [None] * 16


def test_a_crowd_keeps_to_tls(stack, tmp_path):
    _, port, certificate = tls_server(stack, tmp_path)
    locks = Redlock(f"rediss://localhost:{port}?ssl_ca_certs={certificate}", restart_guard=False)
    assert granted(locks)
    link = locks._locker.quorum.fanout.wiring.nodes[0].link
    link.expect_crowd(True)
    assert link._direct is None
