"""What is done to the cluster. Faults overlap in time, but a node or host has one at a time."""

import random
import signal
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from typing import NamedTuple

from kombu.exceptions import OperationalError

from celery_redlock import Redlock, RedlockError
from celery_redlock._base.clock import now

from . import load
from .app import TTL
from .cluster import halt, send


class Pause(NamedTuple):
    """A time in which a whole host was frozen, its watchdog included."""

    host: str
    start: float
    end: float


class Faults:
    def __init__(self, cluster, journal, pace, dice):
        self._cluster, self._journal, self._pace, self._dice = cluster, journal, pace, dice
        self._deck, self._threads = [], []
        self._kinds = [
            *(self.kill_node, self.restart_node, self.restart_node, self.freeze_node),
            *(self.cut_off_node, self.cut_off_host, self.cut_off_host, self.reset_connections),
            *(self.kill_child, self.freeze_child, self.kill_watchdog, self.freeze_watchdog),
            *(self.kill_worker, self.kill_host, self.freeze_host),
            *(self.kill_beat, self.freeze_beat, self.restart_broker),
        ]
        self.done, self.errors = Counter(), []
        #: For the verdict: host freezes, the drills' calls, and the runs frozen past their lease.
        self.pauses, self.calls, self.stale_runs = [], [], []

    def start_next(self):
        """Deal from a shuffled deck, so that even a short run has every kind."""
        if not self._deck:
            self._deck = [*self._dice.sample(self._kinds, len(self._kinds)), self.stale_holder]
        arguments = self._deck.pop(), random.Random(self._dice.random())
        self._threads.append(threading.Thread(target=self._inflict, args=arguments, daemon=True))
        self._threads[-1].start()

    def under_way(self):
        return sum(thread.is_alive() for thread in self._threads)

    def join(self):
        for thread in self._threads:
            thread.join()

    def _inflict(self, fault, dice):
        try:
            fault(dice)
        except Exception as error:  # noqa: BLE001  # reported as a finding
            self.errors.append(f"{fault.__name__}: {error!r}")
        else:
            self.done[fault.__name__] += 1

    # Lock nodes. None has persistence.

    def kill_node(self, dice):
        with self._one_of(self._cluster.nodes, dice, "kill") as node:
            node.server.kill()
            self._linger(dice)
            node.server.start()

    def restart_node(self, dice):
        with self._one_of(self._cluster.nodes, dice, "restart") as node:
            node.server.restart()

    def freeze_node(self, dice):
        with self._one_of(self._cluster.nodes, dice, "freeze") as node:
            node.server.freeze()
            self._linger(dice)
            node.server.thaw()

    # The broker, which has persistence.

    def restart_broker(self, dice):
        with self._one_of([self._cluster.broker], dice, "restart") as broker:
            broker.server.kill()
            self._pace.sleep(dice.uniform(0.1, 0.5) * TTL)
            broker.server.start()

    # The network.

    def cut_off_node(self, dice):
        """Cut one node off from some hosts, so that they have different majorities."""
        cluster = self._cluster
        with self._one_of(cluster.nodes, dice, "cut off") as node:
            hosts = dice.sample(cluster.workers, dice.randint(1, len(cluster.workers)))
            index = cluster.nodes.index(node)
            self._sever([host.proxies[index] for host in hosts], dice, dice.uniform(0.1, 1.5) * TTL)

    def cut_off_host(self, dice):
        """Cut a worker off from a majority of nodes, often for long enough to lose its leases."""
        with self._one_of(self._holders(self._cluster.workers), dice, "cut off") as host:
            count = dice.randint(len(host.proxies) // 2 + 1, len(host.proxies))
            self._sever(dice.sample(host.proxies, count), dice, dice.uniform(0.5, 1.7) * TTL)

    def reset_connections(self, dice):
        self._note("reset", "every connection")
        for host in self._cluster.workers + self._cluster.beats:
            for proxy in host.proxies:
                proxy.cut()

    def _sever(self, proxies, dice, length):
        way = dice.choice(["silence", "silence", "replies", "refuse"])
        for proxy in proxies:
            if way == "silence":
                proxy.silence()
            elif way == "replies":
                proxy.replies.clear()
            else:
                proxy.refusing = True
                proxy.cut()
        self._pace.sleep(length)
        # What was held back is either lost or delivered late.
        for proxy in proxies:
            if dice.random() < 0.5:
                proxy.cut()
            proxy.heal()

    # Parts of a worker.

    def kill_child(self, dice):
        with self._child(dice, "kill a child of") as (_, child):
            halt([child], signal.SIGKILL)

    def freeze_child(self, dice):
        """Its watchdog must keep its lease, or, with the nodes cut off, kill it in time."""
        with self._child(dice, "freeze a child of") as (host, child):
            send([child], signal.SIGSTOP)
            cut = host.proxies if dice.random() < 0.5 else []
            self._sever(cut, dice, dice.uniform(0.5, 1.7) * TTL)
            send([child], signal.SIGCONT)

    def kill_watchdog(self, dice):
        with self._watchdog(dice, "kill the watchdog of") as (host, watchdogs):
            send(watchdogs, signal.SIGKILL)
            self._pace.until(lambda: set(host.family()[1]) - set(watchdogs), "a new watchdog")

    def freeze_watchdog(self, dice):
        with self._watchdog(dice, "freeze the watchdog of") as (_, watchdogs):
            send(watchdogs, signal.SIGSTOP)
            self._linger(dice)
            send(watchdogs, signal.SIGCONT)

    # Whole hosts.

    def kill_worker(self, dice):
        with self._one_of(self._holders(self._cluster.workers), dice, "kill") as host:
            self._replace(host, spare_watchdog=True)

    def kill_host(self, dice):
        with self._one_of(self._holders(self._cluster.workers), dice, "kill all of") as host:
            self._replace(host)

    def freeze_host(self, dice):
        workers = self._holders(self._cluster.workers)
        with self._one_of(workers, dice, "freeze") as host, self._frozen(host):
            self._linger(dice)

    def kill_beat(self, dice):
        with self._one_of(self._cluster.beats, dice, "kill") as host:
            self._replace(host)

    def freeze_beat(self, dice):
        with self._one_of(self._cluster.beats, dice, "freeze") as host, self._frozen(host):
            self._linger(dice)

    def stale_holder(self, dice):
        """Freeze a holder that has its token, take its key, write, and let it write after us."""
        while not self._drill(f"drill-{dice.getrandbits(48):012x}"):
            pass  # another fault has killed the holder first

    def _drill(self, key):
        app, pace = self._cluster.app, self._pace

        def sent():
            with suppress(OperationalError):
                return load.send(app, "sleeper", [key], gate=key)

        self.calls.append(pace.until(sent, "the broker"))

        def with_token():
            return [b for b in self._journal.bodies() if b.keys == [key] and b.last_held]

        body = pace.until(with_token, "the drill's task to start")[0]
        hosts = [host for host in self._cluster.workers if host.name == body.host]
        with self._one_of(hosts, random, "freeze a holder on") as host:
            if not host.has(body.pid):
                app.witness.open(key)
                return False
            with self._frozen(host):
                app.witness.open(key)
                pace.until(lambda: self._supersede(key), "the frozen holder's key")
            pace.until(lambda: app.store.outcome(body.run), "the stale write")
        self.stale_runs.append(body.run)
        return True

    def _supersede(self, key):
        """Say whether the store has seen a later token than that of the frozen holder."""
        app = self._cluster.app
        with suppress(RedlockError), Redlock.for_app(app).lock(key, wait=0.5) as lease:
            return app.store.write([key], lease.token, f"driver:{lease.token}")
        return False

    def _replace(self, host, **how):
        host.kill(**how)
        host.start()
        self._pace.until(host.is_ready, f"{host.name} to start")

    @contextmanager
    def _frozen(self, host):
        start = now()
        processes = host.freeze()
        try:
            yield
        finally:
            send(processes, signal.SIGCONT)
            self.pauses.append(Pause(host.name, start, now()))

    # Choosing victims.

    def _running(self):
        moment = now()
        return [b for b in self._journal.bodies() if not b.outcome and b.last_seen > moment - 0.2]

    def _holders(self, hosts):
        """Prefer hosts on which a body has been running for a while."""
        names = {body.host for body in self._running() if body.last_seen - body.start > 0.2}
        return [host for host in hosts if host.name in names and not host.busy.locked()] or hosts

    @contextmanager
    def _child(self, dice, deed):
        forking = self._holders([host for host in self._cluster.workers if host.forks])
        with self._one_of(forking, dice, deed) as host:
            children = self._pace.until(lambda: host.family()[0], "a pool child")
            pids = {body.pid for body in self._running()}
            yield host, dice.choice([child for child in children if child.pid in pids] or children)

    @contextmanager
    def _watchdog(self, dice, deed):
        with self._one_of(self._holders(self._cluster.workers), dice, deed) as host:
            yield host, self._pace.until(lambda: host.family()[1], "a watchdog")

    @contextmanager
    def _one_of(self, targets, dice, deed):
        order = dice.sample(targets, len(targets))
        target = self._pace.until(
            lambda: next((each for each in order if each.busy.acquire(blocking=False)), None),
            "another fault to end",
        )
        try:
            self._note(deed, target.name)
            yield target
        finally:
            self._note(f"over: {deed}", target.name)
            target.busy.release()

    def _note(self, deed, target):
        self._cluster.app.witness.note("fault", deed=deed, target=target)

    def _linger(self, dice):
        self._pace.sleep(dice.uniform(0.1, 1.5) * TTL)
