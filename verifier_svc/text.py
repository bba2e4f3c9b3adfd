"""Text to tokens for prompts, and tokens to text for answers."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

from draftwire.errors import RequestError, first_line
from draftwire.generation import Message

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to
CONTEXT_TOKENS = 8


def encode_prompt(
    prompt: str | Sequence[Message] | Sequence[int],
    tokenizer: Any,
    *,
    vocab_size: int,
    max_context: int,
) -> list[int]:
    tokens: list[int]
    if isinstance(prompt, str):
        tokens = tokenizer.encode(prompt, verbose=False)
    elif prompt and isinstance(prompt[0], Message):
        text = _apply_template(cast(Sequence[Message], prompt), tokenizer)
        tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    else:
        tokens = list(cast(Sequence[int], prompt))
    if not tokens:
        raise RequestError("the prompt is empty")
    if len(tokens) >= max_context:
        raise RequestError(
            f"the prompt's {len(tokens)} tokens leave no room in the context of {max_context}"
        )
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < vocab_size:
            raise RequestError(f"token id {token} is outside the vocabulary of {vocab_size}")
    return tokens


def _apply_template(messages: Sequence[Message], tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        raise RequestError("this model has no chat template: send a plain prompt (--raw)")
    if not all(message.role for message in messages):
        raise RequestError("every message needs a role")
    turns = [vars(message) for message in messages]
    try:
        return str(tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False))
    except Exception as error:  # a template is a program, and may fail in any way
        raise RequestError(f"the chat template refused the messages: {first_line(error)}") from None


class TextStream:
    """Gives an answer's text piece by piece, holding back a character until it is whole.

    A token's text can depend on those before it (a leading space, for one), so new tokens are
    decoded behind the last ones that gave text. It takes a token at a time, which makes the
    text independent of how steps happened to group them.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._shown: list[int] = []
        self._held: list[int] = []
        # The context must neither start nor end inside a character.
        for start in reversed(range(len(prompt))[-CONTEXT_TOKENS:]):
            if UNFINISHED not in self._decode(prompt[start:]):
                self._shown = list(prompt[start:])
                break

    def push(self, tokens: Iterable[int]) -> str:
        pieces = []
        for token in tokens:
            self._held.append(token)
            text = self.rest()
            if text and not text.endswith(UNFINISHED):
                pieces.append(text)
                self._shown, self._held = self._held, []
        return "".join(pieces)

    def rest(self) -> str:
        """What is held back, for the end of the answer."""
        return self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]

    def _decode(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text
