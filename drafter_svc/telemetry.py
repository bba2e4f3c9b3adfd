"""The drafter's spans and metrics."""

from opentelemetry.metrics import Observation

from drafter_svc.engine.engine import Engine
from drafter_svc.work import Observer, Work
from draftwire.telemetry.providers import Telemetry
from draftwire.telemetry.spans import Timeline, decode_traceparent


class TelemetryObserver(Observer):
    def __init__(self, telemetry: Telemetry, engine: Engine) -> None:
        self._tracer = telemetry.tracer
        self._durations = telemetry.durations(
            "draftwire.drafter.work.duration", "A piece of a drafter's work."
        )
        telemetry.meter.create_observable_gauge(
            "draftwire.drafter.sequences",
            [lambda _: [Observation(engine.open_sequences())]],
            description="The sequences that are open on a drafter.",
        )
        telemetry.meter.create_observable_gauge(
            "draftwire.drafter.held_pages",
            [lambda _: [Observation(engine.drafter.held_pages())]],
            description="The KV pages that those sequences hold.",
        )

    def worked(self, work: Work) -> None:
        self._durations.record(work.end - work.start, {"phase": work.phase})

    def trace(self, work: Work, traceparent: str) -> None:
        name, attributes = "draft_prefill", None
        if work.phase != "prefill":
            name = "draft"
            attributes = {
                "draftwire.batch.size": work.sequences,
                "draftwire.ahead": work.phase == "ahead",
            }
        parent = decode_traceparent(traceparent)
        Timeline(self._tracer).add(name, parent, work.start, work.end, attributes)
