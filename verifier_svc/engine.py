"""The verifier's step: schedule, run the target, verify, commit."""

from collections.abc import Callable
from random import Random

import grpc

from draftwire.errors import RequestError
from draftwire.generation import Request, Usage
from draftwire.model.runner import ModelRunner
from draftwire.ops.sampling import NO_TOKEN, Draw, Outcome
from draftwire.pages import Move, PageTable
from verifier_svc.drafters import DrafterPool
from verifier_svc.scheduler import Scheduler
from verifier_svc.sequence import Progress, Sequence
from verifier_svc.settings import VerifierSettings


class Engine:
    """Does no I/O. Apart from `new_sequence`, it belongs to the model thread."""

    def __init__(self, target: ModelRunner, settings: VerifierSettings, random: Random) -> None:
        self.target, self._random = target, random
        self.scheduler = Scheduler(
            max_batch=settings.model.max_batch, prefill_chunk=target.prefill_chunk
        )
        self.drafters = DrafterPool(vocab_size=target.vocab_size, timeout=settings.draft_timeout)

    def new_sequence(
        self, prompt: list[int], request: Request, emit: Callable[[Progress | RequestError], object]
    ) -> Sequence:
        limit = self.target.max_context
        return Sequence(
            tokens=list(prompt),
            max_length=min(limit, len(prompt) + (request.max_tokens or limit)),
            sampling=request.sampling,
            eos_tokens=self.target.checkpoint.eos_tokens,
            plain=request.plain,
            key=self._random.getrandbits(64),
            table=PageTable(self.target.pool),
            emit=emit,
            usage=Usage(prompt_tokens=len(prompt)),
        )

    def turn(self) -> float | None:
        """Steps if it can. Returns how long to wait for news, as ModelThread.run describes."""
        self.scheduler.admit()
        self.drafters.update(self.scheduler.running)
        if not self.scheduler.running:
            return None
        wait = self.drafters.time_to_wait()
        if not wait:
            self.step()
        return wait

    def step(self) -> None:
        batch = self.scheduler.next_batch()
        logits = self.target.forward(batch.spans)  # [roots and nodes, vocab]
        trees = [each.tree for each in batch.decoding]
        draws = [Draw(each.sampling, len(each.tokens), each.key) for each in batch.decoding]
        outcomes = self.target.device.sampler.verify(logits, trees, draws)
        self.target.move(list(map(self._commit, batch.decoding, outcomes)))

    def _commit(self, sequence: Sequence, outcome: Outcome) -> list[Move]:
        progress = sequence.commit(outcome.path, outcome.token)
        # A failure beyond an accepted end of sequence is one that plain decoding never meets.
        failed = progress.tokens[-1] == NO_TOKEN
        if failed:
            reason = "the target model gave logits that are not finite"
            sequence.emit(RequestError(reason, grpc.StatusCode.INTERNAL))
        else:
            sequence.emit(progress)
        if failed or progress.finish_reason:
            self.scheduler.end(sequence)
            return []
        return sequence.table.keep(outcome.path)
