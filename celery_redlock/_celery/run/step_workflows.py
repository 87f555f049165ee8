"""The workflows of a running step, for code in it that takes further locks."""

import os

from ..._base.clock import now
from ..._base.errors import LockTimeout, RedlockError
from ..._base.threads import spawn
from ..._node.settings import Settings
from ..._quorum.inspection.lookup import Lookup
from ..._quorum.owner import share_a_workflow
from ..._quorum.rules import Rule
from ..backlog import deadlocks, stores
from ..call import held_by_workflows, workflow_token
from ..steps import Step

_SEARCH_INTERVAL = 5.0


class StepWorkflows:
    """As `in_workflow.Workflows` describes."""

    def __init__(self, step: Step) -> None:
        self._step, self._pid = step, os.getpid()

    @property
    def is_over(self) -> bool:
        """Whether the step has ended, or is another process's."""
        return self._step.is_over or self._pid != os.getpid()

    @property
    def token(self) -> int:
        """The innermost one's."""
        return workflow_token(self._step.carried.places)

    def rules(self, settings: Settings) -> list[Rule]:
        """List what they hold on those nodes for a running step."""
        own = self._step.context.locker.settings
        if self.is_over or (settings.nodes, settings.prefix) != (own.nodes, own.prefix):
            return []
        return held_by_workflows(self._step.carried.places)

    def include(self, owner: bytes) -> bool:
        """Say whether an owner is one of theirs, while the step runs."""
        theirs = (place.workflow.owner for place in self._step.carried.places if place.workflow)
        return not self.is_over and any(share_a_workflow(owner, each.encode()) for each in theirs)

    def watch(self) -> _Wait:
        """Follow one wait."""
        return _Wait(self._step)


class _Wait:
    """Shows the wait to other workflows, and ends it if this is the youngest in a deadlock."""

    def __init__(self, step: Step) -> None:
        self._step, self._context = step, step.context
        self._places = step.carried.workflows
        self._search_at = now() + _SEARCH_INTERVAL
        self._busy, self._deadlocked = False, ""

    def __call__(self, rule: Rule) -> None:
        """Hear that it still waits for this. It never blocks, as it may be on an event loop."""
        if rule.key == self._deadlocked:
            reason = deadlocks.reason(self._step.task.name, self._step.request.id, rule.key)
            raise LockTimeout(f"Gave up on a lock: {reason}")
        if not (self._step.is_over or self._busy):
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
