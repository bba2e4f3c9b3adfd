"""The verifier's step: schedule, run the target, shape, verify, commit."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from random import Random
from typing import TYPE_CHECKING

import grpc
from torch import AcceleratorError, Tensor

from draftwire.cache.pages import Move, PageTable
from draftwire.errors import RequestError, internal_error
from draftwire.models.runner import ModelRunner
from draftwire.protocol.generation import Profile, Request, Usage
from draftwire.sampling.logits import edited, score
from draftwire.sampling.processors import Edits, Shaper
from draftwire.sampling.rules import Rules
from draftwire.sampling.tree import ROOT
from draftwire.sampling.verification import NO_TOKEN, Draw, Outcome
from verifier_svc.api.prompts import require_tokens
from verifier_svc.engine.features import FeatureStore
from verifier_svc.engine.scheduler import Batch, Scheduler
from verifier_svc.engine.sequence import Emit, Sequence
from verifier_svc.engine.steps import Step
from verifier_svc.engine.text import StopFinder, TextStream
from verifier_svc.settings import VerifierSettings
from verifier_svc.speculation.costs import Costs
from verifier_svc.speculation.drafters import DrafterPool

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
        self._features = FeatureStore(target.pool.size, target.blueprint.width)
        self._costs = Costs()
        self.drafters = DrafterPool(target, self._features, self._costs, settings)
        self.on_step: Callable[[Step], object] = lambda _: None
        self._last = Step()

    def new_sequence(
        self,
        prompt: list[int],
        request: Request,
        emit: Emit,
        sample_index: int = 0,
        grammar: "GrammarState | None" = None,
    ) -> Sequence:
        """`grammar` is the request's guide, compiled."""
        tokens, limit = list(prompt), self.target.max_context
        rules = self._rules(request, sample_index)
        sequence = Sequence(
            tokens=tokens,
            max_length=min(limit, len(prompt) + (request.max_tokens or limit)),
            request=request,
            rules=rules,
            shaper=Shaper(rules, tokens, len(prompt), grammar),
            key=self._random.getrandbits(64),
            table=PageTable(self.target.pool, request.cache_salt),
            text=TextStream(self.target.checkpoint.tokenizer, prompt, verbatim=bool(grammar)),
            stops=StopFinder(request.stop),
            emit=emit,
            usage=Usage(prompt_tokens=len(prompt)),
        )
        if received := request.resume and request.resume[sample_index]:
            require_tokens("resume", received, self.target.vocab_size)
            sequence.resume(received)
        return sequence

    def turn(self) -> float | None:
        """Steps if it can. Returns how long to wait for news, as a ModelThread takes it."""
        self.scheduler.admit()
        load = self.drafters.with_groups(self.scheduler.load())
        self.drafters.update(self.scheduler.running, load)
        if not self.scheduler.running:
            return None
        group = self.scheduler.next_group(load.groups)
        if wait := self.drafters.time_to_wait(set(group)):
            return wait
        batch = self.scheduler.next_batch(group)
        step = self._last.next(batch, self.drafters)
        self._run(step)
        self._costs.record(batch.rows, len(batch.spans), batch.context, step.end - step.start)
        self.drafters.record(load, rows=batch.rows, wait=step.start - step.idle_since)
        self.on_step(step)
        for part in step.parts:
            if part.sequence.on_step:
                part.sequence.on_step(step, part)
        self._last = Step(verified=step.verified, end=step.end)  # it holds no ended sequence
        return 0

    def _run(self, step: Step) -> None:
        batch, device = step.batch, self.target.device
        self.target.tap(self._features.layers)
        with device.timing() as forward_end:
            logits = self.target.forward(batch.spans)  # [roots and nodes, vocab]
        shaped = edited(logits, self._edits(batch, logits.shape[1]))
        trees, draws = [each.tree for each in batch.decoding], [*map(_draw, batch.decoding)]
        outcomes = device.sampler.verify(shaped, trees, draws)
        step.forwarded, step.verified = forward_end(), time.perf_counter()
        step.add_to_profiles(self._last)
        moves = []
        for sequence, outcome, root in zip(batch.decoding, outcomes, batch.roots, strict=True):
            if not sequence.ended:
                with self._failing_alone(sequence):
                    moves.append(self._commit(sequence, outcome, root, logits))
        self.target.move(moves)
        if self._features.layers:
            self._features.write(batch.spans, self.target.features())
            self._features.move(moves)
        step.end = time.perf_counter()

    def _edits(self, batch: Batch, width: int) -> dict[int, Edits]:
        """By row of the logits."""
        edits = {}
        for sequence, root in zip(batch.decoding, batch.roots, strict=True):
            if sequence.shaper.active:
                with self._failing_alone(sequence):
                    for row, path in enumerate(sequence.tree.token_paths(), root):
                        edits[row] = sequence.shaper.edits(path, width)
        return edits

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

    def _commit(
        self, sequence: Sequence, outcome: Outcome, root: int, logits: Tensor
    ) -> list[Move]:
        token = None if outcome.token == NO_TOKEN else outcome.token
        progress = sequence.commit(outcome.path, token)
        if progress.tokens:
            if (alternatives := sequence.request.logprobs) is not None:
                rows = [root + 1 + node for node in (ROOT, *outcome.path)][: len(progress.tokens)]
                scores = score(logits[rows], progress.tokens, min(alternatives, logits.shape[1]))
                progress = replace(progress, scores=tuple(scores))
            if sequence.request.profile:
                sequence.profile += Profile(accepted_by_depth=(1,) * progress.accepted)
                progress = replace(progress, profile=sequence.profile)
            sequence.emit(progress)
        moves = sequence.table.keep(sequence.last_path)
        # A failure beyond the answer's end is one that plain decoding never meets.
        if token is None and not progress.finish_reason:
            sequence.emit(_failure(sequence, logits.shape[1]))
        if token is None or progress.finish_reason:
            self.scheduler.end(sequence)
        return moves


def _draw(sequence: Sequence) -> Draw:
    rules = sequence.rules
    return Draw(rules.sampling, len(sequence.tokens), sequence.key, rules.sample_index)


def _failure(sequence: Sequence, width: int) -> RequestError:
    """Why a sequence has no next token."""
    if cause := sequence.shaper.dead_end(width):
        return RequestError(f"the answer cannot go on: {cause}")
    return RequestError(
        "the target model gave logits that are not finite", grpc.StatusCode.INTERNAL
    )
