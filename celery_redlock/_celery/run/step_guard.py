"""What a worker puts around every body, since any task may be a step of a locked workflow."""

import functools
import inspect
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from celery import signals
from celery.canvas import Signature
from celery.exceptions import Ignore

from ..._base.errors import ConfigurationError, LockLost, RedlockError
from ..._lease import in_workflow
from ..._lease.alarm import Alarm
from ..._lease.coroutine_alarm import CoroutineAlarm, Interruptible
from ..._lease.lease import Lease
from ..._lease.target import Target
from ..._quorum.owner import Holder
from ..._quorum.places import Place
from ..._quorum.rules import Rule
from .. import delegation, steps
from ..call import share_token, within
from ..calls.options import is_locked
from ..context import Context
from .body import Run, current_run
from .step_workflows import StepWorkflows

_OUTAGE_PAUSE = 0.25


def install(task: Any) -> bool:
    """Wrap `run`, `replace` and `on_replace` on the instance. Say whether that was still to do."""
    if "_redlock_guarded" in vars(task):
        return False
    _follow_steps()
    run, replace, on_replace = task.run, task.replace, task.on_replace

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if not (steps.current.get() or task.request.stamps):
            return run(*args, **kwargs)
        with delegation.ending(task), _running(steps.entering(task), Alarm):
            return run(*args, **kwargs)

    async def awaited(args: Any, kwargs: Any) -> Any:
        with delegation.ending(task), _running(steps.entering(task), CoroutineAlarm):
            return await run(*args, **kwargs)

    async def guarded_coroutine(*args: Any, **kwargs: Any) -> Any:
        if not (steps.current.get() or task.request.stamps):
            return await run(*args, **kwargs)
        return await Interruptible(awaited(args, kwargs))

    def replacing(signature: Any) -> Any:
        if (step := steps.current.get()) and step.task is task:
            step.replacing = True
        try:
            return on_replace(signature)
        except Ignore:
            task.request.redlock_replaced = True
            raise

    @functools.wraps(replace)
    def stamping(*args: Any, **kwargs: Any) -> Any:
        def stamp(given: Any) -> Any:
            return delegation.stamped(task, given) if isinstance(given, Signature) else given

        return replace(*map(stamp, args), **{name: stamp(kwargs[name]) for name in kwargs})

    task.run = functools.wraps(run)(
        guarded_coroutine if inspect.iscoroutinefunction(run) else guarded
    )
    if not is_locked(task):  # a locked one does this after it has claimed its own call
        task.replace = stamping
    task.on_replace, task._redlock_guarded = replacing, True
    return True


def lost_workflow(context: Context, rule: Rule) -> LockLost:
    """Describe the refusal of a step whose workflow holds a key no more."""
    text = f"The workflow has lost its lock on {rule.name!r}, so this step does not start"
    with suppress(RedlockError):
        for _, reason in context.marks.read(context.key("deadlock", f"workflow:{rule.term}")).marks:
            return LockLost(f"{text}: {reason}")
    return LockLost(text)


@functools.cache
def _follow_steps() -> None:
    signals.task_prerun.connect(_begin)
    signals.before_task_publish.connect(steps.hand_on)
    signals.before_task_publish.connect(delegation.note_sent)


def _begin(task: Any, **_: Any) -> None:
    """Hear `task_prerun`. A body may run in a copy of the context, which the tracer never sees."""
    if not task.request.is_eager:
        step = steps.begin(task)
        in_workflow.current.set(StepWorkflows(step) if step else None)


@contextmanager
def _running(step: steps.Step | None, alarm: type[Alarm]) -> Iterator[None]:
    if step is None:
        yield
        return
    workflows = [place for place in step.carried.places if place.workflow]
    own = None
    try:
        if not is_locked(step.task):  # a locked one has done this with its own attempt
            step.context.places.note("arrived", step.carried.pairs)
            # If `chord_unlock` failed, the chord's body would never hear of it.
            if workflows and step.task.name != steps.UNLOCK:
                own = Run(step.task, step.request, _enter(step), fresh=True)
        _restore(step, workflows)
        with step.body(), own.body(alarm) if own else nullcontext():
            if not is_locked(step.task):
                step.start()
            yield
    finally:
        _restore(step, workflows)
        if own:
            own.end(done=False)


def _restore(step: steps.Step, workflows: list[Place]) -> None:
    """Give the workflows' keys to the nodes that were outvoted, or have forgotten them."""
    if workflows and (run := current_run.get()) and run.lease.held:
        locker, entry = step.context.locker, run.lease._entry
        if locker.quorum.size > 1:
            locker.quorum.transport().post(locker.locking.refill(entry))
        for place in workflows:
            step.context.places.keep(entry.attempt, place, again=True)


def _enter(step: steps.Step) -> Lease:
    """Hold the workflows' keys beside them. A plain task sits out an outage here."""
    locker, places, request = step.context.locker, step.carried.places, step.request
    target = Target(locker.quorum.root, within([], [place for place in places if place.workflow]))
    label = Holder.label(step.task.name, request.id, request.hostname)
    while True:
        with suppress(ConfigurationError):  # in a worker that has started, a refusal will pass
            if isinstance(outcome := locker.quorum.run(locker.attempt(target, label=label)), Lease):
                share_token(outcome, places)
                return outcome
            if outcome.lost:
                raise lost_workflow(step.context, target.rules[outcome.key_index])
            locker.report(str(outcome.outage), outcome.guarded_for)
        time.sleep(_OUTAGE_PAUSE)
