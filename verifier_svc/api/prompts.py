"""Turns a request's prompt and prediction into tokens."""

from collections.abc import Sequence
from typing import Any, cast

from draftwire.errors import RequestError, first_line
from draftwire.protocol.generation import Message
from verifier_svc.limits import require_tokens


def encode_prompt(
    prompt: str | Sequence[Message] | Sequence[int],
    tokenizer: Any,
    *,
    vocab_size: int,
    max_context: int,
    max_tokens: int | None = None,
) -> list[int]:
    most = min(max_context - 1, max_tokens or max_context)
    if isinstance(prompt, str):
        tokens = _encode(prompt, tokenizer, most, add_special_tokens=True)
    elif prompt and isinstance(prompt[0], Message):
        text = _apply_template(cast(Sequence[Message], prompt), tokenizer)
        tokens = _encode(text, tokenizer, most, add_special_tokens=False)
    else:
        tokens = list(cast(Sequence[int], prompt))
    if not tokens:
        raise RequestError("the prompt is empty")
    if len(tokens) > most:
        limit = "--max-prompt-tokens" if most == max_tokens else f"the context of {max_context}"
        raise RequestError(
            f"the prompt has at least {len(tokens)} tokens, and {limit} allows {most}"
        )
    require_tokens("the prompt", tokens, vocab_size)
    return tokens


def encode_prediction(text: str, tokenizer: Any, *, vocab_size: int, most: int) -> tuple[int, ...]:
    """It cannot change the answer, so one that is too long is ignored and not refused."""
    tokens = _encode(text, tokenizer, most, add_special_tokens=False) if text else []
    return tuple(each for each in tokens if each < vocab_size) if len(tokens) <= most else ()


def _encode(text: str, tokenizer: Any, most: int, **options: bool) -> list[int]:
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


def _apply_template(messages: Sequence[Message], tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        raise RequestError("this model has no chat template: send a plain prompt (--raw)")
    if not all(message.role for message in messages):
        raise RequestError("every message needs a role")
    fields = [vars(message) for message in messages]
    try:
        return str(
            tokenizer.apply_chat_template(fields, add_generation_prompt=True, tokenize=False)
        )
    except Exception as error:  # a template is a program, and may fail in any way
        raise RequestError(f"the chat template refused the messages: {first_line(error)}") from None
