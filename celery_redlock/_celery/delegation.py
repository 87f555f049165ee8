"""Keeping equal calls out while the tasks that replace an `"until_done"` call are pending.

They may be plain tasks, or many, and may replace themselves in turn. A stamp names the claim.
"""

from collections.abc import Mapping
from typing import Any

from celery.utils.functional import maybe_list

from .._quorum.claims import DELEGATED
from . import results
from .context import Context
from .header import Header

_STAMP = "redlock_claim"


def delegate(task: Any, replacement: Any) -> None:
    """Claim the running call again, on behalf of its replacement."""
    request, context = task.request, Context.of(task.app)
    header = Header.read(request.headers, request.id)
    if header and header.call and results.are_shared(task) and not request.ignore_result:
        if isinstance(context.claims.take(header.claim, 0, request.id, wait=False), int):
            context.claims.keep(header.claim, context.unique_ttl, DELEGATED)
            stamp(replacement, header)


def stamp(replacement: Any, header: Header) -> None:
    """Give a replacement a share in this call's claim."""
    replacement.stamp(append_stamps=True, **{_STAMP: header.dumps()})


def calls_of(stamps: Mapping[str, Any] | None) -> list[Header]:
    """Return the headers of the calls whose claims a task with these stamps has a share in."""
    texts = maybe_list(stamps.get(_STAMP)) if stamps else None
    return [header for text in texts or () if (header := Header.loads(text))]


def end(task: Any, request: Any) -> None:
    """End the claims of the calls that end with this request."""
    for header in calls_of(request.stamps):
        if header.task_id == request.id:
            Context.of(task.app).claims.end(header.claim, wait=False)
