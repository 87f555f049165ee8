"""What counts as a finding. Each function returns a line of text for each one."""

import math
import re
from collections import defaultdict

from .app import RETENTION, TTL


def overlaps(bodies, pauses):
    """More bodies at once on a key than its limit.

    A body counts from its first note to its last. One that is killed makes its last note up to a
    pulse before it dies, and one that is frozen and then killed makes it before the freeze.
    """
    for key, together in _crowds(bodies, lambda body: _answerable_until(body, pauses)):
        yield f"{key}: " + " and ".join(map(str, together))


def count_stale_overlaps(bodies, pauses):
    """Count the overlaps that no lease can prevent, and that are left to the tokens."""
    seen = sum(1 for _ in _crowds(bodies, lambda body: body.last_seen))
    return seen - sum(1 for _ in overlaps(bodies, pauses))


def _answerable_until(body, pauses):
    """Say until when the library promises that nobody else starts.

    That is the body's end, with two exceptions: it opted out of interruption, or its whole host
    was frozen. Even then it is for as long as the body saw `held`, up to the freeze, and for the
    first TTL.
    """
    frozen = [
        pause.start
        for pause in pauses
        if pause.host == body.host and pause.start < body.last_seen and pause.end > body.asked_at
    ]
    if body.interruptible and not frozen:
        return body.last_seen
    until_frozen = min(frozen) if body.interruptible else 0
    return min(body.last_seen, max(body.last_held, until_frozen, _first_lease_end(body)))


def _first_lease_end(body):
    return body.asked_at + 0.98 * TTL


def _crowds(bodies, end_of):
    running = defaultdict(list)
    for body in sorted(bodies, key=lambda body: body.start):
        if (end := end_of(body)) < body.start:
            continue
        for key in body.keys:
            running[key] = [each for each in running[key] if each[0] > body.start] + [(end, body)]
            if len(running[key]) > min(other.limit for _, other in running[key]):
                yield key, [other for _, other in running[key]]


def token_faults(bodies, writes, stale_runs):
    """A token that is not above the previous holder's, or a stale write that was accepted."""
    last = {}
    # A body that still held its lease after it had its token held it all the time since `start`.
    sure = [body for body in bodies if body.run in writes and body.last_held]
    for body in sorted(sure, key=lambda body: body.start):
        for key in body.keys:
            if key in last and writes[last[key].run].token >= writes[body.run].token:
                yield f"{key}: the token of {body} is not above that of {last[key]}"
            last[key] = body
    for body in sure:
        if not writes[body.run].accepted and body.last_held == body.last_seen and body.outcome:
            yield f"a write was refused though its lease was held: {body}"
    for run in stale_runs:
        if writes[run].accepted:
            yield f"the write of a holder that was frozen past its lease was accepted: run {run}"


#: The error of a call whose retry version 0.1 gave up, as the broker was down.
UNSENT_RETRY = "Reject on 0.1"


def lost_calls(calls, bodies, failures, steps=()):
    """A call that neither ran to its end nor failed with `LockLost` where its caller can see that.

    A collapsed call shares the fate of the call whose id it was given. With "until_start" it must
    also be followed by a start. `failures` maps ids to the names of their stored errors.
    """
    finished = {body.id for body in bodies if body.outcome == "done"}
    finished |= {step["done"] for step in steps}
    last_start = {body.id: body.start for body in sorted(bodies, key=lambda body: body.start)}
    for call in calls:
        # Celery fails a chain whose next step it cannot publish.
        ends = ("LockLost", "OperationalError") if call.task == "workflow" else ("LockLost",)
        if call.id not in finished and failures.get(call.id) not in (*ends, UNSENT_RETRY):
            yield f"{call} never ran to its end; stored error: {failures.get(call.id)}"
        elif call.task == "reindex" and last_start.get(call.id, float("inf")) < call.sent_at:
            yield f"{call} was collapsed into a run that had already started"


def wiped(faults, nodes, start, end, *, down=True):
    """Name the nodes that lost their data in a span, or with `down` were still without it."""
    return {
        f.target
        for f in faults
        if f.target in nodes
        and f.deed in ("kill", "restart")
        and f.start < end
        and (f.end if down else min(f.end, f.start + 0.1)) > start
    }


_OUT_OF_REACH = ("cut off", "freeze", "freeze a child of", "freeze a holder on")


def second_runs(bodies, faults, nodes):
    """Sort the messages that started again by what, if anything, promises 6 and 9 allow it for.

    "died": the first run's process did, before it could leave its mark. "lost": the first run had
    lost its lease. "cut off": it ended out of reach of a majority, and could not leave its mark.
    "late": the copy came after the mark had expired. "wiped": a majority of nodes
    had lost their data. "unexplained" is a finding.
    """
    found, last = defaultdict(list), {}
    for body in sorted(bodies, key=lambda body: body.start):
        if first := last.get((body.id, body.message)):
            ended = first.last_seen
            killed = any(
                f.target == first.host
                and f.deed in ("kill", "kill all of", "kill a child of")
                and ended < f.end
                and f.start < (ended + 0.5 if first.released else body.start)
                for f in faults
            )
            away = {
                f.target
                for f in faults
                if f.deed in _OUT_OF_REACH and f.start - 0.5 < ended < f.end
            }
            # Version 0.1 asks only a majority, which may have missed the mark or forgotten it.
            missed = away & nodes if body.host == "released" else set()
            if not first.outcome or killed:
                kind = "died"
            elif first.outcome == "lost" or first.last_held < ended:
                kind = "lost"
            elif body.start - ended > RETENTION:
                kind = "late"
            elif len(wiped(faults, nodes, ended, body.start) | missed) > len(nodes) // 2:
                kind = "wiped"
            elif first.host in away or len(away & nodes) > len(nodes) // 2:
                kind = "cut off"
            else:
                kind = "unexplained"
            found[kind].append(f"{body} after {first}")
        last[body.id, body.message] = body
    return found


def unexpected_errors(bodies, failures):
    """Any error but a lost lease, a dropped tick of the singleton, or a step that was not sent."""
    yield from (f"{body} raised" for body in bodies if body.outcome == "error")
    for task_id, error in failures.items():
        if error not in ("LockLost", "DuplicateTask", "OperationalError", UNSENT_RETRY):
            yield f"{task_id} failed with {error}"


def leftovers(client, longest_mark):
    """Anything on a node but its marker: the fields of one hash that name no key.

    Some keys outlast the retention by design, and need only be expiring: a schedule entry's last
    run, the workers' reports, the ended places, and a singleton's "began" mark, which lasts as much
    longer as its tick was late.
    """
    for key in client.scan_iter():
        if key.endswith(b":state"):
            yield from (f"record {field.decode()}" for field in client.hkeys(key) if b":" in field)
        elif (left := client.pttl(key)) != -2:
            allowed = (
                math.inf
                if re.search(rb":beat:|:places:(ended|workers)", key)
                else longest_mark
                if b":began:" in key
                else -1
            )
            if not 0 <= left <= allowed * 1000:
                yield f"{key.decode()}, with a TTL of {left} ms"
