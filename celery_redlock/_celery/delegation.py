"""Keeping equal calls out while the tasks that replace an `"until_done"` call are pending.

They may be plain tasks, or many, and may replace themselves in turn. A stamp names the claim.

The nodes are told where each of their messages is: in a queue, in a worker, or out of sight. A
message names its successors before it ends. So the claim counts for as long as some message is
left and none is lost, however the replacement ends. A task that fails ends the claim at once.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

from celery import current_app
from celery.app.task import Context as Request
from celery.canvas import StampingVisitor
from celery.exceptions import TaskPredicate
from celery.utils.functional import maybe_list

from .._base.errors import RedlockError
from .._quorum.claims import DELEGATED, FETCHED_WITHIN, IN_TRANSIT
from . import results
from .calls.scope import address_of
from .context import Context
from .header import Header
from .steps import UNLOCK, task_ids

_STAMP = "redlock_claim"
#: Of calls that replace each other, the first and this many more keep their claims.
_LATEST = 3
#: Where a message is that rests in a backlog, or is for another app's workers.
OUT_OF_SIGHT = "-"


class _Everywhere(StampingVisitor):  # type: ignore[misc]
    """Without a visitor, Celery leaves a chord's body unstamped."""

    def on_signature(self, sig: Any, **headers: Any) -> dict[str, Any]:  # noqa: ARG002
        return {}


class Share(NamedTuple):
    """A message's share in some claims."""

    #: Tells it from its retry and its own replacement, which have its task id.
    message: str
    headers: list[Header]

    @classmethod
    def of(cls, request: Any) -> Share | None:
        """Read a worker's request, or a task's."""
        if not (headers := calls_of(request)):
            return None
        field = getattr(request, "request_dict", request).get
        counts = (field(name) or 0 for name in ("retries", "replaced_task_nesting"))
        return cls(":".join(map(str, (request.id, *counts))), headers)

    def note(
        self, context: Context, where: str, again_in: float | None = None, *, wait: bool = False
    ) -> None:
        """Say where it is and when it will be heard of again, or with 0 that it has ended there."""
        lasts = context.unique_ttl
        again_in = lasts if again_in is None else again_in
        for header in self.headers:
            if again_in:
                context.claims.keep(header.claim, lasts, DELEGATED)
            context.claims.attend(header.nonce, self.message, where, again_in, 2 * lasts, wait=wait)

    def note_queued(self, context: Context, address: tuple[str, str]) -> None:
        """Say that it is going to a queue. It waits, so that word of the fetch comes later."""
        self.note(context, json.dumps([*address, self.message]), wait=True)


def delegate(task: Any) -> None:
    """Claim the running call again, on behalf of the replacement that it is about to send."""
    request, context = task.request, Context.of(task.app)
    header = Header.read(request.headers, request.id)
    if (
        header
        and header.call
        and results.are_shared(task)
        and not request.ignore_result
        and isinstance(context.claims.take(header.claim, 0, request.id, wait=False), int)
    ):
        # Briefly, since this worker may die before the publish, which prolongs it.
        context.claims.keep(header.claim, context.locker.settings.ttl, DELEGATED)
        stamps = [*map(Header.dumps, calls_of(request)), header.dumps()]
        request.stamps = {**(request.stamps or {}), _STAMP: stamps}


def stamped(task: Any, replacement: Any) -> Any:
    """Give a replacement a share in the claims that the task's request has one in."""
    if headers := calls_of(task.request):
        for header in headers[1:-_LATEST]:
            Context.of(task.app).claims.end(header.claim, wait=False)
        del headers[1:-_LATEST]
        replacement = results.with_one_result(replacement)  # or Celery adds a last task, unstamped
        # Not a list, which Celery would extend with itself wherever a signature is used again.
        replacement.stamp(_Everywhere(), **{_STAMP: tuple(map(Header.dumps, headers))})
    return replacement


def note_unsent(task: Any, replacement: Any) -> None:
    """Hear of a replacement whose tasks have their ids. A revoke of any of them dooms it."""
    if headers := calls_of(task.request):
        if others := [*task_ids(replacement) - {task.request.id}]:
            context = Context.of(task.app)
            for header in headers:
                context.claims.expect(header.nonce, others, 2 * context.unique_ttl)


def note_sent(
    sender: str, body: Any, headers: Any, exchange: Any, routing_key: str, **_: Any
) -> None:
    """Hear `before_task_publish` in a worker."""
    if not (headers and (task := current_app.current_worker_task)):
        return
    if sender == UNLOCK and (stamp := body[0][1]["options"].get(_STAMP)):
        # It stands for the chord's body until that is sent.
        headers.update(stamps={_STAMP: stamp}, stamped_headers=[_STAMP])
    if not headers.get("stamps"):
        return
    request, context = Request(headers), Context.of(task.app)
    if request.expires:  # no equal call may expire with it
        end(task.app, request, succeeded=False)
    elif share := Share.of(request):
        if sender in task.app.tasks:
            share.note_queued(context, address_of(exchange, routing_key))
        else:
            share.note(context, OUT_OF_SIGHT, wait=True)


def is_pending(context: Context, nonce: str, has_left: Callable[..., bool]) -> bool:
    """Say whether a claim's replacement goes on. `has_left` asks about an address's queues."""
    ask = partial(context.claims.unfetched, nonce, context.unique_ttl - FETCHED_WITHIN)
    if not (names := ask()):
        return names is not None
    has_left = cache(has_left)
    if not (missing := {name for name in names if has_left(tuple(json.loads(name)[:2]))}):
        return True
    time.sleep(IN_TRANSIT)
    return (names := ask()) is not None and not names & missing


def calls_of(request: Any) -> list[Header]:
    """Return the latest header of each call whose claim a request has a share in."""
    texts = maybe_list(request.stamps.get(_STAMP)) if isinstance(request.stamps, dict) else None
    headers = filter(None, map(Header.loads, texts or ()))
    return [*{header.call: header for header in headers}.values()]


@contextmanager
def ending(task: Any) -> Iterator[None]:
    """Surround a body, and `end` before its result is stored."""
    succeeded = None
    try:
        yield
        succeeded = True
    except Exception as error:
        succeeded = None if isinstance(error, TaskPredicate) else False
        raise
    finally:
        if succeeded is not None:
            with suppress(RedlockError):
                end(task.app, task.request, succeeded=succeeded, wait=True)


def end(app: Any, request: Any, *, succeeded: bool, wait: bool = False) -> None:
    """End the claims of the calls that end with this request. Unless it succeeded, all do."""
    for header in calls_of(request):
        if header.task_id == request.id or not succeeded:
            Context.of(app).claims.end(header.claim, wait=wait)
