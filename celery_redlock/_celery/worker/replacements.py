"""Reporting the tasks here that have replaced an `"until_done"` call.

Its claim outlasts any worker, since they may lie in a queue. These reports show a producer that
one of them has died with its worker, and that the call will not do its work.
"""

import math
import weakref
from functools import partial
from typing import Any

from celery import signals

from ..._base.chance import new_name
from ..._base.clock import now
from .. import delegation, internals
from ..calls.scope import Route
from ..context import Context
from .background import Background
from .loop import is_here


class Replacements:
    """`step` runs in the background thread."""

    def __init__(self, context: Context, background: Background) -> None:
        self._context, self._background = context, background
        #: A retry has its task's id, and may reach another worker before that has left this one.
        self._name = new_name(6)
        #: Each request, with the nonces of the claims that it has a share in.
        self._requests: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()
        #: By nonce, and this worker's name with the task's id, when the next report is due.
        self._due: dict[tuple[str, str], float] = {}
        # Where no process of the pool gets to end a task.
        signals.task_revoked.connect(self._revoked)
        signals.task_failure.connect(self._failed)

    def received(self, request: Any) -> None:
        """Hear of any task's message."""
        if nonces := [each.nonce for each in delegation.calls_of(request)]:
            self._background.submit(partial(self._take_in, request, nonces))

    def _take_in(self, request: Any, nonces: list[str]) -> None:
        self._requests[request] = nonces
        for nonce in nonces:  # at once, for it may have ended by the next step
            self._report(nonce, f"{self._name} {request.id}", request)

    def leave(self) -> None:
        """Say that all have gone, as the worker ends and the broker has them back."""
        self._end_cancelled()
        for request in [each for each in self._requests if not each.acknowledged]:
            delegation.note_queued(self._context, request, _address(request))
        self._requests.clear()
        self.step()

    def _end_cancelled(self) -> None:
        for request in list(self._requests):
            if request.acknowledged and internals.was_cancelled(request):
                self._revoked(request)
                del self._requests[request]

    def _revoked(self, request: Any, **_: Any) -> None:
        delegation.end(self._context.app, request, succeeded=False)

    def _failed(self, task_id: str, **_: Any) -> None:
        for request in filter(None, (each() for each in self._requests.keyrefs())):
            if request.id == task_id:
                self._revoked(request)

    def step(self) -> float:
        """Report those that are still here, and those that have gone."""
        self._end_cancelled()
        here = {
            (nonce, f"{self._name} {request.id}"): request
            for request, nonces in self._requests.items()
            if is_here(request)
            for nonce in nonces
        }
        for nonce, name in self._due.keys() - here.keys():
            self._context.claims.attend(nonce, name, 0, 0)
        self._due = {key: self._due.get(key, 0.0) for key in here}
        for (nonce, name), request in here.items():
            if now() >= self._due[nonce, name]:
                self._report(nonce, name, request)
        return math.inf

    def _report(self, nonce: str, name: str, request: Any) -> None:
        claims, ttl = self._context.claims, self._context.locker.settings.ttl
        self._due[nonce, name] = now() + ttl / 3
        claims.attend(nonce, name, ttl, ttl + self._context.unique_ttl)
        # Each time, since a worker that gave the message back may have said so only now.
        claims.attend(nonce, delegation.in_queue(_address(request), request.id), 0, 0)


def _address(request: Any) -> tuple[str, str]:
    return Route.of_delivery(request.delivery_info).address
