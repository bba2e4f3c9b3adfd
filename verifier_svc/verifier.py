"""The event loop's side of a loaded verifier: the one path that every request takes."""

import asyncio
from collections.abc import AsyncGenerator, Iterator

from draftwire.errors import RequestError
from draftwire.generation import Chunk, Request
from draftwire.service import ModelThread, sender_to
from verifier_svc.engine import Engine
from verifier_svc.sequence import Progress
from verifier_svc.text import TextStream, encode_prompt


class Verifier:
    def __init__(self, engine: Engine, thread: ModelThread) -> None:
        self.engine, self.thread = engine, thread

    async def generate(self, request: Request) -> AsyncGenerator[Chunk]:
        """Streams an answer. Closing the generator frees the sequence on both services."""
        target, scheduler = self.engine.target, self.engine.scheduler
        prompt = await asyncio.to_thread(
            encode_prompt,
            request.prompt,
            target.checkpoint.tokenizer,
            vocab_size=target.vocab_size,
            max_context=target.max_context,
        )
        text = TextStream(target.checkpoint.tokenizer, prompt)
        echo = tuple(prompt) if request.return_prompt_token_ids else ()
        steps: asyncio.Queue[Progress | RequestError] = asyncio.Queue()
        sequence = self.engine.new_sequence(prompt, request, sender_to(steps))
        self.thread.call(scheduler.add, sequence)
        try:
            while isinstance(step := await steps.get(), Progress):
                for chunk in _chunks(step, text, echo):
                    yield chunk
                if step.finish_reason:
                    return
            raise step
        finally:
            self.thread.call(scheduler.end, sequence)


def _chunks(step: Progress, text: TextStream, prompt: tuple[int, ...]) -> Iterator[Chunk]:
    """A step's accepted tokens and then the target's own, as one chunk each."""
    tokens, from_draft = step.tokens, step.accepted == len(step.tokens)
    if step.accepted and not from_draft:
        accepted, tokens = tokens[: step.accepted], tokens[step.accepted :]
        yield Chunk(text=text.push(accepted), token_ids=accepted, from_draft=True)
    if step.finish_reason is None:
        yield Chunk(text=text.push(tokens), token_ids=tokens)
        return
    spoken = tokens[:-1] if step.finish_reason == "stop" else tokens
    yield Chunk(
        text=text.push(spoken) + text.rest(),
        token_ids=tokens,
        from_draft=from_draft,
        finish_reason=step.finish_reason,
        usage=step.usage,
        prompt_token_ids=prompt,
    )
