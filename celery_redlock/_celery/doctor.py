"""The doctor's report: the nodes' health, and an app's locked tasks."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from celery import Celery

from .._base.errors import ConfigurationError, LockUnavailable
from .._base.rules import Ruled
from .._quorum.inspection.health import Fault, Finding, Health, NodeHealth, sentence
from .._quorum.votes import Quorum
from .backlog import stores
from .calls.options import NAMES, check_task
from .context import Context
from .task import LockedTask


@dataclass(frozen=True)
class Report:
    """All that `celery redlock doctor` prints."""

    #: Whether a majority of the nodes votes.
    quorum: bool
    nodes: tuple[NodeHealth, ...]
    faults: tuple[Fault, ...]
    #: By each locked task's name, its options that are not at their defaults.
    tasks: dict[str, dict[str, Any]]
    findings: tuple[Finding, ...]


def examine(quorum: Quorum, app: Celery | None) -> Report:
    """Examine the nodes and, if there is an app, the tasks that a worker would load."""
    health = Health(quorum)
    findings, tasks = list(health.findings()), {}
    try:
        declared = {} if app is None else _load_tasks(app)
    except ConfigurationError as error:  # a declaration raises, which ends the import
        declared = {}
        findings.append(_bad_task("tasks", error))
    if app is not None and health.has_quorum:
        findings += _backlog_findings(app)
    for name, task in sorted(declared.items()):
        findings += _findings(task)
        if isinstance(task, LockedTask):
            tasks[name] = _options(task)
    return Report(health.has_quorum, health.nodes, tuple(health.faults()), tasks, tuple(findings))


def _load_tasks(app: Celery) -> dict[str, Any]:
    app.loader.import_default_modules()
    return dict(app.tasks)


def _backlog_findings(app: Celery) -> Iterator[Finding]:
    try:
        with stores.backlogs(Context.of(app)):
            pass
    except LockUnavailable as error:
        fix = "Let the workers reach the broker, and allow the commands that backlogs need."
        yield Finding("warning", "backlog", sentence(str(error)), fix)


def _bad_task(subject: str, error: ConfigurationError) -> Finding:
    fix = "Declare it with base=LockedTask and valid options; no worker starts until then."
    return Finding("error", subject, sentence(str(error)), fix)


def _findings(task: Any) -> Iterator[Finding]:
    try:
        check_task(task)
    except ConfigurationError as error:
        yield _bad_task(task.name, error)
        return
    if not isinstance(task, LockedTask):
        return
    if not task._options.interrupt:
        problem = "With lock_lost='continue' its body runs on after a loss, and may overlap."
        fix = "Guard its writes with current_lease().token, or remove the option."
        yield Finding("warning", task.name, problem, fix)
    backend = str(task.app.backend_cls or task.app.conf.result_backend)
    if task._options.unique and backend.startswith("rpc") and not task.ignore_result:
        problem = "With the rpc:// backend, `.get()` fails for a call that collapses into another."
        fix = "Use another result backend, or set ignore_result=True."
        yield Finding("warning", task.name, problem, fix)


def _options(task: LockedTask) -> dict[str, Any]:
    given = {name: getattr(type(task), name) for name in NAMES}
    return {name: _plain(v) for name, v in given.items() if v != getattr(LockedTask, name)}


def _plain(value: Any) -> Any:
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, list | tuple | set):
        return [_plain(item) for item in value]
    if isinstance(value, Ruled):
        return f"{type(value).__name__}({', '.join(str(_plain(p)) for p in vars(value).values())})"
    # Not the repr: that of a partial would show the values bound in it.
    return (
        f"{getattr(value, '__name__', type(value).__name__)}()" if callable(value) else str(value)
    )
