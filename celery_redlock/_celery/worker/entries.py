"""Where a waiting message goes in its backlog's index, and when it is due whatever the turn."""

import math
from typing import Any

from ..._base.chance import dice, new_name
from ..._base.clock import wall
from ..._quorum.claims import EXPIRING, QUEUED
from ..._quorum.places import Place
from ..._quorum.rules import ORDER, SHARED, STEP
from ..backlog.entry import Entry, digest
from ..header import Header
from ..run.outcomes import Wait


def claim_terms(request: Any) -> tuple[str, float]:
    """Say which kind of claim this request's message has, and when at the latest that ends."""
    return (EXPIRING, request.expires.timestamp()) if request.expires else (QUEUED, math.inf)


def entry_of(request: Any, header: Header, wait: Wait, places: list[Place]) -> Entry:
    """Describe a message that must wait."""
    target, moment = wait.target, wall()
    deadlines = [request.expires.timestamp() + 0.01] if request.expires else []
    if wait.recheck:
        deadlines.append(moment + (0.05 + (moment - header.since) / 2) * dice.uniform(0.5, 1))
    if (limit := request.task._options.max_wait) is not None:
        overdue = moment - header.since - limit
        if wait.for_token and overdue > 0:  # it still fails if someone else takes its key
            deadlines.append(moment + max(overdue / 2, 1))
        else:  # past its limit and still waiting, it is a copy that waits for its original
            deadlines.append(header.since + limit if overdue < 1 else moment + 1)
    # In an outage no key has refused it. Its workflow's are never ones to wait for.
    rules = [rule for rule in target.rules if rule.kind != STEP]
    refused = rule if (rule := target.rules[wait.key_index]).kind != STEP else rules[0]
    shared = [r for r in rules if r == refused or not r.key.startswith(("run:", "message:"))]
    # Readers and writers of one key share a group, and so go by age.
    group = sorted((rule.key, len(shared) > 1 and rule.limit == SHARED) for rule in shared)
    priority, since = request.delivery_info["priority"], header.since
    if tickets := [int(rule.term) for rule in rules if rule.kind == ORDER]:
        priority, since = 0, min(tickets) / 1e6
    return Entry(
        refused.key,
        refused.limit,
        min(max(priority, 0), 255) if type(priority) is int else 0,
        since,
        request.type,
        request.id,
        list(target.names),
        new_name(6),
        min(deadlines, default=0.0),
        [header.call, header.nonce, *map(str, claim_terms(request))] if header.call else None,
        request.stamps or None,
        digest(repr(group)),
        [place.nonce for place in places] or None,
    )
