"""One service's OpenTelemetry providers, as the standard OTEL_* variables configure them."""

import asyncio
import os
import threading
import time
from importlib import import_module
from importlib.metadata import version
from types import ModuleType
from typing import Self

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import Histogram, Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from prometheus_client import CollectorRegistry

from draftwire.errors import StartupError
from draftwire.telemetry.stderr import dropped_lines

FLUSH_SECONDS = 1.0  # the longest that a dead collector delays an exit
PROTOCOLS = {"grpc": "grpc", "http/protobuf": "http"}
# The GenAI conventions' doubling ladder, carried down to a GPU's steps and up to a CPU's answers.
SECONDS = [0.01 * 2.0**power for power in range(-6, 16)]


class Telemetry:
    """Sets nothing global, so that one process can hold two. Closing it flushes it."""

    def __init__(self, role: str) -> None:
        names = {"service.name": f"draftwire-{role}", "service.version": version("draftwire")}
        resource = Resource.create(names).merge(OTELResourceDetector().detect())
        traces, metrics = _otlp("TRACES", "trace_exporter"), _otlp("METRICS", "metric_exporter")

        self.exports_traces = bool(traces)
        # A span that is not sampled costs little, and still gives the logs a trace id.
        self._traces = TracerProvider(None if traces else ALWAYS_OFF, resource, False)
        if traces:
            self._traces.add_span_processor(BatchSpanProcessor(traces.OTLPSpanExporter()))
        self.tracer = self._traces.get_tracer("draftwire")

        self.registry = CollectorRegistry()
        readers: list[MetricReader] = [
            PrometheusMetricReader(scope_info_enabled=False, registry=self.registry)
        ]
        if metrics:
            readers.append(PeriodicExportingMetricReader(metrics.OTLPMetricExporter()))
        self._metrics = MeterProvider(readers, resource, shutdown_on_exit=False)
        self.meter = self._metrics.get_meter("draftwire")
        self.meter.create_observable_counter(
            "draftwire.log_lines_dropped",
            [lambda _: [Observation(dropped_lines())]],
            description="Lines that standard error did not take.",
        )

    def durations(self, name: str, description: str) -> Histogram:
        return self.meter.create_histogram(
            name, "s", description, explicit_bucket_boundaries_advisory=SECONDS
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        providers, deadline = (self._traces, self._metrics), time.monotonic() + FLUSH_SECONDS
        flushes = [threading.Thread(target=each.shutdown, daemon=True) for each in providers]
        for flush in flushes:
            flush.start()
        for flush in flushes:
            flush.join(max(0, deadline - time.monotonic()))


def _otlp(signal: str, module: str) -> ModuleType | None:
    """The module of the signal's exporter, if it is to be exported."""

    def setting(name: str) -> str:
        own, shared = f"OTEL_EXPORTER_OTLP_{signal}_{name}", f"OTEL_EXPORTER_OTLP_{name}"
        return (os.environ.get(own) or os.environ.get(shared, "")).strip()

    exporters = os.environ.get(f"OTEL_{signal}_EXPORTER") or "otlp"
    if not setting("ENDPOINT") or "otlp" not in exporters.lower():
        return None
    if (protocol := setting("PROTOCOL") or "grpc") not in PROTOCOLS:
        raise StartupError(
            f"the OTLP protocol for {signal.lower()} must be grpc or http/protobuf, not {protocol}"
        )
    return import_module(f"opentelemetry.exporter.otlp.proto.{PROTOCOLS[protocol]}.{module}")
