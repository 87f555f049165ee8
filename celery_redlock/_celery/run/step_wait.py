"""A step that waits in its body for a further key, while its workflows keep theirs."""

from ..._base.clock import now
from ..._base.errors import LockTimeout, RedlockError
from ..._base.threads import spawn
from ..._quorum.inspection.lookup import Lookup
from ..._quorum.rules import Rule
from ..backlog import deadlocks, stores
from ..steps import Step

_SEARCH_INTERVAL = 5.0


class StepWait:
    """Shows the wait to other workflows, and ends it if this is the youngest in a deadlock."""

    def __init__(self, step: Step) -> None:
        self._step, self._context = step, step.context
        self._places = [place for place in step.carried.places if place.workflow]
        self._held = [rule for p in self._places if p.workflow for rule in p.workflow.rules]
        self._search_at = now() + _SEARCH_INTERVAL
        self._busy, self._deadlocked = False, ""

    def __call__(self, rule: Rule) -> None:
        """Hear that it still waits for this. It never blocks, as it may be on an event loop."""
        if rule.key == self._deadlocked:
            if any(rule.key == held.key for held in self._held):
                raise LockTimeout(
                    f"Gave up on the lock on {rule.name!r}, which this step's workflow holds. "
                    "Only the step's own thread or asyncio task can enter it"
                )
            reason = deadlocks.reason(self._step.task.name, self._step.request.id, rule.key)
            raise LockTimeout(f"Gave up on a lock: {reason}")
        if self._step.in_body and not self._busy:
            self._busy = True
            spawn(self._look, rule, name="deadlocks")

    def _look(self, rule: Rule) -> None:
        try:
            deadlocks.show_wait(self._context, self._places, rule)
            if now() >= self._search_at:
                self._search_at = now() + _SEARCH_INTERVAL
                if self._must_yield(rule):
                    self._deadlocked = rule.key
        except RedlockError:
            pass  # an outage, which the wait itself reports
        finally:
            self._busy = False

    def _must_yield(self, rule: Rule) -> bool:
        if not Lookup.of(self._context.locker.quorum).workflows(rule.key, 0)[0]:
            return False  # which spares a connection to the broker
        with stores.opened(self._context) as store:
            return any(
                deadlocks.Search(self._context, store, place.key).must_yield(
                    rule.key, rule.limit, place.ticket
                )
                for place in self._places
            )
