"""A client's call, from either API: its span, its metrics and its line in the log.

None of them gets text of a prompt or an answer. So a failure is known by its code, and in the log
by as much of its message as cannot quote the request.
"""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import grpc
from opentelemetry import propagate
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id

from draftwire.errors import RequestError, reason_of
from draftwire.protocol.generation import FinishReason, Request, Usage
from draftwire.telemetry.providers import Telemetry
from draftwire.telemetry.spans import Timeline, context_of, encode_traceparent
from verifier_svc.engine.sequence import Sequence, StepOutput
from verifier_svc.settings import VerifierSettings
from verifier_svc.telemetry.trails import StepCap, Trail

log = logging.getLogger(__name__)

ID_HEADER = "x-request-id"
Code = grpc.StatusCode


def log_refusal(route: str, error: RequestError) -> None:
    """For a request that did not become a `Call`."""
    fields = {"route": route, "code": error.code.name, "reason": reason_of(error)}
    log.info("request refused", extra={"fields": fields})


class Calls:
    """What all of a verifier's calls share."""

    def __init__(self, telemetry: Telemetry, settings: VerifierSettings) -> None:
        self.tracer, self.cap = telemetry.tracer, settings.max_step_spans
        self.model = settings.served_name
        self.duration = telemetry.durations("gen_ai.server.request.duration", "A whole request.")
        self.first_token = telemetry.durations(
            "gen_ai.server.time_to_first_token", "From a request's arrival to its first token."
        )
        self.per_token = telemetry.durations(
            "gen_ai.server.time_per_output_token", "A sample's mean time for each later token."
        )
        self._ended = telemetry.meter.create_counter("draftwire.requests", "", "Ended requests.")
        # A series that starts at 1 shows no increase, so an alert would miss the first failure.
        for code in Code:
            self.count(code, 0)

    def count(self, code: Code, calls: int = 1) -> None:
        self._ended.add(calls, {"model_name": self.model, "code": code.name})

    def turn_away(self, route: str, error: RequestError) -> None:
        self.count(error.code)
        log_refusal(route, error)

    @contextmanager
    def answering(self, route: str, headers: Mapping[str, Any], *, chat: bool) -> Iterator["Call"]:
        call = Call(self, route, headers, "chat" if chat else "text_completion")
        try:
            with call.noting_failure():
                yield call
        finally:
            call.end()


@dataclass
class _Sample:
    first_at: float
    last_at: float = 0.0
    usage: Usage = field(default_factory=Usage)
    finish_reason: FinishReason | None = None


