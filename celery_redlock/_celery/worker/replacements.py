"""Reporting the tasks here that have replaced an `"until_done"` call, as `delegation` describes."""

import math
import weakref
from functools import partial
from typing import Any

from ..._base.chance import new_name
from ..._base.clock import now
from .. import delegation
from ..calls.scope import Route
from ..context import Context
from .background import Background
from .loop import is_here


class Replacements:
    """Runs in the background thread, but for `received`."""

    def __init__(self, context: Context, background: Background) -> None:
        self._context, self._background = context, background
        #: A retry has its task's id, and may reach another worker before that has left this one.
        self._name = new_name(6)
        #: Each request, with the nonces of the claims that it has a share in.
        self._requests: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()
        #: By nonce and task id, when the next report is due.
        self._due: dict[tuple[str, str], float] = {}

    def received(self, request: Any) -> None:
        """Hear of any task's message."""
        if nonces := [each.nonce for each in delegation.calls_of(request)]:
            self._background.submit(partial(self._take_in, request, nonces))

    def _take_in(self, request: Any, nonces: list[str]) -> None:
        self._requests[request] = nonces
        for nonce in nonces:  # at once, for it may have ended by the next step
            self._report(nonce, request)
            self._context.claims.attend(nonce, delegation.out_of_sight(request.id), 0, 0)

    def rests(self, request: Any) -> None:
        """Hear that a message is going to a backlog."""
        delegation.note(self._context, request, delegation.out_of_sight(request.id), wait=False)

    def leave(self) -> None:
        """Say that all have gone, as the worker ends and the broker has them back."""
        for request in [each for each in self._requests if not each.acknowledged]:
            delegation.note(self._context, request, _in_queue(request))
        self._requests.clear()
        self.step()

    def step(self) -> float:
        """Report those that are still here, and those that have gone."""
        here = {
            (nonce, request.id): request
            for request, nonces in self._requests.items()
            if is_here(request)
            for nonce in nonces
        }
        for nonce, task_id in self._due.keys() - here.keys():
            self._context.claims.attend(nonce, f"{self._name} {task_id}", 0, 0)
        self._due = {key: self._due.get(key, 0.0) for key in here}
        for (nonce, task_id), request in here.items():
            if now() >= self._due[nonce, task_id]:
                self._report(nonce, request)
        return math.inf

    def _report(self, nonce: str, request: Any) -> None:
        claims, ttl = self._context.claims, self._context.locker.settings.ttl
        self._due[nonce, request.id] = now() + ttl / 3
        claims.attend(nonce, f"{self._name} {request.id}", ttl, ttl + self._context.unique_ttl)
        # Each time, since a worker that gave the message back may have said so only now.
        claims.attend(nonce, _in_queue(request), 0, 0)


def _in_queue(request: Any) -> str:
    return delegation.in_queue(Route.of_delivery(request.delivery_info).address, request.id)
