"""What must be true of a history. The checks use true time, which no client or node can read."""

import itertools
from typing import NamedTuple

from celery_redlock._quorum.locking import Grant
from celery_redlock._quorum.rules import SHARED

from .history import PERIOD, TTL


class Finding(NamedTuple):
    kind: str
    text: str


def findings(history):
    return [
        *_overlaps(history),
        *(
            Finding("token order", f"{first} had {first.token}; then {second} had {second.token}")
            for first, second in _inversions(history)
            if not _is_beyond_the_floor(history, first, second)
        ),
        *_excesses(history),
        *_remains(history),
        *(Finding("transport", text) for each in history.transports for text in each.faults),
    ]


def beyond_the_floor(history):
    """List the pairs of tokens that are out of order for a reason that tokens do not cover."""
    return [pair for pair in _inversions(history) if _is_beyond_the_floor(history, *pair)]


def _overlaps(history):
    for key in history.keys:
        holdings = [holding for holding in history.holdings if key in holding.attempt.keys]
        for index, newest in enumerate(holdings):
            together = [other for other in holdings[:index] if other.end > newest.start] + [newest]
            limits = {each.attempt.limits[each.attempt.keys.index(key)] for each in together}
            if len(together) > (limit := min(limits)) or (SHARED in limits and len(limits) > 1):
                who = "; ".join(map(str, together))
                yield Finding("overlap", f"{key.decode()} has limit {limit}, and holders {who}")


def _excesses(history):
    """A node that restarts forgets the starts before it, and their grants."""
    crashes = [crash for server in history.servers for crash in server.crashes]
    for first, last in zip(history.starts, history.starts[history.rate :], strict=False):
        if last - first < PERIOD and not any(first - TTL < crash < last for crash in crashes):
            yield Finding("rate", f"{history.rate + 1} starts from {first:.4f} to {last:.4f}")


def _inversions(history):
    fenced = [holding for holding in history.holdings if holding.token is not None]
    for first, second in itertools.combinations(fenced, 2):
        if first.token >= second.token and set(first.attempt.keys) & set(second.attempt.keys):
            yield first, second


def _is_beyond_the_floor(history, first, second):
    """Whether a node lost its counter in between, while some node's clock was behind the token.

    A lost counter is replaced by the clock. So across a restart, tokens rise only if the nodes'
    clocks differ by less than the restart guard. Without one, they always must.
    """
    return (
        history.skew > TTL
        and second.floor <= first.token
        and any(
            first.fenced_from <= crash <= second.fenced_until
            for server in history.servers
            for crash in server.crashes
        )
    )


def _remains(history):
    if history.leftovers:
        yield Finding("leftover", f"a sweep after all leases had ended left {history.leftovers}")
    if history.aftermath is not None and not isinstance(history.aftermath, Grant):
        yield Finding("stuck", f"after all leases had ended, a newcomer met {history.aftermath}")
