"""The verdict on order, workflows and rates. Each function yields a line for each finding."""

import itertools
from collections import defaultdict

from .app import RATE, RATE_PERIOD, TTL


def out_of_order(calls, bodies, given_up):
    """An ordered call that first started before one that was sent earlier.

    `given_up` has the ids of messages that kombu had dropped, and that were reported as gone.
    """
    first_start = {}
    for body in sorted(bodies, key=lambda body: body.start):
        first_start.setdefault(body.id, body.start)
    by_key = defaultdict(list)
    for call in calls:
        if call.task == "event" and call.id in first_start and call.id not in given_up:
            by_key[call.keys[0]].append(call)
    for key, sent in by_key.items():
        for earlier, later in itertools.pairwise(sent):
            if first_start[later.id] < first_start[earlier.id]:
                yield f"{key}: {later} started before {earlier}"


def interleaved(steps, pauses):
    """A workflow whose step started after another had taken its key, unless its host was frozen."""
    last = {}
    for step in sorted(steps, key=lambda step: step["at"]):
        frozen = any(p.host == step["host"] and p.start < step["at"] < p.end + 1 for p in pauses)
        if step["token"] < last.get(step["key"], 0) and not frozen:
            yield f"{step} started after the workflow with token {last[step['key']]}"
        last[step["key"]] = max(step["token"], last.get(step["key"], 0))


def exceeded_rates(bodies, faults):
    """More starts in a period than the rate, unless a node forgot or a process stood still."""
    excuses = [f for f in faults if f.deed.startswith(("kill", "restart", "freeze"))]
    starts = sorted(body.start for body in bodies if body.task == "metered")
    for first, last in zip(starts, starts[RATE:], strict=False):
        excused = any(f.start < last and f.end > first - TTL for f in excuses)
        if last - first < RATE_PERIOD * 0.9 and not excused:  # the witness is late by the rest
            yield f"{RATE + 1} starts from {first:.3f} to {last:.3f}"
