"""Ending a workflow, or an ordered call's replacement, whose chord can never be complete.

On some backends `celery.chord_unlock` polls for a chord's members, and keeps a place meanwhile. If
a member ends with no result, it polls for ever.

While only such polls are left, nothing else can be sent until one of them ends. So if each of the
same polls has begun like that and found its chord incomplete, none ever will.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256

from celery.exceptions import Retry

from ..._base.errors import RedlockError
from ..._base.threads import log
from ..._quorum.places import Place
from ..steps import UNLOCK, Step

_MOST_POLLS = 100
#: For how many µs a backend's reads may lack a result that it has stored.
_LAG = 5e6


@contextmanager
def polling(step: Step) -> Iterator[None]:
    """Surround one poll."""
    left = []
    with suppress(RedlockError):
        left = [
            (place, _only_polls(step, place)) for place in step.carried.places if not place.brief
        ]
    try:
        yield
    except Retry as retry:
        with suppress(RedlockError):
            for place, polls in left if retry.exc is None else ():  # else the backend has failed
                if step.request.id in polls and _are_all_in_vain(step, place, polls):
                    _give_up(step, place)
        raise


def _only_polls(step: Step, place: Place) -> set[str]:
    """Give the task ids of all that share this place, unless any is no poll."""
    context = step.context
    if not context.places.are_complete(place.ticket, context.longest_in_queue):
        return set()
    found = context.places.look(place.key, _MOST_POLLS).messages
    sent = [each.sent for each in found if each.ticket == place.ticket]
    whole = len(sent) < _MOST_POLLS - 1 and all(each.task == UNLOCK for each in sent)
    return {each.task_id for each in sent} if whole else set()


def _are_all_in_vain(step: Step, place: Place, polls: set[str]) -> bool:
    """Note that this poll was, and ask the same of the others."""
    context, own = step.context, step.request.id
    digest = sha256(repr((place.key, sorted(polls))).encode()).hexdigest()[:16]
    first = context.marks.read(first_key := context.key("polled", digest))
    if not first.marks:
        context.marks.write(first_key, "", context.longest_in_queue)
    if not first.marks or first.fresh_stamp - first.marks[0][0] < _LAG:
        return False
    keys = {task_id: context.key("polled", f"{digest}:{task_id}") for task_id in polls}
    if all(context.marks.read(key).marks for task_id, key in keys.items() if task_id != own):
        return True
    context.marks.write(keys[own], "", context.longest_in_queue)
    return False


def _give_up(step: Step, place: Place) -> None:
    log.warning(
        "Task %s holds its keys no more: a member of its chord has ended with no result", place.last
    )
    if place.workflow:
        step.context.places.release(place.key, place.workflow)
    step.context.places.skip(place.key, place.ticket)
