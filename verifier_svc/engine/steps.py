"""The record of a step: when each phase ended, and what each sequence brought to it."""

import time
from dataclasses import dataclass, field

from draftwire.protocol.generation import Profile
from draftwire.protocol.speculation import Draft
from draftwire.sampling.tree import Tree
from verifier_svc.engine.scheduler import Batch
from verifier_svc.engine.sequence import Sequence
from verifier_svc.speculation.drafters import DrafterPool, Undrafted


@dataclass(frozen=True)
class Part:
    """One sequence's, if the step reaches its root."""

    sequence: Sequence
    length: int  # before the step
    tree: Tree
    is_first: bool  # the step ends its prefill
    awaited: bool  # it had a node budget
    draft: Draft | None
    undrafted: Undrafted | None


@dataclass
class Step:
    """Times are by `time.perf_counter`."""

    batch: Batch = field(default_factory=Batch)
    parts: list[Part] = field(default_factory=list)
    idle_since: float = 0.0  # the end of the step before
    start: float = 0.0
    forwarded: float = 0.0
    verified: float = 0.0
    end: float = 0.0

    def next(self, batch: Batch, drafters: DrafterPool) -> "Step":
        """Starts the record of the step after this one."""
        seats, parts = drafters.seats(), []
        for each in batch.decoding:
            seat, is_first = seats.get(each), not each.usage.steps
            undrafted = None if is_first or each.tree else drafters.why_undrafted(each, seat)
            draft = seat.answer if seat else None
            length, awaited = len(each.tokens), bool(each.budget)
            parts.append(Part(each, length, each.tree, is_first, awaited, draft, undrafted))
        return Step(batch, parts, self.end, time.perf_counter())

    def add_to_profiles(self, last: "Step") -> None:
        """Once it is verified. A profile counts the rollback of the step before as wire time."""
        asking = [each for each in self.parts if each.sequence.request.profile]
        if not asking:
            return
        idle = self.start - last.verified
        drafting = min(idle, max((e.draft.seconds for e in self.parts if e.draft), default=0))
        for part in asking:
            if not part.is_first:
                part.sequence.profile += Profile(
                    draft_seconds=drafting,
                    wire_seconds=idle - drafting,
                    forward_seconds=self.forwarded - self.start,
                    verify_seconds=self.verified - self.forwarded,
                    early_steps=int(bool(part.draft and part.draft.assumed)),
                )
