"""The verifier's step: schedule, run the target, verify, commit."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from random import Random
from statistics import fmean
from typing import TYPE_CHECKING

import grpc
from torch import AcceleratorError, Tensor

from draftwire.cache.pages import PageTable
from draftwire.errors import RequestError, internal_error
from draftwire.models.runner import ModelRunner
from draftwire.protocol.generation import Profile, Request, Usage
from draftwire.sampling.logits import apply_processors, score
from draftwire.sampling.prediction import Prediction
from draftwire.sampling.processors import LogitsProcessor
from draftwire.sampling.rules import Rules
from draftwire.sampling.tree import ROOT
from draftwire.sampling.verification import NO_TOKEN, Draw, Outcome
from verifier_svc.engine.features import FeatureStore
from verifier_svc.engine.scheduler import Batch, Scheduler
from verifier_svc.engine.sequence import Emit, Sequence, Verdict
from verifier_svc.engine.steps import Step
from verifier_svc.engine.text import StopFinder, TextStream
from verifier_svc.limits import require_tokens
from verifier_svc.settings import VerifierSettings

if TYPE_CHECKING:
    from draftwire.sampling.grammar.state import GrammarState

log = logging.getLogger(__name__)


class Engine:
    """Does no I/O. Apart from `new_sequence`, it belongs to the model thread."""

    def __init__(self, target: ModelRunner, settings: VerifierSettings, random: Random) -> None:
        self.target, self._random = target, random
        self.scheduler = Scheduler(
            max_batch=settings.model.max_batch, prefill_chunk=target.prefill_chunk
        )
        self.features = FeatureStore(target.pool.size, target.width)
        self.last_step = Step()

    def new_sequence(
        self,
        prompt: list[int],
        request: Request,
        emit: Emit,
        sample_index: int = 0,
        grammar: "GrammarState | None" = None,
        prediction: tuple[int, ...] = (),
    ) -> Sequence:
        """`grammar` is the request's guide, compiled, and `prediction` its prediction's tokens."""
        tokens, limit = list(prompt), self.target.max_context
        rules = self._rules(request, sample_index)
        sequence = Sequence(
            tokens=tokens,
            max_length=min(limit, len(prompt) + (request.max_tokens or limit)),
            request=request,
            rules=rules,
            processor=LogitsProcessor(rules, tokens, len(prompt), grammar),
            key=self._random.getrandbits(64),
            table=PageTable(self.target.pool, request.cache_salt),
            text=TextStream(self.target.checkpoint.tokenizer, prompt, verbatim=bool(grammar)),
            stops=StopFinder(request.stop),
            emit=emit,
            usage=Usage(prompt_tokens=len(prompt)),
            prediction=Prediction(prediction, tokens, len(prompt)) if prediction else None,
        )
        if received := request.resume and request.resume[sample_index]:
            require_tokens("resume", received, self.target.vocab_size)
            sequence.resume(received)
        return sequence

    def step(self, group: list[Sequence]) -> list[Verdict]:
        """Runs one pass for these running sequences. One that still prefills gets no verdict."""
        batch = self.scheduler.next_batch(group)
        previous, step = self.last_step, self._start_step(batch)
        with self.target.backend.timing() as forward_end:
            logits = self.target.forward(batch.spans)  # [roots and nodes, vocab]
        outcomes = self._verify(batch, logits)
        step.forwarded, step.verified = forward_end(), time.perf_counter()
        _add_to_profiles(batch.decoding, step, previous)
        verdicts = self._commit(batch, outcomes, logits)
        step.end = time.perf_counter()
        return verdicts

    def _start_step(self, batch: Batch) -> Step:
        self.last_step = Step(
            sequences=len(batch.spans),
            rows=sum(len(span.tokens) for span in batch.spans),
            prefill_rows=batch.prefill_rows,
            context=fmean(span.committed for span in batch.spans),
            idle_since=self.last_step.end,
            start=time.perf_counter(),
        )
        return self.last_step

    def _verify(self, batch: Batch, logits: Tensor) -> list[Outcome]:
        processors = {}  # by row
        for sequence, root in zip(batch.decoding, batch.roots, strict=True):
            if sequence.processor.active:
                with self._failing_alone(sequence):
                    for row, path in enumerate(sequence.tree.token_paths(), root):
                        processors[row] = sequence.processor.for_row(path, logits.shape[1])
        trees, draws = [each.tree for each in batch.decoding], [*map(_draw, batch.decoding)]
        sampler = self.target.backend.sampler
        return sampler.verify(apply_processors(logits, processors), trees, draws)

    def _commit(self, batch: Batch, outcomes: list[Outcome], logits: Tensor) -> list[Verdict]:
        verdicts, moves = [], []
        for sequence, outcome, root in zip(batch.decoding, outcomes, batch.roots, strict=True):
            if not sequence.ended:
                with self._failing_alone(sequence):
                    verdict, ends = _emit(sequence, outcome, logits, root)
                    moves.append(self.scheduler.commit(verdict, ends=ends))
                    verdicts.append(verdict)
        self.target.move(moves)
        if self.features.layers:
            self.features.write(batch.spans, self.target.aux_states())
            self.features.move(moves)
        return verdicts

    @contextmanager
    def _failing_alone(self, sequence: Sequence) -> Iterator[None]:
        """Around the work for one sequence. A fault of the device or of a pass ends the service."""
        try:
            yield
        except (AcceleratorError, KeyboardInterrupt):
            raise
        except BaseException as error:  # a panic in the tokenizer's Rust is no Exception
            log.exception("a sequence failed")
            sequence.emit(internal_error(error))
            self.scheduler.end(sequence)

    def _rules(self, request: Request, sample_index: int) -> Rules:
        require_tokens("stop_token_ids", request.stop_token_ids, self.target.vocab_size)
        require_tokens("logit_bias", request.sampling.logit_bias, self.target.vocab_size)
        own = () if request.ignore_eos else self.target.checkpoint.eos_tokens
        ends = frozenset({*own, *request.stop_token_ids})
        if request.guide and not ends:
            cause = "ignore_eos is set" if request.ignore_eos else "this model has none"
            raise RequestError(f"a guide needs an end token, and {cause}: give stop_token_ids")
        return Rules(
            sampling=request.sampling,
            sample_index=sample_index,
            guide=request.guide,
            end_tokens=ends,
            min_tokens=request.min_tokens,
        )


def _emit(sequence: Sequence, outcome: Outcome, logits: Tensor, root: int) -> tuple[Verdict, bool]:
    """Adds the step's tokens to the answer, and sends them. Also tells whether the answer ends."""
    token, is_first = None if outcome.token == NO_TOKEN else outcome.token, not sequence.usage.steps
    output = sequence.commit(outcome.path, token)
    if output.tokens:
        if (alternatives := sequence.request.logprobs) is not None:
            rows = [root + 1 + node for node in (ROOT, *outcome.path)][: len(output.tokens)]
            scores = score(logits[rows], output.tokens, min(alternatives, logits.shape[1]))
            output = replace(output, scores=tuple(scores))
        if sequence.request.profile:
            sequence.profile += Profile(accepted_by_depth=(1,) * output.accepted)
            output = replace(output, profile=sequence.profile)
        sequence.emit(output)
    # A failure beyond the answer's end is one that plain decoding never meets.
    if token is None and not output.finish_reason:
        sequence.emit(_failure(sequence, logits.shape[1]))
    path, awaited = outcome.path[: output.accepted], bool(sequence.budget)
    verdict = Verdict(sequence, sequence.draft, path, output.tokens, is_first, awaited)
    return verdict, token is None or bool(output.finish_reason)


def _add_to_profiles(sequences: list[Sequence], step: Step, previous: Step) -> None:
    """A profile counts the rollback of the step before as wire time."""
    if asking := [each for each in sequences if each.request.profile and each.usage.steps]:
        idle = step.start - previous.verified
        drafting = min(idle, max((e.draft.seconds for e in sequences if e.draft), default=0))
        for sequence in asking:
            sequence.profile += Profile(
                draft_seconds=drafting,
                wire_seconds=idle - drafting,
                forward_seconds=step.forwarded - step.start,
                verify_seconds=step.verified - step.forwarded,
                early_steps=int(bool(sequence.draft and sequence.draft.assumed)),
            )


def _draw(sequence: Sequence) -> Draw:
    rules = sequence.rules
    return Draw(rules.sampling, len(sequence.tokens), sequence.key, rules.sample_index)


def _failure(sequence: Sequence, width: int) -> RequestError:
    """Why a sequence has no next token."""
    if cause := sequence.processor.dead_end(width):
        return RequestError(f"the answer cannot go on: {cause}")
    return RequestError(
        "the target model gave logits that are not finite", grpc.StatusCode.INTERNAL
    )
