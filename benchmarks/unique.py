"""What uniqueness costs inside `delay()`."""

import itertools
from functools import cache, partial
from statistics import median

from .app import ONCE, PLAIN, SINGLETON, UNIQUE, build
from .harness import (
    OURS,
    SAME,
    Row,
    alternate,
    at_most,
    check,
    faster,
    helper,
    now,
    redis_servers,
    repeat,
    settle,
    size,
)
from .proxy import slow_link

_KINDS = {OURS: UNIQUE, ONCE: ONCE, SINGLETON: SINGLETON}
_keys = itertools.count(1)


def run():
    """Unique calls.

    `lock_unique="until_done"` on one node, with no worker and no result backend. The peers have a
    dedicated connection, and celery-once is graceful. Round trips are the time that a 10 ms link
    to the lock node adds to a loop, over that link's measured round trip.
    """
    with (
        redis_servers(2) as (broker, node),
        slow_link([node], 0.01) as ((far,), round_trip),
        helper() as near_process,  # the peers keep one connection for a whole process
        helper() as far_process,
    ):

        def loop(process, url, kind, fresh, length=0):
            terms = kind, broker.url, (url,)
            process(_send, terms, False, 0, length)
            broker.client.ltrim("bench", 0, 0)  # in an empty queue, a claim's message is gone
            before = broker.client.llen("bench")
            start, count = process(_send, terms, fresh, size(0.2, 0.1), length)
            settle([node])
            elapsed, sent = now() - start, broker.client.llen("bench") - before
            check(sent == count * fresh, f"{kind}: {sent} of {count} calls were published")
            return elapsed / count * 1e6

        near, slow = partial(loop, near_process, node.url), partial(loop, far_process, far)

        def round_trips(kind, fresh):
            return (slow(kind, fresh) - near(kind, fresh)) / 1e6 / round_trip

        def compare(measure, kinds, *, fresh, rounds=5):
            return alternate({n: partial(measure, k, fresh) for n, k in kinds.items()}, rounds)

        yield Row("Rejecting a duplicate", "µs", compare(near, _KINDS, fresh=False), faster(2))
        for label, length in ("100 KB", 10**5), ("1 MB", 10**6):
            samples = compare(partial(near, length=length), _KINDS, fresh=False, rounds=3)
            yield Row(f"Rejecting a duplicate with {label} of text", "µs", samples, faster(1))
        accepted = compare(near, {**_KINDS, PLAIN: PLAIN}, fresh=True)
        yield Row("An accepted call", "µs", accepted)
        plain = median(accepted[PLAIN])
        extra = {name: [each - plain for each in accepted[name]] for name in _KINDS}
        yield Row("An accepted call: beyond a plain one", "µs", extra)
        trips = compare(round_trips, _KINDS, fresh=True, rounds=3)
        yield Row("An accepted call: extra waiting", "round trips", trips, at_most(SAME))
        trips = compare(round_trips, _KINDS, fresh=False, rounds=1)
        yield Row("Rejecting a duplicate: waiting", "round trips", trips)


@cache
def _job(terms):
    return build(*terms).tasks["job"]


def _send(terms, fresh, seconds, length):
    delay, text, start = _job(terms).delay, terms[2][0].ljust(length, "x"), now()
    return start, repeat(lambda _: delay(next(_keys) if fresh else 0, text), seconds)
