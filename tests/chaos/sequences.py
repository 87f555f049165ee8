"""The verdict on order, workflows and rates."""

from collections import Counter, defaultdict

from .app import RATE, RATE_PERIOD, RETENTION
from .verdict import wiped

#: What promise 13 allows for a process that is held up as its body is let go.
_MARGIN = min(0.015 * RATE_PERIOD, 0.02)


def order(calls, bodies, faults, nodes, gone):
    """Sort the ordered calls that were overtaken by what, if anything, promise 12 allows it for.

    "gone": kombu had dropped it, and it was given up. "wiped": a majority of nodes forgot it before
    a call of higher priority was sent. "unexplained" is a finding.
    """
    first_start, found, due = {}, defaultdict(list), defaultdict(list)
    for body in sorted(bodies, key=lambda body: body.start):
        first_start.setdefault(body.id, body.start)
    events = [call for call in calls if call.task == "event" and call.id in first_start]
    for call in events:
        due[call.keys[0]].append(call)
    for call in sorted(events, key=lambda call: first_start[call.id]):
        line = due[call.keys[0]]
        for earlier in line[: line.index(call)]:
            forgot = wiped(faults, nodes, earlier.sent_at, call.returned_at)
            if earlier.id in gone:
                kind = "gone"
            elif len(forgot) > len(nodes) // 2 and earlier.urgency < call.urgency:
                kind = "wiped"
            else:
                kind = "unexplained"
            found[kind].append(f"{call} started at {first_start[call.id]:.3f}, before {earlier}")
        line.remove(call)
    return found


def longest_stall(calls, bodies):
    """The longest time in which an ordered call had been sent, and none on its key started."""
    sent, last, longest = {call.id: call.sent_at for call in calls}, {}, 0.0
    for body in sorted(bodies, key=lambda body: body.start):
        if body.task == "event" and body.id in sent:
            longest = max(longest, body.start - max(sent[body.id], last.get(body.keys[0], 0)))
            last[body.keys[0]] = body.start
    return longest


def interleaved(steps, pauses):
    """A workflow whose step started after another had taken its key, unless its host was frozen."""
    last = {}
    for step in sorted(steps, key=lambda step: step["at"]):
        frozen = any(p.host == step["host"] and p.start < step["at"] < p.end + 1 for p in pauses)
        if step["token"] < last.get(step["key"], 0) and not frozen:
            yield f"{step} started after the workflow with token {last[step['key']]}"
        last[step["key"]] = max(step["token"], last.get(step["key"], 0))


def lost_locks(calls, steps, refusals, faults, nodes):
    """A workflow that lost its lock between steps, though no majority of nodes lost its data.

    `refusals` has, by workflow, when a step did not start. A copy of a step that comes after its
    workflow's end is refused too, and rightly.
    """
    finished = {step["done"] for step in steps}
    for call in calls:
        if call.id in refusals and call.id not in finished:
            span = call.sent_at, refusals[call.id]
            # A node that was out of reach as the workflow began never had its lock.
            own = (step["at"] for step in steps if step["sent_at"] == call.sent_at)
            began = call.sent_at, min(own, default=call.sent_at)
            absent = {
                f.target
                for f in faults
                if f.target in nodes and any(f.start < at < f.end for at in began)
            }
            if len(wiped(faults, nodes, *span) | absent) <= len(nodes) // 2:
                yield f"{call} had lost its lock at {refusals[call.id]:.3f}"


def repeated_steps(steps, faults):
    """Sort the second runs of plain steps, which Celery delivers at least once.

    "late": the whole workflow ran again, when its first message was no longer remembered.
    "redelivered": the step was, or one before it, which then sent it again. "resent": the broker
    went down during the workflow, and a publish in doubt is repeated. "unexplained" is a finding.
    """
    found, seen, first, redelivered = defaultdict(list), set(), {}, set()
    for step in sorted(steps, key=lambda step: step["at"]):
        flow, at = step["sent_at"], step["at"]  # all steps of a workflow have one `sent_at`
        began = first.setdefault(flow, step)
        if step["redelivered"]:
            redelivered.add(flow)
        if (name := (flow, step["number"])) not in seen:
            seen.add(name)
        elif step["token"] != began["token"] and at - began["at"] > RETENTION:
            found["late"].append(str(step))
        elif flow in redelivered:
            found["redelivered"].append(str(step))
        elif any(f.target == "broker" and f.start < at and f.end > flow for f in faults):
            found["resent"].append(str(step))
        else:
            found["unexplained"].append(f"{step} in the workflow that began with {began}")
    return found


def rates(bodies, faults, nodes):
    """Judge each run of one more start than the rate. Return counts, and the findings.

    A window is "judged" unless a node lost its data in it, and "full" if it is within a tenth of
    the period. A short one is "held up" if its first body began later than the margin after its
    lock was asked for, and would have kept the rate from there.
    """
    counts, found = Counter(), []
    starts = sorted((b for b in bodies if b.task == "metered"), key=lambda body: body.start)
    for n in range(len(starts) - RATE):
        window = starts[n : n + RATE + 1]
        first, last = window[0].start, window[-1].start
        asked = min(b.asked_at if b.start - b.asked_at > _MARGIN else b.start for b in window)
        if wiped(faults, nodes, asked, last, down=False):
            counts["wiped"] += 1
            continue
        counts["judged"] += 1
        counts["full"] += last - first < RATE_PERIOD * 1.1
        if last - asked < RATE_PERIOD:
            found.append(f"{RATE + 1} starts from {first:.3f} to {last:.3f}")
        elif last - first < RATE_PERIOD:
            counts["held up"] += 1
    return counts, found
