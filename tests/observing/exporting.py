"""OpenTelemetry for a test's worker. Each process writes its metrics to a file, only on exit."""

import json
import os
from collections import Counter
from pathlib import Path

from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import (
    MetricExporter,
    MetricExportResult,
    PeriodicExportingMetricReader,
)
from opentelemetry.sdk.resources import Resource

from celery_redlock import otel
from celery_redlock._node.connector import failure_listeners

failures = Counter()


def points(data):
    """Flatten metrics into one dict for each point."""
    return [
        {"name": metric["name"], "resource": resource["resource"]["attributes"], **point}
        for resource in (json.loads(data.to_json())["resource_metrics"] if data else ())
        for scope in resource["scope_metrics"]
        for metric in scope["metrics"]
        for point in metric["data"]["data_points"]
    ]


class FileExporter(MetricExporter):
    def export(self, metrics_data, *args, **kwargs):
        report = {"points": points(metrics_data), "failures": failures[os.getpid()]}
        Path(f"{os.getpid()}.metrics").write_text(json.dumps(report))
        return MetricExportResult.SUCCESS

    def force_flush(self, *args, **kwargs):
        return True

    def shutdown(self, *args, **kwargs):
        pass


def make_provider():
    reader = PeriodicExportingMetricReader(FileExporter(), export_interval_millis=3_600_000)
    return MeterProvider([reader], Resource({"made.by": os.getpid()}))


def install(provider):
    failure_listeners.append(lambda _: failures.update([os.getpid()]))
    if provider == "inherited":
        metrics.set_meter_provider(make_provider())
        otel.instrument()
    else:
        otel.instrument(make_provider)
