"""Runs a chat template."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from draftwire.errors import RequestError, first_line
from draftwire.protocol.generation import Request
from draftwire.protocol.tools import json_object
from verifier_svc.chat.delimiters import any_of

Json = dict[str, Any]


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str | None = None) -> None:
        """`source` takes the place of the tokenizer's own template."""
        self._tokenizer, self._own = tokenizer, source
        sources = source or tokenizer.chat_template or ""
        named = sources if isinstance(sources, dict) else {"default": sources}
        self.source: str = "".join(named.values())
        self.default: str | None = named.get("default") or None

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        continues: bool = False,
    ) -> str:
        if not self.source:
            raise RequestError(
                "this model has no chat template: send a plain prompt (--raw),"
                " or start the verifier with --chat-template"
            )
        if not all(message["role"] for message in messages):
            raise RequestError("every message needs a role")
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=self._own,
                add_generation_prompt=not continues,
                continue_final_message=continues,
                tokenize=False,
                **variables or {},
            )
        except Exception as error:  # a template is a program, and may fail in any way
            cause = first_line(error)[:400]
            raise RequestError(f"the chat template refused the messages: {cause}") from None
        return text

    def variables(self, request: Request) -> Json:
        given = json_object("chat_template_kwargs", request.chat_template_kwargs)
        if taken := sorted(given.keys() & self._reserved):
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]}")
        if effort := request.reasoning_effort:
            return {"reasoning_effort": effort, "enable_thinking": effort != "none"} | given
        return given

    @cached_property
    def _reserved(self) -> set[str]:
        """Arguments of transformers' own, through which a client could send a template to run."""
        names = {*inspect.signature(self._tokenizer.apply_chat_template).parameters}
        return names - {"documents"} | {"self", "messages", "conversations"}


class Sanitizer:
    """Marks the control tokens in a client's text, so that the tokenizer keeps them text."""

    def __init__(self, control_tokens: Sequence[str]) -> None:
        from transformers.utils.chat_template_utils import mark_control_tokens  # slow to import

        self._tokens, self._mark = any_of(control_tokens), mark_control_tokens
        self._markers: str = mark_control_tokens("", re.compile(""))

    def mark(self, value: Any) -> Any:
        """Keys too, since a schema's are the client's own."""
        if isinstance(value, dict):
            return {self.mark(key): self.mark(each) for key, each in value.items()}
        if isinstance(value, list):
            return [*map(self.mark, value)]
        return self._mark(value, self._tokens)

    def restore(self, prompt: str) -> str:
        """A template that prints an object as Python or JSON does may have escaped the markers."""
        for marker in self._markers:
            for escape in (ascii(marker), json.dumps(marker)):
                prompt = prompt.replace(escape[1:-1], marker)
        return prompt
