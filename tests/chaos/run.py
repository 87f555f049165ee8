"""One run: send the calls amid the faults, heal, drain, wait out retention, and judge."""

import json
import math
import random
import threading
from collections import Counter
from contextlib import suppress
from datetime import datetime

from kombu.exceptions import OperationalError
from redis import RedisError

from celery_redlock import LockUnavailable, Redlock
from celery_redlock._base.clock import now, wall

from . import load, sequences, verdict
from .app import RETENTION, TTL, UNIQUE_TTL
from .cluster import Cluster
from .faults import Faults
from .journal import Journal
from .pace import PATIENCE, CalledOff, Pace

_CALLS_PER_SECOND = 70
_FAULT_GAP = 1.4
#: Past these the driver waits, so a slow machine makes a run longer and not different.
_MOST_QUEUED, _MOST_FAULTS = 300, 5


class Run:
    def __init__(self, stack, folder, *, tasks, faults, nodes, seed, burst, broker):
        self._rate = math.inf if burst else _CALLS_PER_SECOND
        self._began, self._tasks, self._fault_count = now(), tasks, faults
        self._pace, self._journal = Pace(), Journal(folder)
        self._cluster = cluster = Cluster(stack, folder, nodes, broker)
        self._app, self._dice = cluster.app, random.Random(f"calls {seed}")
        self._faults = Faults(cluster, self._journal, self._pace, random.Random(f"faults {seed}"))
        self._broker, self._unsent = cluster.broker.server, 0
        self._calls, self._leftovers, self._errors = [], [], []
        self._redelivering = threading.Thread(target=self._redeliver, daemon=True)
        self._redelivering.start()
        # Before the processes are ended, lest a fault start another.
        stack.callback(self._stop)

    def go(self):
        cluster, pace = self._cluster, self._pace
        try:
            for host in cluster.workers + cluster.beats:
                pace.until(host.is_ready, f"{host.name} to start")
            with Redlock.for_app(self._app).lock("ready", wait=60):
                pass
            self._storm()
            self._faults.join()
            for host in cluster.beats:
                host.is_ready()
                host.kill()
            self._drain()
            for host in cluster.workers:
                host.is_ready()
            # A node is told for two TTLs of what it missed, and a sweep follows a lease's expiry.
            with suppress(TimeoutError):
                patience = RETENTION + 5 * TTL + self._broker.doubt
                pace.until(self._is_clean, "keys to expire", patience)
        except (TimeoutError, RuntimeError) as error:
            self._errors.append(str(error))
        self._stop()

    def _storm(self):
        """Spread the calls and the faults evenly over one span."""
        tasks, faults, pace = self._tasks, self._fault_count, self._pace
        span = max(tasks / self._rate, faults * _FAULT_GAP)
        agenda = [(span * n / tasks, self._call) for n in range(tasks)]
        agenda += [(span * n / faults, self._fault) for n in range(faults)]
        start = now()
        limit = start + 6 * span + 120
        for due, action in sorted(agenda, key=lambda item: item[0]):
            if now() > limit:
                raise TimeoutError(f"only {len(self._calls):,} calls could be sent in time")
            # Of the time lost to waiting, only a few seconds are made up for.
            start = max(start, now() - due - 5)
            pace.sleep(start + due - now())
            action()

    def _drain(self):
        """Wait for as long as calls get done: the slow ones queue up on their few keys."""

        def done():
            return len({body.id for body in self._journal.bodies() if body.outcome == "done"})

        def is_over():
            self._pace.sleep(0.5)
            return self._broker.is_drained() and not self._lost_calls()

        while not is_over():
            before = done()
            self._pace.until(
                lambda before=before: done() > before or is_over(),
                "another call to get done, or the broker to drain",
                PATIENCE + self._broker.doubt,
            )

    def _lost_calls(self):
        calls, bodies = self._calls + self._faults.calls, self._journal.bodies()
        return list(verdict.lost_calls(calls, bodies, self._failures(), self._journal.steps))

    def _call(self):
        if len(self._calls) % 50 == 0:
            self._pace.until(self._has_room, "the queue to shrink")
        self._pace.until(self._send, "a call to be accepted")

    def _has_room(self):
        with suppress(OSError, RedisError, OperationalError):
            return self._broker.queued() < _MOST_QUEUED
        return True  # calls are to meet the broker's outage too

    def _send(self):
        try:
            self._calls.append(load.send_any(self._app, self._dice))
        except LockUnavailable, OperationalError:  # no place in the order, or no broker
            self._unsent += 1
            return False
        return True

    def _fault(self):
        self._pace.until(lambda: self._faults.under_way() < _MOST_FAULTS, "a fault to end")
        self._faults.start_next()

    def _redeliver(self):
        try:
            while True:
                self._broker.tend()
                self._pace.sleep(0.5)
        except CalledOff:
            pass
        except Exception as error:  # noqa: BLE001  # reported as a finding
            self._errors.append(f"redelivering failed: {error!r}")

    def _is_clean(self):
        self._pace.sleep(0.2)
        longest_mark = UNIQUE_TTL + now() - self._began
        self._leftovers = [
            f"{node.name}: {text}"
            for node in self._cluster.nodes
            for text in verdict.leftovers(node.server.client, longest_mark)
        ]
        self._leftovers += [f"broker: {text}" for text in self._broker.leftovers()]
        return not self._leftovers

    def _stop(self):
        self._pace.call_off()
        self._faults.join()
        self._redelivering.join()

    def _failed_results(self):
        client = self._app.backend.client
        results = (json.loads(client.get(key)) for key in client.scan_iter("celery-task-meta-*"))
        return [result for result in results if result["status"] == "FAILURE"]

    def _failures(self):
        failures = {r["task_id"]: r["result"]["exc_type"] for r in self._failed_results()}
        for body in self._journal.bodies():
            if body.host == "released" and failures.get(body.id) == "Reject":
                failures[body.id] = verdict.UNSENT_RETRY
        return failures

    def _refusals(self):
        """Say, by task id, when a step did not start as its workflow had lost its lock."""
        return {
            r["task_id"]: datetime.fromisoformat(r["date_done"]).timestamp() - wall() + now()
            for r in self._failed_results()
            if "this step does not start" in str(r["result"])
        }

    def report(self):
        """Return lines that say what happened, and the findings by kind."""
        faults, journal, calls = self._faults, self._journal, self._calls + self._faults.calls
        bodies, writes, failures = journal.bodies(), self._app.store.writes(), self._failures()
        outcomes, dropped = Counter(body.outcome for body in bodies), self._broker.dropped
        nodes = {node.name for node in self._cluster.nodes}
        again = verdict.second_runs(bodies, journal.faults, nodes)
        steps = sequences.repeated_steps(journal.steps, journal.faults)
        gone = journal.given_up & set(dropped)
        overtaken = sequences.order(calls, bodies, journal.faults, nodes, gone)
        windows, exceeded = sequences.rates(bodies, journal.faults, nodes)
        ticks = sum(body.task == "report" for body in bodies)
        finished = {step["done"] for step in journal.steps}
        failed = Counter(
            c.task for c in calls if failures.get(c.id) == "LockLost" and c.id not in finished
        )
        unlocked = sequences.lost_locks(
            calls, journal.steps, self._refusals(), journal.faults, nodes
        )
        unsent_steps = sum(failures.get(call.id) == "OperationalError" for call in calls)
        errors = [*self._errors, *faults.errors, *verdict.unexpected_errors(bodies, failures)]
        # A workflow has a place given up if the message's run was killed, or its publish failed.
        # A step that is given up wrongly is refused when it comes, which `lost_locks` finds.
        alive = (journal.given_up - gone) & {call.id for call in calls if call.task != "workflow"}
        errors += [f"{each} was given up, though kombu had not dropped it" for each in alive]
        if not ticks:
            errors.append("the beats' singleton never ran")
        summary = [
            f"{len(calls):,} calls and {faults.done.total():,} faults "
            f"on {len(self._cluster.nodes)} lock nodes, in {now() - self._began:.0f} s",
            "Faults: " + ", ".join(f"{kind} {n}" for kind, n in sorted(faults.done.items())),
            f"Calls: {sum(call.collapsed for call in calls):,} collapsed into an equal one, "
            f"{failed.total():,} failed with LockLost ({failed['workflow']:,} workflows); "
            f"{unsent_steps:,} workflows failed as Celery could not publish a step; "
            f"{list(failures.values()).count(verdict.UNSENT_RETRY):,} retries lost by version 0.1; "
            f"{self._unsent:,} more were refused to their sender",
            f"Second runs: {len(again['died']):,} after the first had died, "
            f"{len(again['lost']):,} after it had lost its lease, "
            f"{len(again['cut off']):,} after it had ended out of reach of the nodes, "
            f"{len(again['late']):,} after the {RETENTION:g} s for which a run is remembered, "
            f"{len(again['wiped']):,} after a majority was wiped",
            f"Plain steps: {len(journal.steps):,} ran; again {len(steps['redelivered']):,} after a "
            f"redelivery, {len(steps['resent']):,} across a restart of the broker, and "
            f"{len(steps['late']):,} in a workflow that came again after {RETENTION:g} s",
            f"Order: {sum(call.task == 'event' for call in calls):,} calls, whose keys stood "
            f"still for up to {sequences.longest_stall(calls, bodies):.0f} s; overtaken "
            f"{len(overtaken['gone']):,} times after kombu had dropped one, and "
            f"{len(overtaken['wiped']):,} by a higher priority after a majority was wiped",
            f"Rate: {windows['judged']:,} windows judged, of which {windows['full']:,} were full "
            f"and {windows['held up']:,} short by no more than a process was held up; "
            f"{windows['wiped']:,} not judged, as a node lost its data",
            f"Bodies: {outcomes['done']:,} finished, {outcomes['lost']:,} stopped by LockLost, "
            f"{outcomes[None]:,} killed; {sum(body.waited for body in bodies):,} had waited; "
            f"{ticks:,} were the singleton's; "
            f"{sum(body.host == 'released' for body in bodies):,} ran on version 0.1",
            f"Kombu: {len(dropped):,} messages popped and not recorded, which the harness put "
            f"back; {len(journal.given_up):,} places given up",
            f"Stale holders: {len(faults.stale_runs):,} provoked, "
            f"{sum(not write.accepted for write in writes.values()):,} writes refused, "
            f"{verdict.count_stale_overlaps(bodies, faults.pauses):,} bodies started beside one",
        ]
        return summary, {
            "overlaps": list(verdict.overlaps(bodies, faults.pauses)),
            "token faults": list(verdict.token_faults(bodies, writes, faults.stale_runs)),
            "lost calls": self._lost_calls(),
            "calls out of order": overtaken["unexplained"],
            "interleaved workflows": list(sequences.interleaved(journal.steps, faults.pauses)),
            "workflows that lost their lock": list(unlocked),
            "exceeded rates": exceeded,
            "second runs": again["unexplained"] + steps["unexplained"],
            "leftover keys": self._leftovers,
            "errors": errors,
        }