class Call:
    def __init__(
        self, calls: Calls, route: str, headers: Mapping[str, Any], operation: str
    ) -> None:
        self._route = route
        self.id, self._calls, self._code = uuid.uuid4().hex, calls, Code.OK
        self._start, self._timeline = time.perf_counter(), Timeline(calls.tracer)
        self._names = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "draftwire",
            "gen_ai.request.model": calls.model,
        }
        self._span = calls.tracer.start_span(
            f"{operation} {calls.model}",
            propagate.extract(headers),
            SpanKind.SERVER,
            self._names | {"draftwire.request.id": self.id},
            start_time=self._timeline.nanoseconds(self._start),
        )
        self._samples: dict[int, _Sample] = {}
        self._prompts: dict[int, int] = {}  # their lengths, by the index of their first sample
        self._resumed: dict[int, int] = {}  # the tokens of each sample that another call made
        self._cause: dict[str, str] = {}
        self._trails: dict[Sequence, Trail] = {}
        self._cap = StepCap(calls.cap)
        self._after_steps: Callable[[Callable[[], None]], object] = lambda work: work()

    def follow(
        self, sequences: list[Sequence], between_steps: Callable[[Callable[[], None]], object]
    ) -> None:
        """Before they are queued. `between_steps` runs its argument on the model thread."""
        for index, sequence in enumerate(sequences):
            self._resumed[index] = sequence.usage.completion_tokens
            if not sequence.rules.sample_index:
                self._prompts[index] = sequence.usage.prompt_tokens
        if not self._span.is_recording():
            return
        self._span.set_attributes(_settings(sequences[0].request))
        context, self._after_steps = context_of(self._span), between_steps
        self._timeline.add("prepare", context, self._start, sequences[0].queued_at)
        for index, sequence in enumerate(sequences):
            self._trails[sequence] = trail = Trail(self._timeline, context, self._cap, index)
            sequence.on_step, sequence.traceparent = trail.stepped, encode_traceparent(context)

    def on_output(self, index: int, output: StepOutput) -> None:
        now = time.perf_counter()
        if not (sample := self._samples.get(index)):
            sample = self._samples[index] = _Sample(now)
        sample.last_at, sample.usage, sample.finish_reason = now, output.usage, output.finish_reason
        if resumed := self._resumed[index]:
            made = output.usage.completion_tokens - resumed
            sample.usage = replace(output.usage, completion_tokens=made)

    def fail(self, code: Code, cause: str = "") -> None:
        """The first failure counts. The log gets `cause`, so that must not quote the request."""
        if self._code == Code.OK:
            name = "cause" if code == Code.INTERNAL else "reason"
            self._code, self._cause = code, {name: cause} if cause else {}

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            self.fail(error.code, reason_of(error))
            raise
        except (asyncio.CancelledError, GeneratorExit):
            self.fail(Code.CANCELLED)
            raise
        except Exception as error:
            self.fail(Code.INTERNAL, type(error).__name__)
            raise

    def end(self) -> None:
        seconds, samples = time.perf_counter() - self._start, self._samples.values()
        failure = {} if self._code == Code.OK else {"error.type": self._code.name}
        self._calls.count(self._code)
        self._calls.duration.record(seconds, self._names | failure)
        if samples and not failure:
            self._record_latencies()
        usage = self._usage()
        self._log(seconds, usage)
        if self._span.is_recording():
            self._span.set_attributes(failure | self._outcome(usage))
            self._after_steps(self._end_span)

    def _usage(self) -> Usage:
        """A prompt counts once, however many samples it has."""
        firsts = [each for index, each in self._samples.items() if index in self._prompts]
        return replace(
            sum((each.usage for each in self._samples.values()), Usage()),
            prompt_tokens=sum(self._prompts.values()),
            cached_tokens=sum(each.usage.cached_tokens for each in firsts),
        )

    def _record_latencies(self) -> None:
        first = min(each.first_at for each in self._samples.values())
        self._calls.first_token.record(first - self._start, self._names)
        for each in self._samples.values():
            if later := each.usage.completion_tokens - 1:
                self._calls.per_token.record((each.last_at - each.first_at) / later, self._names)

    def _log(self, seconds: float, usage: Usage) -> None:
        fields = {
            "request_id": self.id,
            "trace_id": format_trace_id(self._span.get_span_context().trace_id),
            "route": self._route,
            "code": self._code.name,
            "seconds": round(seconds, 3),
        }
        level = logging.ERROR if self._code == Code.INTERNAL else logging.INFO
        log.log(level, "request ended", extra={"fields": fields | self._cause | vars(usage)})

    def _outcome(self, usage: Usage) -> dict[str, Any]:
        reasons = [self._samples[index].finish_reason for index in sorted(self._samples)]
        return {
            "gen_ai.response.model": self._calls.model,
            "gen_ai.response.finish_reasons": [each for each in reasons if each],
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.output_tokens": usage.completion_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            "draftwire.drafted_steps": usage.drafted_steps,
            "draftwire.accepted": usage.accepted_tokens,
        }

    def _end_span(self) -> None:
        """A step's tokens are sent before its rollback, so its spans can follow them."""
        now = time.perf_counter()
        for sequence, trail in self._trails.items():
            trail.close(sequence, now)
        self._span.set_attribute("draftwire.omitted_steps", self._cap.omitted)
        if self._code not in (Code.OK, Code.CANCELLED):
            self._span.set_status(StatusCode.ERROR, self._code.name)
        self._span.end(self._timeline.nanoseconds(now))


def _settings(request: Request) -> dict[str, Any]:
    """Stop strings are the user's text, and are left out."""
    sampling = request.sampling
    settings = {
        "max_tokens": request.max_tokens,
        "choice.count": request.samples,
        "temperature": float(sampling.temperature),
        "top_k": sampling.top_k or None,
        "top_p": float(sampling.top_p),
        "presence_penalty": float(sampling.presence_penalty),
        "frequency_penalty": float(sampling.frequency_penalty),
        # OTLP's integers are signed.
        "seed": sampling.seed if (sampling.seed or 0) < 2**63 else None,
    }
    return {f"gen_ai.request.{name}": each for name, each in settings.items() if each is not None}
