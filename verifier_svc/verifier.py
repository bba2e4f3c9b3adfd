"""The event loop's side of a loaded verifier: the one path that every request takes."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

import grpc

from draftwire.errors import RequestError
from draftwire.generation import Chunk, Logprob, ModelInfo, Request
from draftwire.grammar.compiler import GrammarCompiler
from draftwire.service import ModelThread, sender_to
from verifier_svc.prompts import encode_prompt
from verifier_svc.sequence import Progress, Sequence
from verifier_svc.text import piece_of

if TYPE_CHECKING:
    from verifier_svc.engine import Engine
    from verifier_svc.telemetry.calls import Call

News = tuple[int, Progress | RequestError]  # of the answer with that index


class Verifier:
    def __init__(self, engine: "Engine", thread: ModelThread) -> None:
        self.engine, self.thread = engine, thread
        target, self._tokenizer = engine.target, engine.target.checkpoint.tokenizer
        self._grammars = GrammarCompiler(self._tokenizer)
        self._piece = cache(partial(piece_of, self._tokenizer))
        self.info = ModelInfo(
            name=target.checkpoint.name,
            vocab_size=target.vocab_size,
            max_context=target.max_context,
            eos_token_ids=tuple(sorted(target.checkpoint.eos_tokens)),
            has_chat_template=bool(self._tokenizer.chat_template),
        )

    async def generate(self, call: "Call", *requests: Request) -> AsyncGenerator[Chunk]:
        """Streams the requests' samples, numbered through. Closing it frees them on both services.

        If one request is refused, none starts.
        """
        news: asyncio.Queue[News] = asyncio.Queue()
        sequences: list[Sequence] = []
        for request in requests:
            sequences += await self._prepare(request, len(sequences), sender_to(news))
        scheduler, unfinished = self.engine.scheduler, len(sequences)
        call.follow(sequences, self.thread.call)
        self.thread.call(scheduler.add, *sequences)
        try:
            with call.noting_failure():  # a front may handle it, in the middle of a stream
                while unfinished:
                    index, step = await news.get()
                    if isinstance(step, RequestError):
                        raise step
                    call.progressed(index, step)
                    for chunk in self._chunks(index, sequences[index], step):
                        yield chunk
                    unfinished -= bool(step.finish_reason)
        finally:
            for sequence in sequences:
                self.thread.call(scheduler.end, sequence)

    async def _prepare(
        self, request: Request, first: int, send: Callable[[News], object]
    ) -> list[Sequence]:
        guide = request.guide
        compiled = asyncio.wrap_future(self._grammars.compile(guide)) if guide else None
        grammar = await asyncio.shield(compiled) if compiled else None

        def emit(index: int, step: Progress | RequestError) -> None:
            send((first + index, step))

        def samples() -> list[Sequence]:
            limits = {"vocab_size": self.info.vocab_size, "max_context": self.info.max_context}
            prompt = encode_prompt(request.prompt, self._tokenizer, **limits)
            return [
                self.engine.new_sequence(prompt, request, partial(emit, index), index, grammar)
                for index in range(request.samples)
            ]

        return await asyncio.to_thread(samples)

    def _chunks(self, index: int, sequence: Sequence, step: Progress) -> Iterator[Chunk]:
        """A step's accepted tokens and then the target's own, as one chunk each."""
        count = len(step.tokens)
        for start, end in ((0, step.accepted), (step.accepted, count)):
            if start == end:
                continue
            chunk = Chunk(
                text="".join(step.texts[start:end]),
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

    def _logprob(self, token: int, logprob: float, top: list[tuple[int, float]]) -> Logprob:
        others = tuple(self._logprob(*each, []) for each in top)
        return Logprob(token_id=token, logprob=logprob, piece=self._piece(token), top=others)


def require_loaded(loaded: asyncio.Future[Verifier]) -> Verifier:
    if not loaded.done():
        raise RequestError("the model is still loading", grpc.StatusCode.UNAVAILABLE)
    return loaded.result()
