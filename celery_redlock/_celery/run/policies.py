"""What each option makes of an attempt. A policy answers with an outcome, or None to go on.

Policies only read. Each may raise what the nodes raise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..._base.clock import now, wall
from ..._lease.target import Target
from ..._lease.waiting import timeout_error
from ..._quorum.locking import Refusal
from ..._quorum.marks import Reading
from ..._quorum.rules import RATE, name_of
from ..._quorum.votes import Kind
from .. import results
from ..calls.hashing import FURTHER
from ..declared import DeclaredTask
from ..header import Header, MessageName
from .outcomes import Dropped, Repeated, Wait, Waiting
from .workflow_keys import COPYING

#: The notes of a burst's mark: its first call has been dropped, or one of its calls has run.
BEGUN, GOES_ON = "begun", "goes on"


@dataclass
class Attempt:
    """One try of a call for its lock."""

    task: DeclaredTask
    #: The request's fields. A direct call has none.
    request: Any
    header: Header
    target: Target
    #: Its scope, where that decides whom it may be dropped for.
    scope: str = ""
    #: The message's name, if a copy of it may be about.
    message: MessageName | None = None
    #: When its hard time limit ends.
    deadline: float = math.inf
    #: Until when a slow minority of nodes may use up its time limits and `lock_max_hold`.
    spare_until: float = math.inf
    #: The nodes' answer, once they have refused.
    refusal: Refusal = Refusal()  # noqa: RUF009  # a tuple
    #: For a singleton: how long ago it was sent, by the nodes' clocks.
    age: float = 0.0
    #: For a debounced call: whether a later one was sent, and whether it is the first so dropped.
    superseded: bool = False
    begins_burst: bool = False

    @property
    def patience(self) -> float:
        """How long a request may take. A time limit must not fail a task that never ran."""
        return (self.deadline - now()) / 2

    @property
    def waited(self) -> float:
        """How long ago it first had to wait."""
        return max(wall() - self.header.since, 0) if self.header.since else 0.0

    @property
    def droppable(self) -> bool:
        """Whether a conflict may end it: nothing waits for it, and it carries on no other call."""
        field, member = self.request.get, self.header.member
        # Without our header, a chord's body looks like any task that another has sent.
        return self.task._options.drop and not (
            (field("parent_id") if member is None else member)
            or field("chain") is not None  # the last task of a chain has an empty one
            or any(
                map(field, ("chord", "callbacks", "errbacks", "retries", "replaced_task_nesting"))
            )
        )

    def read(self, kind: Kind) -> Reading:
        """Read one of its call's marks."""
        context = self.task._context
        return context.marks.read(context.key(kind, self.header.call), timeout=self.patience)

    def counts(self, other_id: str | None, sent: int | None = None) -> bool:
        """Say whether another call, running or `sent` at that time, will still do its work."""
        cancellations = self.task._context.cancellations
        return not (other_id and cancellations.covers(other_id, sent, self.patience))


type Policy = Callable[[Attempt], Exception | None]


def copy_has_run(attempt: Attempt) -> Exception | None:
    """Skip a message whose copy has run."""
    return Repeated() if _progress(attempt) == "done" else None


def copy_is_about(attempt: Attempt) -> Exception | None:
    """Also wait for a copy that is running."""
    progress = _progress(attempt)
    if attempt.message and progress == "running":
        key = attempt.task._context.key("message", attempt.message.widest)
        return Waiting(Wait(attempt.target, attempt.target.keys.index(key)))
    return Repeated() if progress == "done" else None


def debounce(attempt: Attempt) -> Exception | None:
    """Drop a call that a later one has superseded."""
    header = attempt.header
    if attempt.task._options.debounce and header.stamp:
        for stamp, later in attempt.read("latest").marks[:1]:
            if stamp > header.stamp and later != header.task_id and attempt.counts(later, stamp):
                attempt.superseded = True
                if not _is_overdue(attempt):
                    return Dropped(f"superseded by the later call {later}")
    return None


def _is_overdue(attempt: Attempt) -> bool:
    """Say whether a burst has gone without a run for `lock_debounce_max`."""
    options = attempt.task._options
    if not (options.debounce_max and options.debounce):
        return False
    reading = attempt.read("burst")
    stamp, note = reading.marks[0] if reading.marks else (0, "")
    attempt.begins_burst = not note
    # The burst's first call was sent one `lock_debounce` before it was dropped.
    since = (reading.fresh_stamp - stamp) / 1e6 + options.debounce * (note == BEGUN)
    overdue = (since if note else options.debounce) >= options.debounce_max
    attempt.begins_burst &= not overdue
    return overdue


def singleton(attempt: Attempt) -> Exception | None:
    """Drop a call that was sent before the latest run began."""
    header = attempt.header
    if attempt.task._singleton and header.call and header.stamp:
        reading = attempt.read("began")
        attempt.age = max(reading.fresh_stamp - header.stamp, 0) / 1e6
        later = [id_ for at, id_ in reading.marks if at > header.stamp and id_ != header.task_id]
        if len(later) >= attempt.task._context.locker.quorum.majority and attempt.counts(later[0]):
            return Dropped(f"superseded by {later[0]}, which began after it was sent")
    return None


def conflict(attempt: Attempt) -> Exception | None:
    """Drop a call whose key a rival holds."""
    holder, target, field = attempt.refusal.holder, attempt.target, attempt.request.get
    if holder is None or holder.task == COPYING or not attempt.droppable:
        return None
    # A copy, and a task that its holder queued, meet a holder that is no rival.
    own = holder.task_id is not None and holder.task_id in (field("id"), field("parent_id"))
    foreign = attempt.task._options.scoped and holder.scope != attempt.scope
    if own or foreign or not attempt.counts(holder.task_id):
        return None
    rule = target.rules[attempt.refusal.key_index]
    if FURTHER.search(name_of(rule.key) or ""):
        return None
    cooling = rule.kind == RATE
    if not cooling and results.has_ended(attempt.task, holder.task_id):
        return None
    return Dropped(
        f"the lock on {target} is {'cooling down after' if cooling else 'held by'} {holder}"
    )


def max_wait(attempt: Attempt) -> Exception | None:
    """Fail a call that has waited for as long as it may."""
    limit = attempt.task._options.max_wait
    if limit is None or attempt.waited < limit:
        return None
    error = timeout_error(attempt.target, limit, attempt.refusal.holder)
    error.__cause__ = attempt.refusal.outage
    return error


def _progress(attempt: Attempt) -> str:
    if not attempt.message or attempt.header.ambiguous:
        return ""
    return attempt.task._context.progress(
        attempt.message, attempt.header.spare, attempt.patience, attempt.spare_until
    )
