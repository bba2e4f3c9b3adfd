"""The metrics of steps, drafts, the queue and the KV cache.

The model thread only adds to plain counts, which the SDK reads when it collects.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from opentelemetry.metrics import CallbackOptions, Observation

from draftwire.telemetry.providers import Telemetry
from verifier_svc.engine.sequence import Verdict
from verifier_svc.engine.steps import Step
from verifier_svc.speculation.drafters import Undrafted

if TYPE_CHECKING:
    from verifier_svc.loop import EngineLoop

Read = Callable[[CallbackOptions], Iterable[Observation]]

# These and the other names that vLLM also has are its own, after the prefix.
TOTALS = {
    "spec_decode_num_drafts": "Steps of one sequence that had a tree.",
    "spec_decode_num_draft_tokens": "Nodes in those trees.",
    "spec_decode_num_accepted_tokens": "Nodes that were accepted.",
    "generation_tokens": "Tokens of answers.",
    "prefix_cache_queries": "Tokens of prompts.",
    "prefix_cache_hits": "Tokens of prompts that were found in the cache.",
}


class EngineMetrics:
    def __init__(self, telemetry: Telemetry, loop: "EngineLoop", model_name: str) -> None:
        self._model = {"model_name": model_name}
        self._totals = Counter(dict.fromkeys(TOTALS, 0))
        self._by_position = Counter({0: 0})
        self._undrafted = Counter[str](dict.fromkeys(Undrafted, 0))
        self._phases = telemetry.durations("draftwire.step.duration", "A phase of a step.")
        self._queueing = telemetry.durations(
            "draftwire.queue.duration", "A sequence's wait for its first pass."
        )
        self._meter = telemetry.meter
        self._observe_totals(loop)
        self._observe_levels(loop)

    def record(self, step: Step, verdicts: list[Verdict]) -> None:
        phases = {
            "prefill" if step.prefill_rows else "forward": step.forwarded - step.start,
            "verify": step.verified - step.forwarded,
            "rollback": step.end - step.verified,
        }
        if not all(verdict.is_first for verdict in verdicts):  # or else there was nothing to do
            phases["wait"] = step.start - step.idle_since
        for phase, seconds in phases.items():
            self._phases.record(seconds, self._model | {"phase": phase})

        totals = self._totals
        for verdict in verdicts:
            sequence, accepted = verdict.sequence, len(verdict.path)
            totals["generation_tokens"] += len(verdict.tokens)
            if verdict.is_first:
                self._queueing.record(sequence.started_at - sequence.queued_at, self._model)
                totals["prefix_cache_queries"] += sequence.usage.prompt_tokens
                totals["prefix_cache_hits"] += sequence.usage.cached_tokens
            elif verdict.undrafted:
                self._undrafted[verdict.undrafted] += 1
            else:
                totals["spec_decode_num_drafts"] += 1
                totals["spec_decode_num_draft_tokens"] += len(verdict.tree)
                totals["spec_decode_num_accepted_tokens"] += accepted
                self._by_position.update(range(accepted))

    def _observe_totals(self, loop: "EngineLoop") -> None:
        def counter(name: str, description: str, read: Read) -> None:
            self._meter.create_observable_counter(f"draftwire.{name}", [read], "", description)

        def total(name: str) -> Read:
            return self._one(lambda: self._totals[name])

        for name, description in TOTALS.items():
            counter(name, description, total(name))
        counter(
            "spec_decode_num_accepted_tokens_per_pos",
            "Accepted nodes at each depth, from 0.",
            self._by("position", self._by_position.copy),
        )
        counter(
            "undrafted_steps",
            "Steps of one sequence that had no tree, apart from its first.",
            self._by("reason", self._undrafted.copy),
        )
        counter(
            "num_preemptions",
            "Times that a sequence gave its pages up.",
            self._one(lambda: loop.engine.scheduler.preemptions),
        )

    def _observe_levels(self, loop: "EngineLoop") -> None:
        scheduler, pool = loop.engine.scheduler, loop.engine.target.pool

        def gauge(name: str, description: str, read: Read) -> None:
            self._meter.create_observable_gauge(f"draftwire.{name}", [read], "", description)

        def pages() -> dict[str, int]:
            free, cached = len(pool.free), len(pool.idle)
            return {"held": pool.held, "cached": cached, "free": free}

        running, waiting, connections = (
            scheduler.running,
            scheduler.waiting,
            loop.drafters.connections,
        )
        gauge("num_requests_running", "Sequences that run.", self._one(lambda: len(running)))
        gauge("num_requests_waiting", "Sequences that wait.", self._one(lambda: len(waiting)))
        gauge("drafters", "Attached drafters.", self._one(lambda: len(connections)))
        gauge(
            "spec_decode_gain",
            "The recent speed of decoding, over an estimate of that of plain decoding.",
            self._one(lambda: loop.drafters.gain.ratio),
        )
        gauge("kv_pages", "The target's KV pages.", self._by("state", pages))

    def _one(self, read: Callable[[], float]) -> Read:
        return lambda _: [Observation(read(), self._model)]

    def _by(self, label: str, read: Callable[[], Mapping[Any, int]]) -> Read:
        return lambda _: [
            Observation(count, self._model | {label: str(key)}) for key, count in read().items()
        ]
