"""Spans that are made after the fact, from times that the engines took by `time.perf_counter`."""

import time

from opentelemetry.context import Context
from opentelemetry.trace import Span, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import Attributes

W3C = TraceContextTextMapPropagator()


class Timeline:
    """Reads the wall clock once, so that its spans fit together even if that clock is set."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._offset = tracer, time.time_ns() - time.perf_counter_ns()

    def nanoseconds(self, moment: float) -> int:
        return self._offset + int(moment * 1e9)

    def add(
        self, name: str, parent: Context, start: float, end: float, attributes: Attributes = None
    ) -> Context:
        """Returns the context for its children."""
        span = self._tracer.start_span(
            name, parent, attributes=attributes, start_time=self.nanoseconds(start)
        )
        span.end(self.nanoseconds(end))
        return context_of(span)


def context_of(span: Span) -> Context:
    return set_span_in_context(span, Context())


def encode_traceparent(context: Context) -> str:
    carrier: dict[str, str] = {}
    W3C.inject(carrier, context)
    return carrier.get("traceparent", "")


def decode_traceparent(traceparent: str) -> Context:
    return W3C.extract({"traceparent": traceparent}, Context())
