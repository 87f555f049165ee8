"""Keeping equal calls out while the task that replaces an `"until_done"` call is pending."""

from typing import Any

from celery import signals, states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.utils.functional import maybe_list

from ..._quorum.claims import DELEGATED
from ..context import Context
from ..declared import DeclaredTask
from ..header import NAME, Header
from ..run.outcomes import Waiting

#: The replacement may be a plain task, or many. This stamp tells its last one of the claim.
_STAMP = "redlock_claim"


def delegate_claim(task: DeclaredTask, replacement: Any) -> None:
    """Claim the running call again, on behalf of its replacement."""
    request, context = task.request, task._context
    header = Header.read(request.headers, request.id)
    shares_results = not isinstance(task.backend, DisabledBackend | RPCBackend)
    if header and header.call and shares_results and not request.ignore_result:
        if isinstance(context.claims.take(header.claim, 0, request.id, wait=False), int):
            context.claims.keep(header.claim, context.unique_ttl, DELEGATED)
            replacement.stamp(**{_STAMP: request.headers[NAME]})


@signals.task_postrun.connect(weak=False)  # type: ignore[untyped-decorator]
def _end_delegated_claim(
    task: Any, task_id: str, state: str | None, retval: object = None, **_: Any
) -> None:
    if state != states.RETRY and not isinstance(retval, Waiting):
        for stamp in maybe_list((task.request.stamps or {}).get(_STAMP)) or ():
            if header := Header.read({NAME: stamp}, task_id):
                Context.of(task.app).claims.end(header.claim, wait=False)
