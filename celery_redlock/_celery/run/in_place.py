"""Eager and direct calls. They have no message, so they wait in their thread or asyncio task."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ..._base.clock import now
from ..._base.errors import DuplicateTask, LockUnavailable, RedlockError
from ..._base.operations import Operation, in_thread
from ..._lease.entering import enter
from ..._lease.lease import Lease
from ..._lease.leases import Lifetime
from ..._lease.target import Target
from ..._lease.watchdog import supervisor
from ..._quorum.locking import Refusal
from ..._quorum.owner import Holder
from .. import events, internals
from ..call import target_of, usual_scope
from ..declared import DeclaredTask
from ..header import Header
from . import policies
from .body import Run
from .errbacks import in_errback

_RECHECK, _DAY = 0.1, 86_400
#: How long a call outside a worker waits for nodes that may never have been there.
_FIRST_CONTACT = 3.0


def admitting(
    task: DeclaredTask,
    request: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    lifetime: Lifetime | None = None,
    target: Target | None = None,
    *,
    on_loop: bool = False,
) -> Operation[Run]:
    """Wait for the call's lock, or a `target` that is part of it. Direct calls lack a `request`."""
    options, locker = task._options, task._context.locker
    task_id = request.id if request else None
    wanted = target or target_of(task, args, kwargs)
    scope = usual_scope(task, args, kwargs, queued=False) if options.scoped else ""
    member = options.drop and (
        in_errback.get() or _in_chunk(task) or internals.in_eager_workflow.get()
    )
    attempt = policies.Attempt(task, request or {}, Header("", "", member), wanted, scope)
    label = Holder.label(task.name, task_id, scope=scope)
    heard_at = began = now()

    def try_once(target: Target, place: bytes) -> Operation[Lease | Refusal]:
        nonlocal heard_at
        outcome = yield from locker.attempt(
            target, place, label, options.max_hold, lifetime=lifetime, on_loop=on_loop, lead=0.0
        )
        if isinstance(outcome, Lease):
            return outcome
        attempt.target, attempt.refusal, dropped = target, outcome, None
        with suppress(RedlockError):
            judge = partial(policies.conflict, attempt)  # it may ask the nodes
            dropped = (yield from in_thread(judge)) if on_loop and attempt.droppable else judge()
        if dropped:
            raise DuplicateTask(events.dropped(task, task_id, target.names, str(dropped)))
        if not outcome.outage or outcome.guarded_for:
            heard_at = now()
        elif supervisor.folder is not None:  # in a worker that has started, a refusal will pass
            outcome = outcome._replace(outage=LockUnavailable(*outcome.outage.args))
        elif request or not locker.quorum.transport().links_opened:
            if now() - heard_at > _FIRST_CONTACT:
                raise LockUnavailable(
                    f"{outcome.outage}. Eager and direct calls take their lock too: start Redis, "
                    "or in tests set redlock_nodes to 'memory://'."
                )
        events.waiting(task, task_id, target.names, outcome.holder, now() - began)
        return outcome

    recheck = _RECHECK if attempt.droppable else _DAY
    lease, fresh = yield from enter(
        locker, wanted, options.max_wait, try_once, recheck, on_loop=on_loop
    )
    return Run(task, request, lease, fresh=fresh, waited=now() - began)


def _in_chunk(task: DeclaredTask) -> bool:
    outer = task.app.current_worker_task
    return bool(outer and outer.name in ("celery.map", "celery.starmap"))
