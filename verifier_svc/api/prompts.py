"""Turns a request's prompt and prediction into tokens."""

from collections.abc import Sequence
from typing import Any, cast

from draftwire.errors import PromptTooLongError, RequestError
from draftwire.protocol.generation import Message
from verifier_svc.chat.history import as_json
from verifier_svc.chat.template import ChatTemplate
from verifier_svc.limits import require_tokens


def encode_prompt(
    prompt: str | Sequence[Message] | Sequence[int],
    tokenizer: Any,
    *,
    vocab_size: int,
    max_context: int,
) -> list[int]:
    """As a verifier with no options does, for a request with no tools."""
    if isinstance(prompt, str):
        tokens = encode_text(prompt, tokenizer, max_context, add_special_tokens=True)
    elif prompt and isinstance(prompt[0], Message):
        text = ChatTemplate(tokenizer).render(as_json(cast(Sequence[Message], prompt)))
        tokens = encode_text(text, tokenizer, max_context, add_special_tokens=False)
    else:
        tokens = list(cast(Sequence[int], prompt))
    require_fit(tokens, vocab_size, max_context=max_context)
    return tokens


def require_fit(
    tokens: list[int], vocab_size: int, *, max_context: int, max_tokens: int | None = None
) -> None:
    most = min(max_context - 1, max_tokens or max_context)
    if not tokens:
        raise RequestError("the prompt is empty")
    if len(tokens) > most:
        limit = "--max-prompt-tokens" if most == max_tokens else f"the context of {max_context}"
        raise PromptTooLongError(f"it has at least {len(tokens)} tokens, and {limit} allows {most}")
    require_tokens("the prompt", tokens, vocab_size)


def encode_prediction(text: str, tokenizer: Any, *, vocab_size: int, most: int) -> tuple[int, ...]:
    """It cannot change the answer, so one that is too long is ignored and not refused."""
    tokens = encode_text(text, tokenizer, most, add_special_tokens=False) if text else []
    return tuple(each for each in tokens if each < vocab_size) if len(tokens) <= most else ()


def encode_text(text: str, tokenizer: Any, most: int, **options: bool) -> list[int]:
    """The text's tokens, or only those of a start that is far beyond `most` already.

    A cut may break a long token into hundreds, which the margin allows for.
    """
    enough = 2 * most + 1024
    end = 6 * enough  # characters: English has about four to a token
    while True:
        tokens: list[int] = tokenizer.encode(text[:end], verbose=False, **options)
        if end >= len(text) or len(tokens) > enough:
            return tokens
        end *= 4
