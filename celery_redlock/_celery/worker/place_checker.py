"""Looking for the messages of places that nobody reports, and giving up those that are gone."""

import math
from collections.abc import MutableMapping
from contextlib import suppress
from typing import Any

from kombu.utils.functional import LRUCache

from ..._base.chance import dice
from ..._base.clock import now
from ..._base.errors import RedlockError
from ..._base.threads import log
from ..._quorum.places import Sighting, Workflow
from ..._quorum.rules import name_of
from .. import events
from ..backlog import deadlocks, stores
from ..backlog.entry import Entry
from ..backlog.whereabouts import QUIET, SILENCE, Whereabouts, locate, locate_closely, queues_of
from ..calls.hashing import HASHED
from ..calls.options import is_locked
from ..context import Context
from .background import Background
from .sight import Sight

#: Between a worker's reports.
INTERVAL = 1.0
_LONGEST_INTERVAL, _UNSEEN_FOR = 10.0, 60.0
_AT_ONCE, _MOST_UNSEEN = 500, 10_000


class PlaceChecker:
    """Runs in the thread of `background`."""

    def __init__(
        self, context: Context, consumer: Any, background: Background, sight: Sight
    ) -> None:
        self._context, self._consumer = context, consumer
        self._background, self._sight = background, sight
        #: By nonce, when each first place's message was first found out of its queue.
        self._found_fetched: dict[str, float] = {}
        #: Until when each sequence goes last, as this worker could not look for its first message.
        self._unseen: MutableMapping[str, float] = LRUCache(_MOST_UNSEEN)

    def check(self, keys: list[str]) -> None:
        """Go through as many of these sequences as leave time for the next report."""
        until = now() + INTERVAL / 2
        dice.shuffle(keys)  # so that none is left out every time
        for key in sorted(keys, key=lambda key: self._unseen.get(key, 0.0) > now()):
            self._check(key)
            if now() > until:
                break

    def _check(self, key: str) -> None:
        context, places = self._context, self._context.places
        look = places.look(key, 2)
        workflow, messages = look.workflow, look.messages[:1]
        if workflow and not messages:  # its last step was given up, or died before it could release
            places.release(key, workflow)
        store = self._background.store if stores.has_store(self._consumer.conninfo) else None
        if store:
            self._sight.learn(store, look)
        if not messages:
            return
        if not self._sight.covers(messages[0], look):
            self._unseen[key] = now() + _UNSEEN_FOR
            return
        names = tuple(rule.name for rule in workflow.rules) if workflow else (name_of(key) or "",)
        found = [locate(context, store, look, messages[0])]
        if workflow and store and (step := found[0].entry):
            if deadlocks.Search(context, store, key).must_yield(
                step.key, step.limit, workflow.token
            ):
                self._break_deadlock(key, workflow, step)
                for queue in queues_of(context, messages[0].sent.address, look):
                    store.backlog(queue).hasten([step.task_id])
                return
        again_in = min(max(messages[0].due_for / 10, INTERVAL), _LONGEST_INTERVAL)
        if workflow:  # the nodes' copies are compared as often
            again_in = min(again_in, context.locker.settings.ttl / 3)
        stranded = self._is_stranded(messages[0], found[0])
        looked_at = now()
        if found[0].missing is not None or stranded:  # the same may have hit many
            look, again_in = places.look(key, _AT_ONCE), INTERVAL
            messages = [each for each in look.messages if self._sight.covers(each, look)]
            found = locate_closely(context, store, look, messages, names)
        pairs = list(zip(messages, found, strict=False))
        for place, where in reversed(pairs) if stranded else ():  # each goes to its queue's front
            # Only a locked task is safe from running twice, should that worker be merely paused.
            if store and where.stranded and is_locked(context.app.tasks.get(place.sent.task)):
                store.restore(where.stranded)
        returned = min((where.returned for where in found), default=math.inf)
        gone = places.judge(key, self._verdicts(key, pairs, looked_at), returned, again_in)
        for place in messages:
            if place.nonce in gone and not self._was_reported(key, place):
                sent = place.sent
                events.vanished(context.app.tasks.get(sent.task), sent.task, sent.task_id, names)

    def _was_reported(self, key: str, place: Sighting) -> bool:
        """Say so of a call with a hashed key, which may have further ones. Else note that it is."""
        context, sent = self._context, place.sent
        if key.startswith(f"order:{sent.task}:") and HASHED.search(key):
            mark = context.key("vanished", f"{sent.task_id}:{place.ticket}")
            with suppress(RedlockError):
                if context.marks.read(mark).marks:
                    return True
                context.marks.write(mark, "", context.longest_in_queue)
        return False

    def _break_deadlock(self, key: str, workflow: Workflow, step: Entry) -> None:
        """Take the workflow's lock from it. Its step then fails, and finds the reason in a mark."""
        context, reason = self._context, deadlocks.reason(step.task, step.task_id, step.key)
        log.warning("A workflow loses its lock: %s", reason)
        context.marks.write(context.key("deadlock", key), reason, context.unique_ttl, wait=True)
        context.places.release(key, workflow)

    def _is_stranded(self, place: Sighting, where: Whereabouts) -> bool:
        """Say whether a message's worker has died. A live one reports it soon after the fetch."""
        since = self._found_fetched
        while since and next(iter(since.values())) < now() - SILENCE:
            del since[next(iter(since))]
        if not where.fetched:
            since.pop(place.nonce, None)
            return False
        return since.setdefault(place.nonce, now()) < now() - QUIET and bool(where.stranded)

    def _verdicts(
        self, key: str, pairs: list[tuple[Sighting, Whereabouts]], looked_at: float
    ) -> dict[str, float | str]:
        doubted, stale = {place.nonce for place, where in pairs if where.missing}, set()
        if doubted and key.startswith("order:"):
            # A restarted node may bring back a call that has ended. What a majority lacks keeps no
            # order, but such places on different nodes stop the key. So they wait for no worker.
            # Each node's first places are enough: any of the first of all is among them.
            agreed = self._context.places.look(key, _AT_ONCE, agreed=True).places
            known = {place.nonce for place, _ in pairs[:_AT_ONCE]}
            stale = doubted & known - {place.nonce for place in agreed}
        late = now() - looked_at  # a worker that was behind then may be that much further behind
        return {
            place.nonce: 0.0 if place.nonce in stale else where.verdict(late)
            for place, where in pairs
        }
