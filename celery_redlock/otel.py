"""OpenTelemetry metrics and span events. They need the `otel` extra and a call of `instrument`.

Nothing here carries a lock key: keys are unbounded in number, and may quote arguments.
"""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from celery.signals import worker_process_shutdown
from celery.utils.dispatch import Signal

from . import __version__, signals
from ._lease.lease import Lease
from ._node.connector import failure_listeners

try:
    from opentelemetry import metrics, trace
except ImportError as error:
    raise ImportError("celery_redlock.otel needs the otel extra: opentelemetry-api") from error

__all__ = ["instrument", "uninstrument"]

#: The SDK's default buckets suit milliseconds.
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 900, 3600)
_FLUSH_MILLISECONDS = 2000

_recorder: _Recorder | None = None
#: By provider. The SDK keeps only the first callback that it is given for a counter's name.
_meters_of: dict[metrics.MeterProvider | None, _Meters] = {}


def instrument(
    meter_provider: Callable[[], metrics.MeterProvider] = metrics.get_meter_provider,
) -> None:
    """Record metrics and span events, here and in forked children. It replaces an earlier call.

    Args:
        meter_provider: Called once in each process, at its first measurement, so that each
            prefork child can have a provider and an identity of its own. By default, the global
            provider is used. A pool's child flushes its provider when it exits.
    """
    global _recorder  # noqa: PLW0603
    if not callable(meter_provider):
        raise TypeError("meter_provider must be a function that returns a MeterProvider")
    uninstrument()
    _recorder = _Recorder(meter_provider)
    for signal, receiver in _recorder.receivers.items():
        signal.connect(receiver, weak=False)
    failure_listeners.append(_recorder.node_failed)


def uninstrument() -> None:
    """Stop recording."""
    global _recorder  # noqa: PLW0603
    if _recorder is not None:
        for signal, receiver in _recorder.receivers.items():
            signal.disconnect(receiver)
        failure_listeners.remove(_recorder.node_failed)
        _recorder = None


class _Meters:
    """The instruments of one provider."""

    def __init__(self, provider: metrics.MeterProvider) -> None:
        meter = provider.get_meter("celery_redlock", __version__)
        self.wait = meter.create_histogram(
            "redlock.wait.duration",
            "s",
            "How long a run waited for its lock",
            explicit_bucket_boundaries_advisory=_BUCKETS,
        )
        self.hold = meter.create_histogram(
            "redlock.hold.duration",
            "s",
            "How long a run held its lock",
            explicit_bucket_boundaries_advisory=_BUCKETS,
        )
        self.conflicts = _Counter(
            meter, "conflicts", "{conflict}", "Attempts that had to wait, and calls that gave way"
        )
        self.losses = _Counter(
            meter, "losses", "{lease}", "Leases that ended before their bodies did"
        )
        self.node_errors = _Counter(
            meter, "node.errors", "{error}", "Failed tries to reach a lock node"
        )


class _Counter:
    """A counter that each process keeps for itself.

    A worker's main process counts too. Were the provider to keep the sum, each child that
    inherits the provider would report it again.
    """

    def __init__(self, meter: metrics.Meter, name: str, unit: str, description: str) -> None:
        self._counts: Counter[tuple[int, tuple[tuple[str, str], ...]]] = Counter()
        meter.create_observable_counter(f"redlock.{name}", [self._observe], unit, description)

    def count(self, labels: dict[str, str]) -> None:
        self._counts[os.getpid(), tuple(labels.items())] += 1

    def _observe(self, _options: metrics.CallbackOptions) -> Iterator[metrics.Observation]:
        for (pid, labels), count in self._counts.copy().items():
            if pid == os.getpid():
                yield metrics.Observation(count, dict(labels))


class _Recorder:
    """Turns signals into measurements."""

    def __init__(self, get_provider: Callable[[], metrics.MeterProvider]) -> None:
        self._get_provider = get_provider
        #: By pid, since a forked child asks for a provider anew.
        self._providers: dict[int, metrics.MeterProvider] = {}
        #: By pid, because a fork may copy a mutex that another thread holds.
        self._mutexes: dict[int, threading.Lock] = {}
        #: The span of each run. A loss may be reported from another thread, which has none.
        self._spans: dict[Lease | None, trace.Span] = {}
        self.receivers: dict[Signal, Callable[..., None]] = {
            signals.lock_acquired: self._acquired,
            signals.lock_waiting: self._waiting,
            signals.lock_dropped: self._dropped,
            signals.lock_released: self._released,
            signals.lock_lost: self._lost,
            worker_process_shutdown: self._flush,
        }

    def node_failed(self, address: object) -> None:
        self._meters().node_errors.count({"redlock.node": str(address)})

    def _meters(self) -> _Meters:
        pid = os.getpid()
        with self._mutexes.setdefault(pid, threading.Lock()):
            if pid not in self._providers:
                self._providers[pid] = self._get_provider()
            provider = self._providers[pid]
            # Until the global provider is set, a proxy stands in, whose instruments pass on to it.
            key = None if self._get_provider is metrics.get_meter_provider else provider
            if key not in _meters_of:
                _meters_of[key] = _Meters(provider)
            return _meters_of[key]

    def _acquired(self, sender: Any, lease: Lease, waited: float, **_: Any) -> None:
        self._meters().wait.record(waited, _labels(sender))
        if (span := trace.get_current_span()).is_recording():
            self._spans[lease] = span
            span.add_event("redlock.acquired", {"redlock.waited": waited})

    def _waiting(self, sender: Any, holder: object, waited: float, **_: Any) -> None:
        self._meters().conflicts.count({**_labels(sender), "redlock.outcome": "waiting"})
        named = {"redlock.holder": str(holder)} if holder else {}
        _add_event(trace.get_current_span(), "waiting", {"redlock.waited": waited, **named})

    def _dropped(self, sender: Any, keys: tuple[str, ...], **_: Any) -> None:
        outcome = "dropped" if keys else "deduplicated"
        self._meters().conflicts.count({**_labels(sender), "redlock.outcome": outcome})
        _add_event(trace.get_current_span(), outcome, {})

    def _released(self, sender: Any, lease: Lease, held: float, **_: Any) -> None:
        span = self._spans.pop(lease, trace.INVALID_SPAN)
        self._meters().hold.record(held, _labels(sender))
        _add_event(span, "released", {"redlock.held": held})

    def _lost(self, sender: Any, lease: Lease | None, held: float, **_: Any) -> None:
        self._meters().losses.count(_labels(sender))
        span = self._spans.get(lease, trace.INVALID_SPAN)
        _add_event(span, "lost", {"redlock.held": held})

    def _flush(self, **_: Any) -> None:
        # A pool's child ends with `os._exit`, which skips the SDK's own `atexit` flush.
        if flush := getattr(self._providers.get(os.getpid()), "force_flush", None):
            flush(_FLUSH_MILLISECONDS)


def _labels(task: Any) -> dict[str, str]:
    return {"celery.task_name": task.name}


def _add_event(span: trace.Span, name: str, attributes: dict[str, Any]) -> None:
    if span.is_recording():  # the SDK warns of an event on a span that has ended
        span.add_event(f"redlock.{name}", attributes)
