"""The grammar of a whole answer: its reasoning, and then its text or its tool calls."""

import re

from draftwire.errors import RequestError
from draftwire.protocol.generation import Request
from draftwire.protocol.tools import Tool, json_object
from draftwire.sampling.grammar.compiler import pattern_of
from draftwire.sampling.grammar.schema import read_schema
from draftwire.sampling.guide import Grammar, Guide
from verifier_svc.chat.arguments import SYNTAXES
from verifier_svc.chat.formats import Layout
from verifier_svc.chat.lark import Lark, either, literal, pattern
from verifier_svc.chat.reader import Phase
from verifier_svc.chat.tools import callable_tools, is_enforced, naming

_PLACEHOLDER = re.compile(r"\$(arguments|id|space)")


def needs_grammar(request: Request) -> bool:
    tools = callable_tools(request)
    is_free = request.tool_choice == "auto" and request.parallel_tool_calls
    return bool(request.guide or any(each.strict or not is_free for each in tools))


class AnswerGrammar:
    def __init__(self, lark: Lark, layout: Layout, request: Request) -> None:
        self._lark, self._layout, self._request = lark, layout, request

    def build(self, phase: Phase, *, may_reason: bool) -> Grammar:
        """`phase` is where the prompt leaves the answer."""
        lark, layout, request = self._lark, self._layout, self._request
        answer = lark.markup("" if phase is Phase.TEXT else layout.answer)
        calls, gap = self._calls(), layout.gap
        if phase is Phase.TEXT and not layout.trigger:
            if calls and request.tool_choice != "auto":
                raise RequestError("this model cannot call a tool after the text that it continues")
            calls = ""
        triggered = [f"{lark.markup(layout.trigger)} {calls}"] if calls else []
        if calls and request.tool_choice != "auto":
            ways = triggered
        elif request.guide:
            ways = [*triggered, f"{answer} {self._guided(request.guide)}"]
        elif layout.trigger:
            ways, gap = [f"{lark.text_until(layout.trigger)} {calls}", lark.text()], ""
        elif layout.answer or not calls:
            ways = [*triggered, f"{answer} {lark.text()}"]
        else:  # only its first character tells text from a call
            ways = [*triggered, r"/[^{\s](?s:.*)/"]
        reasoning = self._reasoning(phase, gap) if may_reason or phase is Phase.REASONING else ""
        return Grammar(lark.source(f"{reasoning} {either(ways)}"))

    def _reasoning(self, phase: Phase, gap: str) -> str:
        opening, closing = self._layout.reasoning
        rest = self._lark.text_until(closing + gap, keeps_delimiters=True)
        if phase is Phase.START:
            return f"({self._lark.markup(opening)} {rest})?"
        return rest if phase is Phase.REASONING else ""

    def _guided(self, guide: Guide) -> str:
        if isinstance(guide.json_schema, str):
            return self._lark.json(read_schema(guide.json_schema))
        return pattern(pattern_of(guide))

    def _calls(self) -> str:
        """All that follows the trigger."""
        layout, request, ways = self._layout, self._request, []
        for tool in callable_tools(request):
            with naming(tool):
                arguments = self._arguments(tool)
            ways += [self._spell(e.replace("$name", tool.name), arguments) for e in layout.calls]
        if not ways:
            return ""
        call = self._lark.rule(" | ".join(ways))
        is_parallel = request.parallel_tool_calls and not isinstance(request.tool_choice, Tool)
        more = f"({self._spell(layout.separator)} {call})*" * bool(is_parallel and layout.separator)
        return self._lark.rule(
            f"{self._spell(layout.opening)} {call} {more} {self._spell(layout.closing)}"
        )

    def _arguments(self, tool: Tool) -> str:
        schema = {}  # any object
        if is_enforced(tool, self._request):
            has_any = json_object("its parameters", tool.parameters)
            schema = read_schema(str(tool.parameters)) if has_any else {"properties": {}}
        try:
            return SYNTAXES[self._layout.arguments](self._lark, schema)
        except RecursionError:
            raise RequestError("its references nest too deeply") from None

    def _spell(self, text: str, arguments: str = "") -> str:
        values = {"arguments": arguments, "id": "/[A-Za-z0-9]{9}/", "space": f"{literal(' ')}?"}
        parts = enumerate(_PLACEHOLDER.split(text))
        return " ".join(values[e] if i % 2 else self._lark.markup(e) for i, e in parts if e)
