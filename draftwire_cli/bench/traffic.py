"""What a benchmark sends, and when."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from random import Random

from draftwire import DraftwireError, Message, Request, RequestError
from draftwire.settings import ModelSettings
from draftwire_cli.bench.systems import Answer
from draftwire_cli.prompts import Prompt
from verifier_svc.api.prompts import encode_prompt

WARM_UP_TOKENS = 8
GREETING = "Hello."


@dataclass(frozen=True)
class Pace:
    """Either waves of so many requests at once, or Poisson arrivals at so many a second."""

    concurrency: int | None = None
    rate: float | None = None

    def __str__(self) -> str:
        return f"{self.rate:g} requests/s" if self.rate else f"{self.concurrency} at once"

    def starts(self, count: int, round_: int) -> list[float]:
        """A Poisson process that has this many arrivals in its time spreads them uniformly."""
        random, seconds = Random(round_), count / self.rate if self.rate else 0
        return sorted(random.uniform(0, seconds) for _ in range(count))


ONE_AT_A_TIME = Pace(1)


class Codec:
    """Tokenizes as the verifier would, so that every system gets the same token ids."""

    def __init__(self, target: ModelSettings) -> None:
        from draftwire.models.skeleton import context_of  # these import torch
        from draftwire.weights.checkpoint import Checkpoint

        checkpoint = Checkpoint(target.name, target.revision)
        self._tokenizer, config = checkpoint.tokenizer, checkpoint.config.get_text_config()
        self._vocab_size = config.vocab_size
        with checkpoint.reading():
            self._max_context = target.max_context or context_of(config)

    def encode(self, content: str | list[Message], room: int = 0) -> list[int]:
        """Fails unless the context also has `room` for so many more tokens."""
        if (context := self._max_context - room) < 2:
            raise RequestError(f"the context of {self._max_context} has no room for the prompt")
        return encode_prompt(
            content, self._tokenizer, vocab_size=self._vocab_size, max_context=context
        )

    def decode(self, output: Sequence[int] | str) -> str:
        if isinstance(output, str):
            return output
        return str(self._tokenizer.decode(output, skip_special_tokens=True))


@dataclass(frozen=True)
class Traffic:
    prompts: list[Prompt]
    codec: Codec
    template: Request
    system_prompt: str = ""
    is_cached: bool = False  # a system may reuse its work within a round
    is_marked: bool = False  # each round's prompts start differently, for peers that take no salt

    def check(self, file: Path, paces: Iterable[Pace] = ()) -> None:
        """So that what would fail is named before any weights load."""
        size, count = max((each.concurrency or 0 for each in paces), default=0), len(self.prompts)
        if self.is_cached and size > count:
            raise DraftwireError(
                f"with --prefix-cache no prompt is repeated, so --concurrency {size} needs"
                f" {size} prompts, and there are {count}"
            )
        for prompt in self.prompts:
            turns = len(prompt.follow_ups)
            try:
                content = self._content(prompt, [""] * turns, self.new_marker())
                self.codec.encode(content, turns * (self.template.max_tokens or 0))
            except RequestError as error:
                answers = ", beside its earlier answers" * bool(turns)
                raise DraftwireError(f"{file}, line {prompt.line}: {error}{answers}") from None

    def waves(self, pace: Pace) -> list[list[Prompt]]:
        """The first prompts fill the last wave up, unless a system could then remember them."""
        size, count = pace.concurrency or len(self.prompts), len(self.prompts)
        source = self.prompts if self.is_cached else [*islice(cycle(self.prompts), count + size)]
        return [source[start : start + size] for start in range(0, count, size)]

    def new_marker(self) -> str:
        return f"[{secrets.randbelow(10**8):08}]\n" if self.is_marked else ""

    def request(self, prompt: Prompt, answers: list[Answer], marker: str, salt: str) -> Request:
        """The turn that follows these answers. With the cache off, each has a salt of its own."""
        texts = [self.codec.decode(each.output) for each in answers]
        tokens = self.codec.encode(self._content(prompt, texts, marker))
        salt = salt if self.is_cached else secrets.token_hex()
        return replace(self.template, prompt=tokens, cache_salt=salt)

    def warm_up(self) -> Request:
        shortest = min((self.codec.encode(each.content) for each in self.prompts), key=len)
        salt = secrets.token_hex()
        return replace(self.template, prompt=shortest, max_tokens=WARM_UP_TOKENS, cache_salt=salt)

    def primer(self, marker: str, salt: str) -> Request | None:
        """Goes untimed before a round, so that the system prompt is cached for all of it."""
        if not (self.is_cached and self.system_prompt):
            return None
        is_raw = isinstance(self.prompts[0].content, str)
        greeting = Prompt(GREETING if is_raw else [Message("user", GREETING)], "", 0)
        return self.request(greeting, [], marker, salt)

    def _content(self, prompt: Prompt, answers: list[str], marker: str) -> str | list[Message]:
        shared = f"{self.system_prompt}\n\n" if self.system_prompt else ""
        if isinstance(prompt.content, str):
            return marker + shared + prompt.content
        first, *rest = prompt.content
        if self.system_prompt and first.role != "system":
            first, rest, shared = Message("system", self.system_prompt), [first, *rest], ""
        for answer, follow_up in zip(answers, prompt.follow_ups, strict=False):
            rest += [Message("assistant", answer), *follow_up]
        return [replace(first, content=marker + shared + first.content), *rest]
