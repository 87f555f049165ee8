"""Publishing a call: its header, its claim, and collapsing it into an equal one."""

import datetime
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from celery import states
from celery.result import EagerResult
from celery.utils.time import maybe_iso8601, maybe_make_aware

from ..._base.chance import new_name
from ..._base.clock import wall
from ..._base.errors import (
    ConfigurationError,
    DuplicateTask,
    LockLost,
    LockUnavailable,
    RedlockError,
)
from ..._quorum.claims import (
    DELEGATED,
    EXPIRING,
    FETCHED_WITHIN,
    IN_TRANSIT,
    PATIENCE,
    QUEUED,
    Claim,
    Rival,
)
from .. import delegation, events, order, results, steps
from ..call import call_name
from ..calls.scope import Route
from ..carried import Carried
from ..declared import DeclaredTask
from ..header import Header
from ..run.body import current_run
from . import broker

_WORKFLOW_OPTIONS = ("link", "link_error", "chord", "parent_id")
#: The nonce of a claim that may expire ends with this, and the seconds that its call was given.
_LIVES_FOR = "+"


class Sending:
    """One `apply_async`. `publish` is Celery's, and takes the options."""

    # What holds for a call without options.
    _inherited_call = ""
    _tenant: str | None = None
    _retry = _member = _tick = False
    #: Whether nobody can be waiting for this call by its own id.
    _collapsible = True

    def __init__(
        self,
        task: DeclaredTask,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: dict[str, Any],
        publish: Callable[..., Any],
    ) -> None:
        self._task, self._args, self._kwargs = task, args, kwargs
        self._options, self._publish = options, publish
        self._task_id, self._nonce = str(uuid.uuid4()), new_name()
        if options:
            self._read(options)

    def _read(self, options: Mapping[str, Any]) -> None:
        for name in options:
            if name.startswith("lock_"):
                raise ConfigurationError(f"{name} is an option of the task, not of one call")
        self._retry, self._member = (
            bool(options.get("retries")),
            _is_member(self._task.app, options),
        )
        if given_id := options.get("task_id"):
            self._task_id = str(given_id)
            if inherited := Header.read(options.get("headers"), given_id):
                self._inherited_call, self._tenant = inherited.call, inherited.tenant
                if inherited.tick and "retries" not in options:
                    self._tick, self._nonce = True, inherited.nonce
        self._collapsible = not (self._member or self._retry or (given_id and not self._tick))

    def send(self) -> Any:
        """Publish unless an equal call is pending. Return an `AsyncResult` either way."""
        inner = current_run.get() if self._retry else None
        runs = (inner, *inner.enclosing()) if inner else ()
        if not (run := next((each for each in runs if each.task_id == self._task_id), None)):
            return self._send_once()
        # Celery gives a task up if its retry is not published, and the broker may be down with
        # the lock nodes. The run sends it again, once nothing can interrupt that.
        try:
            return self._send_once()
        except Exception as error:
            if not (isinstance(error, LockLost) or broker.is_outage(self._task.app, error)):
                raise
        run.unsent_retry = partial(broker.persist, self._task.app, self._send_anew)
        return self._task.AsyncResult(self._task_id)

    def _send_anew(self) -> None:
        # A pooled connection may be broken for good.
        with self._task.app.connection_for_write() as connection:
            self._options = {**self._options, "connection": connection}
            self._send_once()

    def _send_once(self) -> Any:
        options = self._task._options
        if self._tenant is None and (options.unique or options.debounce or options.drop):
            self._tenant = self._task._context.scopes.tenant(self._options.get("headers"))
        if self._tenant is not None and options.unique:
            return self._send_unique()
        if self._tenant is not None and options.debounce and self._collapsible and not self._due():
            if not (self._tick and self._has_run()):
                return self._send_debounced(options.debounce)
        return self._send()

    def _call_name(self) -> str:
        task = self._task
        self._route = route = Route.of_call(task, self._args, self._kwargs, self._options)
        if task.app.amqp.router.routes:
            self._options = {**self._options, **route.options}
        scope = task._context.scopes.name(self._tenant or "", route.address, route.priority)
        return call_name(task, self._args, self._kwargs, scope)

    def _send(self, call: str = "", stamp: int = 0, **more: Any) -> Any:
        tenant = self._tenant
        if tenant == "" and not self._task._context.scopes.has_tenants:
            tenant = None
        header = Header(
            self._task_id, self._nonce, self._member, call, stamp, tick=self._tick, tenant=tenant
        )
        headers = header.added_to(self._options.get("headers"))
        options = {**self._options, "task_id": header.task_id, "headers": headers, **more}
        if self._task._options.unique and not self._task.ignore_result:
            options["ignore_result"] = False  # those who collapse into it expect a result
        publish = self._publish_in_order if self._task._options.ordered else self._publish
        result = publish(self._args, self._kwargs, **options)
        result.deduplicated = False
        return result

    def _publish_in_order(self, args: Any, kwargs: Any, **options: Any) -> Any:
        task, task_id, sent = self._task, self._task_id, False
        order.refuse_transport(task)
        if self._retry and not steps.current.get() and Carried.read(options["headers"], task_id):
            # The main process retries for a child that has died, and so has not ended its places.
            return self._publish(args, kwargs, **options)
        has = steps.inherited(task.name, task_id)
        wanted = order.lacking(task, task_id, args, kwargs, has)
        if not wanted or self._due():  # a worker gives it its places when it is due
            return self._publish(args, kwargs, **options)
        route = Route.of_call(task, args, kwargs, options)
        if task.app.amqp.router.routes:
            options.update(route.options)

        def publish(carried: Carried) -> Any:
            nonlocal sent
            sent = True
            return self._publish(
                args, kwargs, **{**options, "headers": carried.added_to(options["headers"])}
            )

        try:
            return order.take(task, task_id, route, wanted, has, publish)
        except LockUnavailable:
            # Nobody could act on an error in a worker's own publish of a chain's next task.
            if sent or not ((self._member or self._retry) and task.app.current_worker_task):
                raise
        return self._publish(args, kwargs, **options)

    def _send_unique(self) -> Any:
        task, context = self._task, self._task._context
        # A retry is the same call still, whatever arguments it goes on with.
        same = self._retry and task._options.unique == "until_done"
        call = (same and self._inherited_call) or self._call_name()
        if self._expires is not None and not self._tick:
            self._nonce = f"{new_name()}{_LIVES_FOR}{self._lifetime():.1f}"
        claim = Claim(call, self._nonce, self._task_id)
        if self._options.get("ignore_result") is False and task.ignore_result:
            self._collapsible = False
        if self._tick and self._has_run():
            return self._send(call)
        due = self._due() if self._options else 0.0
        outcome = self._claim(claim, 0 if self._retry else due)
        if isinstance(outcome, Rival) and self._collapsible:
            return self._collapse(outcome)
        if not isinstance(outcome, int):
            return self._send(call)
        try:
            result = self._send(call, outcome if self._collapsible and not due else 0)
        except BaseException:
            context.claims.end(claim, wait=False)
            raise
        lasts = max(due - wall(), 0) + context.unique_ttl
        if self._expires is None:
            context.claims.keep(claim, lasts)
        else:
            context.claims.keep(claim, min(lasts, self._lifetime()), EXPIRING)
        return result

    def _claim(self, claim: Claim, due: float) -> int | Rival | None:
        claims, run = self._task._context.claims, current_run.get()
        plain = self._task.app.current_worker_task  # a replacement has the claim, and no run
        sender = run.sender_id() if run else (plain and plain.request.id) or "-"
        take = partial(claims.take, claim, due, sender, wait=self._collapsible)
        outcome = take()
        if self._collapsible and self._is_unattended(outcome):
            if broker.is_empty(self._task.app, self._route):
                # Its message has gone, unless a worker is fetching it at this moment.
                time.sleep(IN_TRANSIT)
                if isinstance(outcome := take(), Rival) and self._is_unattended(outcome):
                    outcome = take(outcome.nonce)
        if not (isinstance(outcome, Rival) and self._is_unreliable(outcome)):
            return outcome
        outcome = take(outcome.nonce)
        return None if isinstance(outcome, Rival) and self._is_unreliable(outcome) else outcome

    def _is_unreliable(self, rival: Rival) -> bool:
        task = self._task
        if rival.kind == EXPIRING and self._outlives(rival):
            return True
        if rival.kind == DELEGATED:
            has_left = partial(broker.has_left, task._context)
            if not delegation.is_pending(task._context, rival.nonce, has_left):
                return True
        stored = rival.kind == DELEGATED or task.store_errors_even_if_ignored
        return (stored or not task.ignore_result) and results.has_ended(task, rival.task_id)

    def _outlives(self, rival: Rival) -> bool:
        """Say whether the rival might expire, and take a call that must run with it."""
        if self._expires is None:
            return True
        theirs = rival.nonce.partition(_LIVES_FOR)[2]
        return self._lifetime() > float(theirs) + 0.5 if theirs else not self._tick

    def _lifetime(self) -> float:
        return self._moment(self._expires) - wall()

    def _is_unattended(self, outcome: int | Rival | None) -> bool:
        """Say whether it is the claim of a call that is due, and that no worker has fetched."""
        context = self._task._context
        return (
            isinstance(outcome, Rival)
            and outcome.kind == QUEUED
            and context.locker.settings.ttl < outcome.left < context.unique_ttl - FETCHED_WITHIN
        )

    def _has_run(self) -> bool:
        """Say whether this tick was sent before and has started. Then it must claim nothing."""
        with suppress(RedlockError):
            header = Header(self._task_id, self._nonce)
            return bool(self._task._context.progress(header.name(0), header.spare))
        return False

    def _collapse(self, rival: Rival) -> Any:
        task = self._task
        reason = f"{task.name} was not sent: the equal call {rival.task_id} is pending"
        events.send(events.lock_dropped, task, None, (), reason=reason)
        if results.are_private(task):
            error = DuplicateTask(f"{reason}, and rpc:// gives its result only to its own caller")
            result = EagerResult(rival.task_id, error, states.FAILURE)
            result.deduplicated = True
            return result
        result = task.AsyncResult(rival.task_id)
        result.ignored, result.deduplicated = task.ignore_result, True
        return result

    def _send_debounced(self, quiet: float) -> Any:
        context = self._task._context
        call = self._call_name()
        key, stamp = context.key("latest", call), 0
        usual = self._expires == self._task.expires
        with suppress(RedlockError):
            if usual or self._task.expires is None:  # or a later call might expire before it would
                stamp = context.marks.read(key, timeout=PATIENCE).fresh_stamp
        result = self._send(call, stamp, countdown=quiet)
        # Only now: a call that never reached the broker supersedes nothing. Nor does one that,
        # unlike the others, may expire.
        if stamp and usual:
            context.marks.write(key, result.id, quiet + context.unique_ttl, stamp)
        return result

    @property
    def _expires(self) -> Any:
        return self._options.get("expires", self._task.expires)

    def _due(self) -> float:
        """Say when the call is to run, in seconds since 1970, or 0 for at once."""
        when = self._options.get("countdown") or self._options.get("eta")
        return max(self._moment(when), 0) if when else 0.0

    def _moment(self, when: float | str | datetime.datetime) -> float:
        if isinstance(when, str | datetime.datetime):
            return float(maybe_make_aware(maybe_iso8601(when), self._task.app.timezone).timestamp())
        return wall() + float(when)


def _is_member(app: Any, options: Mapping[str, Any]) -> bool:
    """Say whether a call with these options has links, or is part of a chain or chord."""
    if options.get("chain") is not None or any(map(options.get, _WORKFLOW_OPTIONS)):
        return True
    if "reply_to" not in options:  # Celery adds it when it freezes a workflow's signatures
        return False
    # What is left is a chord's body, or a member of a group, which may itself be such a body.
    sender = app.current_worker_task
    ends_chord = sender and (sender.request.chord or sender.name == "celery.chord_unlock")
    return options.get("group_index") is None or bool(ends_chord)
