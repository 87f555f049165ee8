"""Entering a workflow's keys, and giving them to the nodes that lack them.

A workflow's lock is not renewed. So a node that was outvoted or has restarted would never get it,
and nodes that fail one at a time would add up to a majority.
"""

from collections.abc import Sequence
from itertools import chain

from ..._lease.lease import Lease
from ..._lease.target import Target
from ..._quorum.locking import Refusal
from ..._quorum.owner import Holder
from ..._quorum.places import OWN, Place
from ..call import held_by_workflows
from ..context import Context

#: Stands for the task in the lease under which a worker copies.
COPYING = "celery_redlock.copy"


def enter(context: Context, places: Sequence[Place], label: bytes) -> Lease | Refusal:
    """Hold the workflows' keys beside them, if they still have them on a majority."""
    locker = context.locker
    target = Target(locker.quorum.root, held_by_workflows(places))
    return locker.quorum.run(locker.attempt(target, label=label))


def restore(context: Context, lease: Lease, places: Sequence[Place]) -> None:
    """Give every node the keys of the workflows that this lease is inside."""
    if lease.held:
        locker, entry = context.locker, lease._entry
        if locker.quorum.size > 1:
            locker.quorum.transport().post(locker.locking.refill(entry))
        for place in places:
            context.places.keep(entry.attempt, place, again=True)


def copy(context: Context, key: str) -> None:
    """Give every node a workflow's keys and its steps' places, whether or not a step runs."""
    if (workflow := context.places.look(key, 1).workflow) is None:
        return
    pages = context.places.differences(key, workflow)
    if (first := next(pages, None)) is None:
        return
    place = Place(key, workflow.token, OWN, "", workflow=workflow)
    if not isinstance(lease := enter(context, [place], Holder.label(COPYING)), Lease):
        if lease.lost:  # on the nodes that missed its end, it would keep the next workflow out
            context.places.release(key, workflow)
        return
    try:
        for page in chain([first], pages):  # the steps go first: a workflow that has none is over
            steps = [(place._replace(nonce=step.nonce), step.sent) for step in page]
            context.places.note("copied", steps, (-step.due_for for step in page))
        restore(context, lease, [place])
    finally:
        lease.release()
