"""One answer's state inside the verifier."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from draftwire.cache.pages import PageTable
from draftwire.errors import RequestError
from draftwire.protocol.generation import FinishReason, Profile, Request, Usage
from draftwire.protocol.speculation import Draft
from draftwire.sampling.prediction import Prediction
from draftwire.sampling.processors import LogitsProcessor, Score
from draftwire.sampling.rules import Rules
from draftwire.sampling.tree import Tree
from verifier_svc.engine.prompt import Prompt
from verifier_svc.engine.steps import Step
from verifier_svc.engine.text import Piece, Reader, StopFinder


@dataclass(frozen=True)
class StepOutput:
    """The tokens that one step committed. The first `accepted` came from the draft."""

    tokens: tuple[int, ...]
    pieces: tuple[Piece, ...]  # one for each token
    accepted: int
    finish_reason: FinishReason | None
    usage: Usage
    scores: tuple[Score, ...] = ()
    profile: Profile | None = None


class Commit(NamedTuple):
    """What a step added to an answer. Its text can wait, unless a stop string may end that."""

    tokens: tuple[int, ...]
    accepted: int
    finish_reason: FinishReason | None
    pieces: tuple[Piece, ...] | None
    scores: tuple[Score, ...] = ()


Emit = Callable[[StepOutput | RequestError], object]

NO_TREE = Tree()


class SequenceStatus(Enum):
    WAITING = auto()  # in line, new or preempted
    RUNNING = auto()
    PARKED = auto()  # its client is not reading, so it has no pages and no place in line
    ENDED = auto()


class Verdict(NamedTuple):
    """What a step decided for one sequence."""

    sequence: "Sequence"
    draft: Draft | None  # what it verified
    path: tuple[int, ...]  # the accepted nodes
    tokens: tuple[int, ...]  # all that it committed: theirs, and then the target's own
    is_first: bool  # the step ended its prefill
    awaited: bool  # it had a node budget
    undrafted: str | None = None  # why it had no tree

    @property
    def tree(self) -> Tree:
        return self.draft.tree if self.draft else NO_TREE


@dataclass(eq=False)
class Sequence:
    """`tokens` is committed and `draft` is tentative, so rollback drops the draft.

    Once it is queued, only the scheduler changes its status, pages, budget and draft.
    """

    tokens: list[int]
    max_length: int
    request: Request
    prompt: Prompt
    rules: Rules
    processor: LogitsProcessor
    key: int  # the randomness of an unseeded request, which no drafter may learn
    table: PageTable
    reader: Reader
    stops: StopFinder
    emit: Emit
    usage: Usage
    prediction: Prediction | None = None
    scores_prompt: bool = False  # its client is owed the prompt's logprobs
    status: SequenceStatus = SequenceStatus.WAITING
    draft: Draft | None = None
    budget: int = 0  # above 0 from when a tree is asked for until its step
    profile: Profile = field(default_factory=Profile)  # kept only if the request asks
    call: object = field(default_factory=object)  # the same for all of a call's samples
    overtaken: int = 0  # times, while it waited for pages
    passed_over: bool = False  # another call went first in the last chunk of prefill
    preempted: bool = False  # ever
    paused: bool = False  # its client is not reading
    queued_at: float = field(default_factory=time.perf_counter)
    started_at: float = 0.0  # when its first pass was made up
    on_step: Callable[[Step, Verdict], object] | None = None  # this and the rest, if it is traced
    traceparent: str = ""  # of its request's span
    step_traceparent: str = ""  # of its last step's, if that had a draft and was kept

    @property
    def ended(self) -> bool:
        return self.status is SequenceStatus.ENDED

    @property
    def tree(self) -> Tree:
        return self.draft.tree if self.draft else NO_TREE

    @property
    def pending(self) -> int:
        """How many committed tokens have no KV yet: the root, or the rest of a prefill."""
        return len(self.tokens) - self.table.length

    @property
    def useful_nodes(self) -> int:
        """The longest path that could still be used: every step adds a token of its own."""
        return self.max_length - len(self.tokens) - 1

    @property
    def unscored(self) -> int:
        """How many rows of its prompt must still give logits."""
        return self.scores_prompt and len(self.prompt.tokens) - 1 - self.prompt.scored

    def resume(self, tokens: Iterable[int]) -> None:
        """Goes over the tokens that its client has, and so holds back the text that was held then.

        If they finish the answer, it has ended.
        """
        for token in tokens:
            if self.ended:
                raise RequestError("the tokens in resume go on past the end of their answer")
            if self._read(token, self._append(token))[1]:
                self.status = SequenceStatus.ENDED  # before any scheduler has seen it
        if self.prediction:
            self.prediction.catch_up()  # here, and not on the model thread
        count = len(self.tokens) - self.usage.prompt_tokens
        self.usage = replace(self.usage, completion_tokens=count)

    def reuse_prefix(self) -> None:
        """Takes what the cache has. After a preemption, that is its own work and is not counted."""
        counted = self.usage.cached_tokens if self.table.length else 0
        known = self.tokens[: self.prompt.scored + 1] if self.unscored else self.tokens
        cached = min(counted + self.table.reuse(known), self.usage.prompt_tokens)
        if not self.preempted and cached != self.usage.cached_tokens:
            self.usage = replace(self.usage, cached_tokens=cached)

    def commit(self, path: tuple[int, ...], token: int | None) -> Commit:
        """Appends the accepted path and the target's token, if any, until the answer ends."""
        nodes, usage, start = self.tree.tokens, self.usage, len(self.tokens)
        pieces: list[Piece] = []
        reason: FinishReason | None = None
        for each in (*[nodes[node] for node in path], token):
            if reason or each is None:
                break
            reason = self._append(each)
            if self.request.stop:
                piece, reason = self._read(each, reason)
                pieces.append(piece)
        tokens = tuple(self.tokens[start:])
        accepted = min(len(path), len(tokens))
        self.usage = Usage(
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens + len(tokens),
            steps=usage.steps + 1,
            draft_tokens=usage.draft_tokens + len(nodes),
            accepted_tokens=usage.accepted_tokens + accepted,
            drafted_steps=usage.drafted_steps + bool(nodes),
        )
        if self.request.profile:
            self.profile += Profile(accepted_by_depth=(1,) * accepted)
        if self.prediction:
            met = self.prediction.accepted()
            missed = len(self.prediction.predicted) - met
            self.usage = replace(
                self.usage, accepted_prediction_tokens=met, rejected_prediction_tokens=missed
            )
        return Commit(tokens, accepted, reason, tuple(pieces) if self.request.stop else None)

    def output(self, commit: Commit) -> StepOutput:
        """For its last commit."""
        tokens, accepted, reason, pieces, scores = commit
        if pieces is None:
            first = [self.reader.read(each, is_last=False) for each in tokens[:-1]]
            pieces = (*first, self._piece(tokens[-1], reason))
        usage, profile = self.usage, self.profile if self.request.profile else None
        if self.reader.reasoning_tokens:
            usage = replace(usage, reasoning_tokens=self.reader.reasoning_tokens)
        if reason == "stop" and self.reader.has_calls:
            reason = "tool_calls"
        return StepOutput(tokens, pieces, accepted, reason, usage, scores, profile)

    def _append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if token in self.rules.end_tokens:
            return "stop"
        return "length" if len(self.tokens) == self.max_length else None

    def _read(self, token: int, reason: FinishReason | None) -> tuple[Piece, FinishReason | None]:
        """What the last token lets through, and the finish reason given stop strings."""
        counts = len(self.tokens) - self.usage.prompt_tokens > self.rules.min_tokens
        piece = self._piece(token, reason)
        text = self.stops.push(piece.text, counts=counts)
        reason = "stop" if self.stops.found else reason
        return piece._replace(text=text + self.stops.held if reason else text), reason

    def _piece(self, token: int, reason: FinishReason | None) -> Piece:
        return self.reader.read(None if reason == "stop" else token, is_last=bool(reason))
