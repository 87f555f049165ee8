"""The functions of Celery's worker that are wrapped, once, in a worker with locked tasks."""

import functools
from collections.abc import Callable
from typing import Any

from ..control import REVOKES, note_revoke


@functools.cache
def follow_revokes() -> None:
    """Wrap Celery's revoke commands: neither waiters nor claims are requests that it knows."""
    from celery.worker.control import Panel  # noqa: PLC0415

    def following(name: str, command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def revoke(state: Any, *args: Any, **kwargs: Any) -> Any:
            desk = getattr(state.consumer, "_redlock_desk", None)
            if desk:
                # First, because any worker stores REVOKED at once, and a new call may follow that.
                first = "headers" if "headers" in name else "task_id"
                arguments = {first: args[0], **kwargs} if args else kwargs
                note_revoke(state.app, arguments, wait=True)
            try:
                return command(state, *args, **kwargs)
            finally:
                if desk:
                    desk.post(desk.discard_revoked)

        return revoke

    for name in REVOKES:
        Panel.data[name] = following(name, Panel.data[name])


@functools.cache
def hear_dead_children() -> None:
    """Have the prefork pool read a dead child's pipe before it gives the child's task to another.

    It skips that for a child that dies while it reaps another, and so takes a started task for
    unsent. The body would run twice, or meet a held lock with its message acknowledged.
    """
    from celery.concurrency.asynpool import AsynPool  # noqa: PLC0415

    give_to_another = AsynPool.on_partial_read

    @functools.wraps(give_to_another)
    def on_partial_read(pool: Any, job: Any, child: Any) -> Any:
        pool.process_flush_queues(child)
        return give_to_another(pool, job, child)

    AsynPool.on_partial_read = on_partial_read
