"""Turns a conversation into its prompt, the grammar of its answer, and a reader of that."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

from draftwire.errors import RequestError, StartupError
from draftwire.protocol.generation import Message, Request
from draftwire.sampling.guide import Grammar, Guide
from verifier_svc.chat.calls import CALLS, CallParser
from verifier_svc.chat.delimiters import Delimiters
from verifier_svc.chat.dialect import Dialect, find_dialects
from verifier_svc.chat.formats import load_format
from verifier_svc.chat.grammar import AnswerGrammar, needs_grammar
from verifier_svc.chat.history import as_json, for_dialect
from verifier_svc.chat.lark import Lark
from verifier_svc.chat.reader import Regions, ResponseReader
from verifier_svc.chat.template import ChatTemplate, Json, Sanitizer
from verifier_svc.chat.tools import callable_tools, described_tools
from verifier_svc.engine.text import Reader, TextStream
from verifier_svc.limits import Limits
from verifier_svc.settings import ChatSettings


class Turn(NamedTuple):
    """The assistant's next."""

    prompt: str
    guide: Guide | Grammar | None
    reader: Callable[[TextStream], Reader]


class _Way:
    """A dialect, with the response template that reads its answers."""

    def __init__(self, tokenizer: Any, dialect: Dialect, template: Json, *more: object) -> None:
        self.dialect, self.template = dialect, template
        self.delimiters = Delimiters(tokenizer, [template, *more])
        self.regions = {
            each: Regions(template, self.delimiters, with_calls=each) for each in (False, True)
        }


class Chat:
    """Any thread may use it."""

    def __init__(self, tokenizer: Any, settings: ChatSettings, limits: Limits) -> None:
        self._tokenizer, self._settings, self._limits = tokenizer, settings, limits
        self.template = ChatTemplate(tokenizer, settings.template_source())
        if settings.chat_template:
            try:
                self.template.render([{"role": "user", "content": "Hello"}])
            except RequestError as error:
                raise StartupError(f"--chat-template {settings.chat_template}: {error}") from None
        self.dialect, own = find_dialects(self.template, settings.tool_format)
        known = load_format(self.dialect.format)
        self._layout = known.layout
        self._known = _Way(tokenizer, self.dialect, known.template, vars(known.layout))
        # The checkpoint's own response template has no layout, so it serves only free answers.
        self._own: _Way | None = None
        if own and CALLS in (given := tokenizer.response_template or {}).get("fields", ()):
            with suppress(ValueError, AttributeError):  # it is of a later version, say
                self._own = _Way(tokenizer, own, given)
        opening = "".join(self._layout.reasoning[:1])
        self._may_reason = bool(opening) and (
            opening in self.template.source or self._known.delimiters.split(opening) != [opening]
        )
        by_default = getattr(tokenizer, "sanitize_control_tokens", False)
        self.sanitizes: bool = settings.sanitize_control_tokens or by_default
        self._sanitizer = Sanitizer(self._control_tokens()) if self.sanitizes else None

    def prepare(self, request: Request) -> Turn:
        is_guided = needs_grammar(request)
        way = self._own if self._own and not is_guided else self._known
        prompt, tools = self._prompt(request, way.dialect), callable_tools(request)
        if not (request.tools or request.reasoning_effort or self._settings.split_reasoning):
            return Turn(prompt, request.guide, Reader)
        begun = cast(Message, request.prompt[-1]).content * request.continue_final_message
        cut = prompt.rfind(begun.strip()) if begun.strip() in prompt else len(prompt)
        reader = partial(
            ResponseReader,
            regions=way.regions[bool(tools)],
            calls=CallParser(way.template, request) if tools else None,
            prompt=(prompt[:cut], prompt[cut:]),
            gap=self._layout.gap if request.guide else None,
        )
        if not is_guided:
            return Turn(prompt, None, reader)
        start = reader(TextStream(self._tokenizer, []))
        if start.is_in_call:
            raise RequestError("a message that ends inside a call cannot go on under a grammar")
        grammar = AnswerGrammar(Lark(way.delimiters, self._limits), self._layout, request)
        return Turn(prompt, grammar.build(start.phase, may_reason=self._may_reason), reader)

    def _prompt(self, request: Request, dialect: Dialect) -> str:
        messages = as_json(cast(Sequence[Message], request.prompt))
        tools, variables = described_tools(request), self.template.variables(request)
        tools = [] if request.tool_choice == "none" else tools
        try:
            if self._sanitizer:
                messages, tools, variables = self._sanitizer.mark([messages, tools, variables])
            if request.tools or any("tool_calls" in each for each in messages):
                messages = for_dialect(messages, tools, dialect)
        except RecursionError:
            raise RequestError("the JSON in the request nests too deeply") from None
        prompt = self.template.render(
            messages,
            tools if dialect.shows_tools else (),
            variables,
            continues=request.continue_final_message,
        )
        return self._sanitizer.restore(prompt) if self._sanitizer else prompt

    def _control_tokens(self) -> list[str]:
        known = {*self._known.delimiters.tokens, "<tool_response>", "</tool_response>"}
        return [
            each.content
            for each in self._tokenizer.added_tokens_decoder.values()
            if each.special
            or each.content in known
            or (each.content.strip() and each.content in self.template.source)
        ]
