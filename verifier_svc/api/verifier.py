"""The event loop's side of a loaded verifier: the one path that every request takes."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING

import grpc

from draftwire.errors import RequestError, internal_error
from draftwire.protocol.generation import Chunk, Logprob, ModelInfo, Request
from draftwire.sampling.settings import with_defaults
from draftwire.serving.model_thread import Mailbag, ModelThread
from verifier_svc.api.admission import Admission, Event, Inbox
from verifier_svc.api.defaults import suggested_sampling
from verifier_svc.api.preparation import Preparer
from verifier_svc.engine.prompt import Prompt
from verifier_svc.engine.sequence import Sequence, StepOutput
from verifier_svc.engine.text import piece_of
from verifier_svc.settings import VerifierSettings

if TYPE_CHECKING:
    from verifier_svc.loop import EngineLoop
    from verifier_svc.telemetry.calls import Call


class Verifier:
    def __init__(
        self,
        loop: "EngineLoop",
        thread: ModelThread,
        mailbag: Mailbag,
        admission: Admission,
        settings: VerifierSettings,
    ) -> None:
        self.engine, self.drafters, target = loop.engine, loop.drafters, loop.engine.target
        self.thread, self.admission, self.limits = thread, admission, settings.limits
        self._mailbag, self.engine.on_streamed = mailbag, mailbag.send
        checkpoint, self.tokenizer = target.checkpoint, target.checkpoint.tokenizer
        self._piece = cache(partial(piece_of, self.tokenizer))
        self._defaults = suggested_sampling(checkpoint) if settings.generation_config else None
        self.info = ModelInfo(
            name=settings.served_name,
            vocab_size=target.vocab_size,
            max_context=target.max_context,
            eos_token_ids=tuple(sorted(checkpoint.eos_tokens)),
            has_chat_template=bool(settings.chat.chat_template or self.tokenizer.chat_template),
            fingerprint=target.fingerprint,
        )
        self.preparer = Preparer(self.tokenizer, self.info, settings, admission.hold_for)

    def current_info(self) -> ModelInfo:
        return replace(self.info, drafters=len(self.drafters.connections))

    async def generate(self, call: "Call", *requests: Request) -> AsyncGenerator[Chunk]:
        """Streams the requests' samples, numbered through. Closing it frees them on both services.

        If one request is refused, none starts.
        """
        samples, scheduler = sum(each.samples for each in requests), self.engine.scheduler
        self.limits.require("samples", samples, "max_samples")
        sequences: list[Sequence] = []
        prompt_logprobs = lru_cache(1)(self._prompt_logprobs)  # a prompt's samples share them

        def end() -> None:
            for sequence in tuple(sequences):
                self.thread.call(scheduler.end, sequence)
            self.thread.call(sequences.clear)  # they and the inbox refer to each other

        inbox = Inbox(lambda paused: self.thread.call(scheduler.set_paused, sequences, paused), end)
        # An API may handle a failure itself, in the middle of a stream.
        with call.noting_failure(), _as_internal(), self.admission.admitting(inbox, samples):
            sequences += await self._prepare(requests, partial(self._mailbag.add, inbox.put))
            unfinished = sum(not each.ended for each in sequences)
            call.follow(sequences, self.thread.call)
            self.thread.call(scheduler.add, *sequences)
            try:
                while unfinished:
                    index, step = await inbox.get()
                    if isinstance(step, RequestError):
                        raise step
                    call.on_output(index, step)
                    sequence, scores = sequences[index], tuple[Logprob, ...]()
                    if sequence.scores_prompt and step.usage.steps == 1:
                        scores = await asyncio.to_thread(prompt_logprobs, sequence.prompt)
                    for chunk in self._chunks(index, sequence, step):
                        yield replace(chunk, prompt_logprobs=scores) if scores else chunk
                        scores = ()
                    unfinished -= bool(step.finish_reason)
            finally:
                end()

    async def _prepare(
        self, requests: tuple[Request, ...], send: Callable[[Event], object]
    ) -> list[Sequence]:
        if defaults := self._defaults:
            requests = (
                *(replace(e, sampling=with_defaults(e.sampling, defaults)) for e in requests),
            )
        prompts = await self.preparer.prepare(requests)

        def emit(index: int, step: StepOutput | RequestError) -> None:
            send((index, step))

        def samples() -> list[Sequence]:
            sequences: list[Sequence] = []
            for request, prompt in zip(requests, prompts, strict=True):
                for sample in range(request.samples):
                    own = partial(emit, len(sequences))
                    sequences.append(self.engine.new_sequence(prompt, request, own, sample))
            return sequences

        return await asyncio.to_thread(samples)

    def _chunks(self, index: int, sequence: Sequence, step: StepOutput) -> Iterator[Chunk]:
        """A step's accepted tokens and then the target's own, as one chunk each."""
        count = len(step.tokens)
        for start, end in ((0, step.accepted), (step.accepted, count)):
            if start == end:
                continue
            texts, reasonings, calls = zip(*step.pieces[start:end], strict=True)
            chunk = Chunk(
                text="".join(texts),
                reasoning="".join(reasonings),
                tool_calls=sum(calls, ()),
                token_ids=step.tokens[start:end],
                from_draft=end == step.accepted,
                sample_index=index,
                logprobs=tuple(
                    self._logprob(token, *score)
                    for token, score in zip(
                        step.tokens[start:], step.scores[start:end], strict=False
                    )
                ),
            )
            if end == count and step.finish_reason:
                echoed = step.usage.prompt_tokens * sequence.request.return_prompt_token_ids
                chunk = replace(
                    chunk,
                    finish_reason=step.finish_reason,
                    usage=step.usage,
                    profile=step.profile,
                    prompt_token_ids=tuple(sequence.tokens[:echoed]),
                )
            yield chunk

    def _prompt_logprobs(self, prompt: Prompt) -> tuple[Logprob, ...]:
        pairs = zip(prompt.tokens, [(0.0, []), *prompt.scores], strict=True)
        return tuple(self._logprob(token, *score) for token, score in pairs)

    def _logprob(self, token: int, logprob: float, top: list[tuple[int, float]]) -> Logprob:
        others = tuple(self._logprob(*each, []) for each in top)
        return Logprob(token_id=token, logprob=logprob, piece=self._piece(token), top=others)


def require_loaded(loaded: asyncio.Future[Verifier]) -> Verifier:
    if not loaded.done():
        raise RequestError("the model is still loading", grpc.StatusCode.UNAVAILABLE)
    return loaded.result()


@contextmanager
def _as_internal() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Exception as error:
        raise internal_error(error) from error
