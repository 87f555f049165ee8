"""Reporting the tasks here that have replaced an `"until_done"` call, as `delegation` describes."""

import math
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from celery import signals

from ..._base.chance import new_name
from ..._base.clock import now
from .. import delegation, internals
from ..calls.scope import Route
from ..context import Context
from ..delegation import Share
from .background import Background
from .loop import is_here

#: Celery takes a request off its books before it shows that the task has failed or was cancelled.
_SETTLING = 0.5


@dataclass
class _Held:
    share: Share
    request: weakref.ref[Any]
    report_due: float = 0.0
    here_at: float = field(default_factory=now)
    #: The request, once Celery cannot silently discard it any more.
    kept: object = None


class Replacements:
    """Runs in the background thread, but for `received` and Celery's signals."""

    def __init__(self, context: Context, background: Background) -> None:
        self._context, self._background = context, background
        #: A message that is given back may reach another worker before it has left this one.
        self._name = new_name(6)
        self._held: dict[str, _Held] = {}
        # Where no process of the pool gets to end a task, whose siblings may go on.
        signals.task_revoked.connect(self._revoked)
        signals.task_failure.connect(self._failed)

    def received(self, request: Any) -> None:
        """Hear of any task's message."""
        if share := Share.of(request):
            self._background.submit(partial(self._take_in, share, request))

    def rests(self, request: Any) -> None:
        """Hear that a message is going to a backlog."""
        if share := Share.of(request):
            self._held.pop(share.message, None)
            # Repeated after an outage, it would hide the death of the next worker to have it.
            share.note(self._context, delegation.OUT_OF_SIGHT, wait=True)

    def leave(self) -> None:
        """Say that all have gone, as the worker ends and the broker has them back."""
        for held in list(self._held.values()):
            if (request := held.request()) and not request.acknowledged:
                address = Route.of_delivery(request.delivery_info).address
                held.share.note_queued(self._context, address)
            else:
                self._let_go(held)
        self._held.clear()

    def step(self) -> float:
        """Report those that are still here, and those that have gone."""
        for held in list(self._held.values()):
            if (request := held.request()) and is_here(request):
                held.kept, held.here_at = request.acknowledged and request, now()
                if now() >= held.report_due:
                    self._report(held)
            elif now() - held.here_at > _SETTLING:
                self._let_go(held)
        return math.inf

    def _let_go(self, held: _Held) -> None:
        if (request := held.request()) and internals.was_cancelled(request):
            self._revoked(request)
        self._held.pop(held.share.message).share.note(self._context, self._name, 0)

    def _take_in(self, share: Share, request: Any) -> None:
        self._held[share.message] = held = _Held(share, weakref.ref(request))
        self._report(held)  # at once, for it may have ended by the next step

    def _report(self, held: _Held) -> None:
        ttl = self._context.locker.settings.ttl
        held.report_due = now() + ttl / 3
        held.share.note(self._context, self._name, ttl)

    def _revoked(self, request: Any, **_: Any) -> None:
        delegation.end(self._context.app, request, succeeded=False)

    def _failed(self, task_id: str, **_: Any) -> None:
        for held in list(self._held.values()):
            if (request := held.request()) and request.id == task_id:
                self._revoked(request)
