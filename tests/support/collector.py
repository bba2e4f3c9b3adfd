"""An OTLP receiver on loopback, which keeps what it is sent."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


@dataclass
class Inbox:
    """A servicer for either signal."""

    reply: Any
    requests: list[Any] = field(default_factory=list)

    def Export(self, request: Any, _: object) -> Any:
        self.requests.append(request)
        return self.reply


@dataclass
class Collector:
    endpoint: str
    traces: Inbox
    metrics: Inbox


@contextmanager
def collecting() -> Iterator[Collector]:
    traces = Inbox(trace_service_pb2.ExportTraceServiceResponse())
    metrics = Inbox(metrics_service_pb2.ExportMetricsServiceResponse())
    server = grpc.server(ThreadPoolExecutor(1))
    trace_stubs: Any = trace_service_pb2_grpc
    metric_stubs: Any = metrics_service_pb2_grpc
    trace_stubs.add_TraceServiceServicer_to_server(traces, server)
    metric_stubs.add_MetricsServiceServicer_to_server(metrics, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield Collector(f"http://127.0.0.1:{port}", traces, metrics)
    finally:
        server.stop(None).wait()
