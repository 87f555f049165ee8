"""A survey in Prometheus's text format. What is not known is left out, and is never 0."""

from collections.abc import Iterator, Mapping, Sequence

from ..inspect import QueueState
from .survey import Survey
from .text import shown

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
#: How many queues have a label of their own.
_QUEUES = 100


def render(survey: Survey) -> str:
    """Write all gauges."""
    return "".join(_gauges(survey))


def _gauges(survey: Survey) -> Iterator[str]:
    up = {"nodes": survey.keys.error is None, "broker": survey.queues.error is None}
    yield _labelled("up", "Whether the last look could read it.", "source", up)
    yield _plain("survey_age_seconds", "Time since the last look began.", survey.age)
    queues = _bounded(survey.queues.value or ())
    counts = {each.queue: each.backlog for each in queues}
    yield _labelled("backlog", "Calls that rest in the broker for a key.", "queue", counts)
    waits = {each.queue: each.longest_wait for each in queues}
    yield _labelled("oldest_wait_seconds", "Longest wait of a key's next call.", "queue", waits)
    if totals := survey.totals:
        yield _plain("held_keys", "Keys that have a holder.", totals.held)
        yield _plain("paused_keys", "Keys that are paused.", totals.paused)
    nodes = {node.address: node for node in survey.nodes}
    for name, meaning, field in (
        ("node_up", "Whether the node answers.", "reachable"),
        ("node_voting", "Whether the node counts towards the quorum.", "voting"),
        ("node_guard_seconds", "Time left of the node's restart guard.", "guarded_for"),
        ("node_latency_seconds", "Round trip to the node.", "latency"),
    ):
        values = {address: getattr(node, field) for address, node in nodes.items()}
        yield _labelled(name, meaning, "node", values)


def _bounded(queues: Sequence[QueueState]) -> Sequence[QueueState]:
    if not (rest := queues[_QUEUES:]):
        return queues
    other = QueueState("(other)", sum(q.backlog for q in rest), max(q.longest_wait for q in rest))
    return [*queues[:_QUEUES], other]


def _plain(name: str, meaning: str, value: float) -> str:
    return f"{_heading(name, meaning)}redlock_{name} {round(value, 6)}\n"


def _labelled(name: str, meaning: str, label: str, values: Mapping[str, float | None]) -> str:
    return _heading(name, meaning) + "".join(
        f'redlock_{name}{{{label}="{_escaped(which)}"}} {round(value, 6)}\n'
        for which, value in values.items()
        if value is not None
    )


def _heading(name: str, meaning: str) -> str:
    return f"# HELP redlock_{name} {meaning}\n# TYPE redlock_{name} gauge\n"


def _escaped(text: str) -> str:
    return str(shown(text)).replace("\\", r"\\").replace('"', r"\"")
