"""Handing places on: from a message to its retry, its replacement and its workflow's next steps.

Celery publishes all of those before the message's own run is over. So a call or a workflow always
has some place until its true end, however that comes, and none afterwards.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from itertools import repeat
from typing import Any

from celery.app.task import Context as Request
from celery.utils.functional import maybe_list
from celery.utils.time import maybe_iso8601

from .._base.clock import now, wall
from .._base.errors import RedlockError
from .._quorum.places import Place, Sent
from . import internals
from .calls.scope import Route, address_of
from .carried import NAME, Carried
from .context import Context

#: Workers do not look for a message until twice this long after its place was taken.
SLOW_PUBLISH = 1.0
UNLOCK, ENTRY = "celery.chord_unlock", "celery_redlock.locked"
_CHUNKS = "celery.chunks"


@dataclass
class Step:
    """A message with places, while a worker runs it."""

    task: Any
    #: From `task_prerun` on, the very one that the tracer has made.
    request: Any
    context: Context
    carried: Carried
    #: The ids of the tasks that its body has added to its chord.
    added: set[str] = field(default_factory=set)
    in_body: bool = False
    replacing: bool = False
    #: Whether code that it has started is no longer part of its workflows.
    is_over: bool = False
    #: Whether its message has had its run, and will not come again.
    is_final: bool = False
    #: What it has handed on, each with when it was published and when it is due.
    published: list[tuple[Carried, float, float]] = field(default_factory=list)

    @contextmanager
    def body(self) -> Iterator[None]:
        """Surround the body."""
        self.in_body = True
        try:
            yield
        finally:
            self.in_body = False

    @contextmanager
    def replacement(self) -> Iterator[None]:
        """Surround the sending of its replacement."""
        self.replacing = True
        try:
            yield
        finally:
            self.replacing = False

    def start(self) -> None:
        """End its brief places, now that nothing can hold its body back any more."""
        if brief := [place for place in self.carried.places if place.brief]:
            self.context.places.end(brief)

    def end(self) -> None:
        """End it, and its places unless the message is to come again."""
        self.is_over = True
        for carried, moment, due in self.published:
            if now() - moment > SLOW_PUBLISH:  # a worker may have taken it for lost
                self.context.places.note("known", carried.pairs, repeat(due - wall()))
        if self.is_final:
            end(self.context, self.carried)

    def hands_on(self, name: str, task_id: str) -> list[Place]:
        """Say which places a message that is published now has a share in."""
        places, request, running = self.carried.places, self.request, self.task.app.current_task
        follows = internals.in_follow_up.get() and not (running and running.request.is_eager)
        if name == UNLOCK:  # it starts nothing, and would take such a place back at every poll
            places = [place for place in places if not place.brief]
        if task_id == request.id or self.replacing or self.task.name == _CHUNKS:
            return places
        if follows and self.task.name == UNLOCK:  # it sends its chord's body
            return places
        # By name too, as a task's own `apply_async` may send further calls.
        if (follows and name in self._following) or self._was_added(name, task_id):
            return [place for place in places if place.last != request.id]
        return []

    def _was_added(self, name: str, task_id: str) -> bool:
        return task_id in self.added or (name == UNLOCK and bool(self.added))

    @cached_property
    def _following(self) -> set[str]:
        request = self.request
        later = _tasks_in((request.chain, request.callbacks, request.chord))
        names = {UNLOCK, *(each.get("task", "") for each in later)}
        return names | {"celery.starmap"} if _CHUNKS in names else names


current: ContextVar[Step | None] = ContextVar("step", default=None)


def carried_by(request: Any) -> Carried | None:
    """Read the places of a tracer's request, or of a task's."""
    return Carried.read(
        request if isinstance(request, Mapping) else vars(request), request.get("id")
    )


def inherited(name: str, task_id: str) -> list[Place]:
    """Say which places a message that is published from here has a share in."""
    step = current.get()
    return step.hands_on(name, task_id) if step and not internals.publishes.get() else []


def end(context: Context, carried: Carried | None) -> None:
    """End a message's places. A node that is down is told later, or a worker finds them."""
    if carried and carried.places:
        with suppress(RedlockError):
            context.places.end(carried.places)


def step_of(task: Any, fields: Mapping[str, Any]) -> Step | None:
    """Make a step of a tracer's request, if it has places."""
    carried = carried_by(fields) if NAME in fields else None
    if carried is None and task.name == ENTRY:  # its body gives it a place
        route, origin = Route.of_delivery(fields["delivery_info"]), Context.of(task.app).origin
        carried = Carried(Sent(task.name, fields["id"], *route.address, route.priority, origin), [])
    return carried and Step(task, Request(fields), Context.of(task.app), carried)


def entering(task: Any) -> Step | None:
    """Return the step whose body this call of the task is, if any."""
    step = current.get()
    return step if step and step.task is task and not step.in_body else None


def hand_on(
    sender: str, headers: Any, exchange: Any, routing_key: str, properties: Any, **_: Any
) -> None:
    """Hear `before_task_publish`. The new places reach each node before the old ones' end."""
    if (step := current.get()) is None or internals.publishes.get() > 1:
        return
    task_id = properties["correlation_id"]
    if not (shared := step.hands_on(sender, task_id)):
        return
    # The same publish, made again, gets the same places.
    places = {
        place.key: place._replace(
            nonce=sha256(f"{place.nonce} {task_id}".encode()).hexdigest()[:12], before=""
        )
        for place in shared
    }
    if own := Carried.read(headers, task_id):
        places |= {place.key: place for place in own.places if place.key not in places}
    route = address_of(exchange, routing_key)
    sent = Sent(sender, task_id, *route, properties.get("priority") or 0, step.context.origin)
    carried = Carried(sent, list(places.values()))
    headers.update(carried.added_to(None))
    due = maybe_iso8601(headers["eta"]).timestamp() if headers.get("eta") else 0.0
    step.context.places.note("sent", carried.pairs, repeat(due - wall()))
    step.published.append((carried, now(), due))


def task_ids(signature: Any) -> set[str]:
    """Give the ids of the tasks in a frozen signature."""
    return {str(id_) for each in _tasks_in(signature) if (id_ := each["options"].get("task_id"))}


def _tasks_in(signatures: Any) -> Iterator[Mapping[str, Any]]:
    """Go through the single tasks in these signatures, however they are nested."""
    for each in [signatures] if isinstance(signatures, Mapping) else maybe_list(signatures) or ():
        if not isinstance(each, Mapping):
            yield from _tasks_in(each)
        elif each.get("subtask_type") in ("chain", "group", "chord"):
            yield from _tasks_in([each["kwargs"].get(part) for part in ("tasks", "header", "body")])
        else:
            yield each
