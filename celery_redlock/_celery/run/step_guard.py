"""What a worker puts around every body, since any task may be a step of a locked workflow."""

import functools
import inspect
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from celery import Task, signals
from celery.canvas import Signature
from celery.exceptions import Ignore, SoftTimeLimitExceeded

from ..._base.errors import ConfigurationError, LockLost, RedlockError
from ..._lease import in_workflow
from ..._lease.alarm import Alarm
from ..._lease.coroutine_alarm import CoroutineAlarm, Interruptible
from ..._lease.lease import Lease
from ..._quorum.owner import Holder
from ..._quorum.rules import Rule
from .. import delegation, internals, steps
from ..call import held_by_workflows, share_token
from ..calls.options import is_locked
from ..context import Context
from . import workflow_keys
from .body import Run, current_run
from .chord_polls import polling
from .step_workflows import StepWorkflows

_OUTAGE_PAUSE = 0.25


def install(task: Any) -> bool:
    """Wrap the body, and the ways to carry it on, on the instance. Say if that was still to do."""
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
        step = steps.current.get()
        delegation.note_unsent(task, signature)
        try:
            with step.replacement() if step and step.task is task else nullcontext():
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
    task.add_to_chord = functools.partial(_add_to_chord, task.add_to_chord)
    task.on_replace, task._redlock_guarded = replacing, True
    return True


def _add_to_chord(add: Any, sig: Any, lazy: bool = False) -> Any:
    """Make a chord's new member a step too. Whichever member ends last sends the chord's body."""
    if (step := steps.current.get()) is None:
        return add(sig, lazy)
    step.added |= steps.task_ids(frozen := add(sig, True))
    return frozen if lazy else frozen.delay()


def trace(task: Any, tracer: Any, task_id: str, args: Any, kwargs: Any, request: Any = None) -> Any:
    """Stand around a worker's tracer, so that the receivers of its signals are part of a step."""
    if (step := steps.step_of(task, request or {})) is None:
        return tracer(task_id, args, kwargs, request)
    try:
        with steps.current.set(step), in_workflow.current.set(StepWorkflows(step)):
            return tracer(task_id, args, kwargs, request)
    finally:
        try:
            step.end()
        except SoftTimeLimitExceeded:  # it is meant for the body, which has its result
            step.end()


def lost_workflow(context: Context, rule: Rule) -> LockLost:
    """Describe the refusal of a step whose workflow holds a key no more."""
    text = f"The workflow has lost its lock on {rule.name!r}, so this step does not start"
    with suppress(RedlockError):
        for _, reason in context.marks.read(context.key("deadlock", f"workflow:{rule.term}")).marks:
            return LockLost(f"{text}: {reason}")
    return LockLost(text)


@functools.cache
def _follow_steps() -> None:
    internals.with_tracer_inside(trace)(Task)
    internals.follow_successes()
    signals.task_prerun.connect(_bind)
    signals.before_task_publish.connect(steps.hand_on)
    signals.before_task_publish.connect(delegation.note_sent)


def _bind(task: Any, **_: Any) -> None:
    if (step := steps.current.get()) and step.task is task and not task.request.is_eager:
        step.request = task.request


@contextmanager
def _running(step: steps.Step | None, alarm: type[Alarm]) -> Iterator[None]:
    if step is None:
        yield
        return
    workflows, own, plain = step.carried.workflows, None, not is_locked(step.task)
    around: AbstractContextManager[None] = nullcontext()
    if plain:  # a locked one has done this with its own attempt
        step.context.places.note("arrived", step.carried.pairs)
        if step.task.name == steps.UNLOCK:  # if it failed, the chord's body would never hear of it
            around = polling(step)
        elif workflows:
            own = Run(step.task, step.request, _enter(step), fresh=True)
            around = own.body(alarm)
    try:
        _restore(step)
        with step.body(), around:
            if plain:
                step.start()
            yield
    finally:
        _restore(step)
        if own:
            own.end(done=False)


def _restore(step: steps.Step) -> None:
    if (workflows := step.carried.workflows) and (run := current_run.get()):
        workflow_keys.restore(step.context, run.lease, workflows)


def _enter(step: steps.Step) -> Lease:
    """Hold the workflows' keys beside them. A plain task sits out an outage here."""
    locker, places, request = step.context.locker, step.carried.workflows, step.request
    label = Holder.label(step.task.name, request.id, request.hostname)
    while True:
        with suppress(ConfigurationError):  # in a worker that has started, a refusal will pass
            if isinstance(outcome := workflow_keys.enter(step.context, places, label), Lease):
                share_token(outcome, places)
                return outcome
            if outcome.lost:
                raise lost_workflow(step.context, held_by_workflows(places)[outcome.key_index])
            locker.report(str(outcome.outage), outcome.guarded_for)
        time.sleep(_OUTAGE_PAUSE)
