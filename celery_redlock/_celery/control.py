"""Following revokes and purges in the process that asks for them.

A worker hears of a revoke only later, and of a purge never. By the time that either returns, no
call may give way to one that it has cancelled.
"""

import functools
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from celery import Celery
from celery.app.control import Control
from celery.utils.functional import maybe_list

from .._base.errors import RedlockError
from .backlog import stores
from .context import Context

REVOKES = ("revoke", "terminate", "revoke_by_stamped_headers")


def note_revoke(app: Celery, arguments: Mapping[str, Any], *, wait: bool) -> None:
    """Tell the lock nodes of one of the `REVOKES`."""
    with suppress(RedlockError):
        cancellations = Context.of(app).cancellations
        if "headers" in arguments:
            cancellations.revoke_unnamed(terminate=bool(arguments.get("terminate")), wait=wait)
        else:
            cancellations.revoke(list(maybe_list(arguments.get("task_id")) or ()), wait=wait)


def purge(app: Celery, queues: Collection[str]) -> int:
    """Follow a purge of these queues: end the calls in their backlogs, and count them."""
    try:
        context = Context.of(app)
    except RedlockError:  # an app without Redis has no locks
        return 0
    context.cancellations.revoke_unnamed(terminate=False, wait=True)
    with stores.backlogs(context, queues) as backlogs:
        return sum(stores.drain(each, bool, partial(stores.revoke, context)) for each in backlogs)


@functools.cache
def follow() -> None:
    """Wrap `app.control`, for the apps that have locked tasks."""
    broadcast, purge_queues = Control.broadcast, Control.purge

    @functools.wraps(broadcast)
    def broadcasting(
        self: Any, command: str, arguments: Any = None, *more: Any, **terms: Any
    ) -> Any:
        if command in REVOKES and Context.is_wanted(self.app):
            note_revoke(self.app, arguments or {}, wait=True)
        return broadcast(self, command, arguments, *more, **terms)

    @functools.wraps(purge_queues)
    def purging_all(self: Any, *args: Any, **kwargs: Any) -> Any:
        count = purge_queues(self, *args, **kwargs)
        wanted = Context.is_wanted(self.app)
        return count + purge(self.app, self.app.amqp.queues.consume_from) if wanted else count

    Control.broadcast = broadcasting
    Control.purge = Control.discard_all = purging_all
