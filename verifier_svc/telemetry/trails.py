"""The spans under a request: each sample's queueing, prefill and steps. For the model thread."""

from dataclasses import dataclass

from opentelemetry.context import Context
from opentelemetry.util.types import AttributeValue

from draftwire.telemetry.spans import Timeline, encode_traceparent
from verifier_svc.engine.sequence import Sequence, Verdict
from verifier_svc.engine.steps import Step

SLOW = 2.0  # times the usual step
FORGETTING = 0.1  # for each step


@dataclass
class StepCap:
    """Chooses which of a request's steps get spans."""

    room: int
    omitted: int = 0
    usual: float = 0.0  # a recent mean of seconds

    def keeps(self, seconds: float) -> bool:
        usual = self.usual or seconds
        self.usual = usual + FORGETTING * (seconds - usual)
        self.room -= 1
        kept = self.room >= 0 or seconds > SLOW * usual
        self.omitted += not kept
        return kept


class Trail:
    """One sample's time, with no gaps: each span starts where the one before it ended."""

    def __init__(self, timeline: Timeline, request: Context, cap: StepCap, index: int) -> None:
        self._timeline, self._request, self._cap = timeline, request, cap
        self._sample: dict[str, AttributeValue] = {"draftwire.sample": index}
        self._since = 0.0  # the end of its last step

    def stepped(self, step: Step, verdict: Verdict) -> None:
        sequence, since, self._since = verdict.sequence, self._since, step.end
        sequence.step_traceparent = ""
        if verdict.is_first:
            self._opening(sequence, step.end)
        elif self._cap.keeps(step.end - since):
            add, load = self._timeline.add, _load(step, verdict)
            attributes = self._sample | load | _outcome(verdict)
            parent = add("step", self._request, since, step.end, attributes)
            add("wait_for_tree" if verdict.awaited else "schedule", parent, since, step.start)
            add("forward", parent, step.start, step.forwarded, load)
            add("verify", parent, step.forwarded, step.verified)
            add("rollback", parent, step.verified, step.end)
            if verdict.draft:
                sequence.step_traceparent = encode_traceparent(parent)

    def close(self, sequence: Sequence, now: float) -> None:
        if not sequence.usage.steps:
            self._opening(sequence, now)

    def _opening(self, sequence: Sequence, end: float) -> None:
        add, usage, started = self._timeline.add, sequence.usage, sequence.started_at
        add("queue", self._request, sequence.queued_at, started or end, self._sample)
        if started:
            tokens = {
                "draftwire.prompt_tokens": usage.prompt_tokens,
                "draftwire.cached_tokens": usage.cached_tokens,
            }
            add("prefill", self._request, started, end, self._sample | tokens)


def _load(step: Step, verdict: Verdict) -> dict[str, AttributeValue]:
    """What the pass carried."""
    return {
        "draftwire.tree.nodes": len(verdict.tree),
        "draftwire.batch.size": step.sequences,
        "draftwire.batch.rows": step.rows,
        "draftwire.batch.prefill_rows": step.prefill_rows,
        "draftwire.batch.context": round(step.context),
    }


def _outcome(verdict: Verdict) -> dict[str, AttributeValue]:
    attributes: dict[str, AttributeValue] = {
        "draftwire.step": verdict.sequence.usage.steps - 1,
        "draftwire.tree.depth": max(map(len, verdict.tree.token_paths())),
        "draftwire.accepted": len(verdict.path),
    }
    if verdict.undrafted:
        attributes["draftwire.undrafted"] = str(verdict.undrafted)
    return attributes
