import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

from celery_redlock import otel, signals

from ..examples.pages import code_in
from ..support.processes import ROOT
from ..support.waiting import until
from .exporting import points


@pytest.fixture
def measured():
    """Return a function that lists a metric's points that have these attributes."""
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    otel.instrument(lambda: provider)
    yield lambda name=None, **attributes: [
        point
        for point in points(reader.get_metrics_data())
        if name in (None, point["name"]) and attributes.items() <= point["attributes"].items()
    ]
    otel.uninstrument()


@pytest.fixture
def span():
    with TracerProvider(shutdown_on_exit=False).get_tracer("test").start_as_current_span("s") as it:
        yield it


JOB = {"celery.task_name": "job"}


def events(span):
    return [event.name.removeprefix("redlock.") for event in span.events]


def test_waiting_and_holding_are_measured(shop, measured, span):
    with shop.rival(7, leaves=lambda: span.events):
        shop.task("job").apply([7]).get()

    *waits, acquired, released = span.events
    assert events(span) == [*["waiting"] * len(waits), "acquired", "released"]
    assert "rival[rival-id]" in waits[0].attributes["redlock.holder"]
    (wait,), (hold,) = (measured(f"redlock.{what}.duration", **JOB) for what in ("wait", "hold"))
    assert (wait["count"], wait["sum"]) == (1, acquired.attributes["redlock.waited"])
    assert (hold["count"], hold["sum"]) == (1, released.attributes["redlock.held"])
    assert 0 < hold["explicit_bounds"][0] < 0.01
    (conflicts,) = measured("redlock.conflicts", **JOB, **{"redlock.outcome": "waiting"})
    assert conflicts["value"] == len(waits)


def test_dropped_and_deduplicated_calls_are_told_apart(shop, measured, span):
    task = shop.task("job", lock_conflict="drop", lock_unique="until_done")
    with shop.rival(7):
        task.apply([7])
    for _ in range(3):
        task.delay(7)

    counts = {p["attributes"]["redlock.outcome"]: p["value"] for p in measured("redlock.conflicts")}
    assert (counts["dropped"], counts["deduplicated"]) == (1, 2)
    assert events(span)[-3:] == ["dropped", "deduplicated", "deduplicated"]


def test_a_loss_reported_from_another_thread_reaches_the_runs_span(shop, measured, span):
    def body():
        until(lambda: "lost" in events(span))

    shop.task("job", body, lock_max_hold=0.2, lock_lost="continue").apply([7]).get()

    assert events(span) == ["acquired", "lost", "released"]
    assert [point["value"] for point in measured("redlock.losses", **JOB)] == [1]


def test_direct_calls_that_share_a_key_each_report_to_their_own_span(shop, measured):
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("test")
    task = shop.task("job", partial(threading.Barrier(2).wait, 60), lock_limit=2)

    def call(name):
        with tracer.start_as_current_span(name) as span:
            task(7)
        return [event for event in events(span) if event != "waiting"]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(call, "ab")) == [["acquired", "released"]] * 2


def test_node_errors_name_the_node(measured, servers, connect):
    nodes = servers(3)
    locks = connect(nodes, restart_guard=False)
    nodes[0].kill()
    with locks.lock("k", wait=30):
        dead, *living = ({"redlock.node": f"127.0.0.1:{node.port}"} for node in nodes)
        assert until(lambda: measured("redlock.node.errors", **dead))[0]["value"] >= 1
    assert not any(measured("redlock.node.errors", **node) for node in living)


def test_nothing_is_labelled_by_key(shop, measured, span):
    task = shop.task("job")
    for number in range(20):
        task.apply([number])
    with shop.rival(7):
        shop.task("dropper", lock_conflict="drop").apply([7])
    shop.loser().apply([7])

    assert [point["count"] for point in measured("redlock.hold.duration", **JOB)] == [20]
    assert {"dropped", "lost"} <= set(events(span))
    assert "account" not in repr([measured(), [dict(event.attributes) for event in span.events]])


def test_instrumenting_twice_counts_once_and_can_be_undone(shop, span, stack):
    stack.callback(otel.uninstrument)
    receivers = len(signals.lock_acquired.receivers)
    for _ in range(2):
        exec(code_in("observe-locks")[2], {})
    task = shop.task("job")
    task.apply([7])
    otel.uninstrument()
    task.apply([7])

    assert events(span) == ["acquired", "released"]
    assert len(signals.lock_acquired.receivers) == receivers


def test_counting_goes_on_when_a_provider_is_instrumented_again(shop, stack):
    stack.callback(otel.uninstrument)
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    task = shop.task("job", lock_unique="until_done")
    task.delay(7)
    for _ in range(2):
        otel.instrument(lambda: provider)
        task.delay(7)
    counted = points(reader.get_metrics_data())
    assert [point["value"] for point in counted if point["name"] == "redlock.conflicts"] == [2]


def test_a_child_that_sets_the_global_provider_counts_though_its_parent_counted_first():
    program = """
import os
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from celery_redlock import otel, signals
from tests.observing.exporting import points

class Job:
    name = "job"

otel.instrument()
signals.lock_lost.send(Job(), task_id="1", keys=("k",), lease=None, held=1)
if os.fork() == 0:
    reader = InMemoryMetricReader()
    metrics.set_meter_provider(MeterProvider([reader]))
    signals.lock_lost.send(Job(), task_id="2", keys=("k",), lease=None, held=1)
    signals.lock_released.send(Job(), task_id="2", keys=("k",), lease=None, held=1)
    print([p.get("value") or p["explicit_bounds"][0] for p in points(reader.get_metrics_data())])
else:
    os.wait()
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, timeout=90)
    assert sorted(json.loads(printed)) == [0.005, 1]


def test_a_provider_in_place_of_a_function_is_refused():
    with pytest.raises(TypeError, match="function that returns a MeterProvider"):
        otel.instrument(MeterProvider(shutdown_on_exit=False))


def test_it_is_free_when_unused(steady, prefix):
    program = f"""
import sys
sys.modules["opentelemetry"] = None  # as if it were not installed
from celery import Celery
from celery_redlock import LockedTask, signals

app = Celery(broker="{steady[0].url}")
app.conf.redlock_prefix = "{prefix}"
def job(): return 5
assert app.task(job, base=LockedTask).apply().get() == 5
del sys.modules["opentelemetry"]
assert "celery_redlock.otel" not in sys.modules
import celery_redlock.otel
assert not any(getattr(signals, name).receivers for name in signals.__all__)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=90)
