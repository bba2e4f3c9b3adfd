"""Turns a request's prompt into tokens."""

from collections.abc import Collection, Sequence
from typing import Any, cast

from draftwire.errors import RequestError, first_line
from draftwire.generation import Message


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
    require_tokens("the prompt", tokens, vocab_size)
    return tokens


def require_tokens(field: str, tokens: Collection[int], vocab_size: int) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"token id {token} in {field} is outside the vocabulary of {vocab_size}"
            )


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
