"""One attempt of a message in a worker. It never waits: the main process has it rest.

`decide` comes before Celery's tracer, so that a message that must wait leaves no span and calls
no hook. It changes nothing but the lock. `carry_out` comes inside the tracer, and does the rest.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded

from ..._base.chance import new_name
from ..._base.clock import now
from ..._base.errors import ConfigurationError, DuplicateTask, LockUnavailable, RedlockError
from ..._base.threads import caller
from ..._lease.in_workflow import entering
from ..._lease.lease import Lease
from ..._lease.target import Target, strictest
from ..._quorum.locking import Refusal
from ..._quorum.owner import Holder
from .. import events, steps
from ..call import call_name, held_by_workflows, share_token, target_of
from ..calls.scope import Route
from ..declared import DeclaredTask
from ..message import Message
from . import outcomes, policies
from .body import Run
from .outcomes import Dropped, Repeated, Wait, Waiting
from .policies import Attempt, Policy
from .step_guard import lost_workflow

_DAY = 86_400
#: If hooks take longer, the key's next waiter does not wait for them.
_SLOW_HOOKS = 0.005
#: In a worker that has started, a node's refusal is an outage too, and so is a slow answer.
_OUTAGES = (RedlockError, SoftTimeLimitExceeded)

#: A lease, or what ends the attempt.
type Outcome = Lease | Exception


class Admission:
    """Takes a message from its arrival in the pool to the start of its body."""

    def __init__(self, task: DeclaredTask, request: Mapping[str, Any], message: Message) -> None:
        self._task, self._request, self._message = task, request, message
        self._context, self._options = task._context, task._options
        self._deadline = now() + message.time_limit
        self._also, self.carried = message.header.also, steps.carried_by(request)
        self._places = self.carried.places if self.carried else []
        self._attempt: Attempt | None = None
        # Its time in hooks, but for an outlier. Only a message that has waited has a use for that.
        leads = task._leads if message.header.since else None
        self._lead, self._answered_at = sorted(leads)[-2:][0] if leads else 0.0, 0.0
        #: None until it is decided, and again once it is carried out.
        self.outcome: Outcome | None = None

    def decide(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outcome:
        """Find the call's keys, try for them and ask the policies."""
        self.abandon()
        try:
            self._attempt = attempt = self._describe(args, kwargs)
        except (ConfigurationError, TypeError) as error:
            self._attempt, self.outcome = None, error
            return error
        try:
            self.outcome = self._try(attempt)
        except _OUTAGES as error:
            self.outcome = self._in_outage(attempt, error)
        return self.outcome

    def is_for(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Say whether the call has the keys now that it had when it was decided."""
        with suppress(ConfigurationError, TypeError):
            return bool(
                self._attempt
                and self._attempt.target.keys == self._describe(args, kwargs).target.keys
            )
        return False

    def carry_out(self, request: Any) -> Run:
        """Return the run, or raise what ends this attempt."""
        outcome, attempt = self.outcome, self._attempt
        assert outcome is not None  # noqa: S101
        if isinstance(outcome, Waiting):
            raise outcome
        try:
            self._end_claim(outcome)
        except _OUTAGES as error:
            if attempt and isinstance(outcome, Lease | Dropped):  # the others end all the same
                self.abandon()
                raise self._waiting(attempt, _outage(error)) from None
        self.outcome = None
        if isinstance(outcome, Lease):
            assert attempt  # noqa: S101
            self._supersede_earlier_calls(attempt)
            share_token(outcome, self._places)
            return Run(
                self._task,
                request,
                outcome,
                fresh=True,
                message=self._message,
                waited=attempt.waited,
                deadline=self._deadline,
            )
        raise (
            self._drop(request, attempt, outcome)
            if attempt and isinstance(outcome, Dropped)
            else outcome
        )

    def widen(self, more: Target) -> Run:
        """Take further keys for a run that has not begun its body, or wait for all of them."""
        assert self._attempt  # noqa: S101
        attempt, held = self._attempt, self._attempt.target
        self._also = [*(self._also or ()), *more.rules]
        more = entering(more, held_by_workflows(self._places))
        attempt.target = Target(held.root, strictest(more.rules + held.rules))
        outcome = self._acquire(attempt, more)
        if isinstance(outcome, Refusal):  # its next attempt takes all at once, with its policies
            outcome = outcome._replace(
                key_index=attempt.target.keys.index(more.keys[outcome.key_index])
            )
            attempt.refusal, waiting = outcome, self._waiting(attempt, outcome)
            self.report(waiting)
            raise waiting
        share_token(outcome, self._places)
        return Run(self._task, None, outcome, fresh=True)

    def announce(self, lease: Lease) -> None:
        """Have the message acknowledged, since its body is about to start. Or raise `Waiting`."""
        assert self._attempt  # noqa: S101
        if self._attempt.message is None and self._message.exposed:
            # Its connection has ended since the attempt, which took nothing to keep a copy out.
            raise self._waiting(self._attempt, Refusal())
        if lease._open.start_has_lapsed:
            raise self._waiting(self._attempt, Refusal())
        outcomes.announce(self._message.serial)
        self.note_lead()

    def note_lead(self) -> None:
        """Note how long it has taken from its grant to its body, unless that is done."""
        if self._answered_at:
            self._task._leads.append(now() - self._answered_at)
            self._answered_at = 0.0

    def refused_for_good(self) -> None:
        """Keep a copy from running, now that the call's failure is stored."""
        if self._message.exposed:
            self._context.mark_done(self._message.name)

    def abandon(self) -> None:
        """Release a lease that no run has taken over."""
        if isinstance(self.outcome, Lease):
            self.outcome._open.forbid(caller())
            self.outcome.release()
        self.outcome = None

    def _describe(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Attempt:
        task, request, header = self._task, self._request, self._message.header
        call, name = "", self._message.name if self._message.exposed else None
        # Nobody may collapse into a run that will not store the result they expect.
        if self._options.unique == "until_done" and (
            task.ignore_result or not request.get("ignore_result")
        ):
            call = header.call or call_name(task, args, kwargs, self._scope(queued=True))
        held = name.widest if name else ""
        target = target_of(task, args, kwargs, call, held, self._also or (), self._places)
        scope = self._scope(queued=False) if self._options.scoped else ""
        limits = self._message.time_limit, self._message.soft_time_limit, self._options.max_hold
        spare_until = now() + min(filter(None, limits)) / 8
        return Attempt(task, request, header, target, scope, name, self._deadline, spare_until)

    def _scope(self, *, queued: bool) -> str:
        scopes, route = self._context.scopes, Route.of_delivery(self._request["delivery_info"])
        if (tenant := self._message.header.tenant) is None:
            tenant = scopes.tenant_of_message(self._request)
        if tenant is None:
            return new_name()
        return scopes.name(tenant, route.address, route.priority if queued else 0)

    def _try(self, attempt: Attempt) -> Outcome:
        options = self._options
        early: list[Policy] = [policies.debounce]
        # A grant has other calls dropped or collapsed in its favour. So a
        # message that is not to run must find that out before its attempt, as well as after.
        if options.drop or options.unique == "until_done":
            early = [policies.copy_is_about, policies.debounce, policies.singleton]
        if verdict := _first(early, attempt):
            return self._checked(attempt, verdict)
        if self.carried:
            self._context.places.note("arrived", self.carried.pairs)
        outcome = self._acquire(attempt, attempt.target)
        if isinstance(outcome, Refusal):
            if outcome.lost:
                rule = attempt.target.rules[outcome.key_index]
                return self._checked(attempt, lost_workflow(self._context, rule))
            attempt.refusal = outcome
            verdict = _first([policies.conflict, policies.max_wait], attempt)
            return self._checked(attempt, verdict or self._waiting(attempt, outcome))
        if self._message.spared:  # it goes back for its turn, and a token
            outcome.release()
            return Waiting(Wait(attempt.target, also=self._also, for_token=True))
        self.outcome = outcome
        outcome._open.allow(caller())  # already, for the receivers of `task_prerun`
        if verdict := _first([policies.copy_has_run, policies.singleton], attempt):
            self.abandon()
        elif self._lead > _SLOW_HOOKS:
            outcomes.announce(-self._message.serial)
        return verdict or outcome

    def _checked(self, attempt: Attempt, verdict: Exception) -> Exception:
        """Keep a copy from storing a result without running: it must leave the original's alone."""
        if isinstance(verdict, Waiting | Repeated):
            return verdict
        return policies.copy_is_about(attempt) or verdict

    def _in_outage(self, attempt: Attempt, error: Exception) -> Exception:
        self.abandon()
        attempt.refusal = _outage(error)
        return policies.max_wait(attempt) or self._waiting(attempt, attempt.refusal)

    def _acquire(self, attempt: Attempt, target: Target) -> Lease | Refusal:
        request = self._request
        label = Holder.label(self._task.name, request["id"], request["hostname"], attempt.scope)
        locker, place, max_hold = self._context.locker, self._message.place, self._options.max_hold
        trying = locker.attempt(target, place, label, max_hold, attempt.patience, lead=self._lead)
        outcome = locker.quorum.run(trying)
        self._answered_at = now()
        return outcome

    def _waiting(self, attempt: Attempt, refusal: Refusal) -> Waiting:
        outage, recheck = str(refusal.outage or ""), attempt.droppable and not refusal.holder
        return Waiting(
            Wait(
                attempt.target, refusal.key_index, outage, refusal.guarded_for, recheck, self._also
            )
        )

    def report(self, outcome: Waiting | Repeated) -> None:
        """Tell the world of an attempt that comes to nothing."""
        assert self._attempt  # noqa: S101
        task, attempt, task_id = self._task, self._attempt, self._request["id"]
        if isinstance(outcome, Repeated):
            events.repeated(task, task_id)
        else:
            events.waiting(
                task, task_id, attempt.target.names, attempt.refusal.holder, attempt.waited
            )

    def _end_claim(self, outcome: Outcome) -> None:
        # From here on an "until_start" call must not collapse into this run: it would be missed.
        # An "until_done" claim is carried by the lease. A result comes only after its claim's end.
        wait = not (isinstance(outcome, Lease) and self._options.unique == "until_done")
        self._message.end_claim(self._context, wait=wait, timeout=(self._deadline - now()) / 2)

    def _supersede_earlier_calls(self, attempt: Attempt) -> None:
        context, header = self._context, attempt.header
        if (longest := self._options.debounce_max) and header.call:
            # A burst that goes on is timed from this run. After the last call it is over.
            note = policies.GOES_ON if attempt.superseded else ""
            context.marks.write(
                context.key("burst", header.call), note, longest + context.unique_ttl
            )
        if self._task._singleton and header.call:
            # The older this call, the longer the queue behind it.
            lasts = context.unique_ttl + min(attempt.age, _DAY)
            context.marks.write(context.key("began", header.call), header.task_id, lasts)
            # Whichever queued call has the claim is superseded now, and must swallow no later one.
            context.claims.clear(header.call)

    def _drop(self, request: Any, attempt: Attempt, reason: Dropped) -> Dropped:
        task, context, header = self._task, self._context, attempt.header
        if attempt.begins_burst:
            lasts = (self._options.debounce_max or 0) + context.unique_ttl
            context.marks.write(context.key("burst", header.call), policies.BEGUN, lasts)
        error = DuplicateTask(events.dropped(task, request.id, attempt.target.names, str(reason)))
        ignored = task.ignore_result or request.ignore_result
        store = not ignored or task.store_errors_even_if_ignored
        task.backend.mark_as_failure(request.id, error, request=request, store_result=store)
        if attempt.message:
            self._context.mark_done(attempt.message)
        return Dropped(str(error))


def _first(candidates: Iterable[Policy], attempt: Attempt) -> Exception | None:
    for policy in candidates:
        if (verdict := policy(attempt)) is not None:
            return verdict
    return None


def _outage(error: Exception) -> Refusal:
    slow = LockUnavailable("The nodes took longer than the time limit")
    return Refusal(outage=error if isinstance(error, RedlockError) else slow)
