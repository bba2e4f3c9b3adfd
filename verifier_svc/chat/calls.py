"""Reads tool calls from their whole text, with transformers' parser."""

import json
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import regex
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from draftwire.protocol.generation import Request
from draftwire.protocol.tools import ToolCall, json_object
from verifier_svc.chat.parameters import (
    BARE_KEY,
    alternatives,
    is_text,
    listed_strings,
    properties_of,
    types_of,
)
from verifier_svc.chat.template import Json
from verifier_svc.chat.tools import callable_tools, is_enforced

CALLS = "tool_calls"  # the field of a response template
# Goes inside the text of a delimiter that is not meant as one. Unicode keeps it for such uses.
BREAK = "\ufdd2"
# Under a grammar, an XML value ends only where this tag has a line to itself.
_QUOTED_TAG = regex.compile(r"(?<=(?<!\n)</parameter)(?=>)|(?<=</parameter)(?=>(?!\n))")
# Outside its strings, Gemma's template writes keys and None that transformers' parser refuses.
_GEMMA_WORD = regex.compile(
    r'(?s)(?:<\|"\|>.*?<\|"\|>|"(?:\\.|[^"\\])*+")(*SKIP)(*FAIL)'
    rf"|(?<=[{{,])(?P<key>{BARE_KEY})(?=:)|\bNone\b"
)


class CallParser:
    def __init__(self, template: Json, request: Request) -> None:
        field = load_response_template(template).fields[CALLS]
        self._tags = field.content_args.get("tag_pattern")
        self._has_bare_keys = field.content_args.get("unquoted_keys", False)
        self._is_json = field.content == "json"
        self.has_json_strings = self._is_json and "string_delims" not in field.content_args
        # The text is one call, so only its last characters can close it.
        own = {key: value for key, value in template["fields"][CALLS].items() if key != "close"}
        if field.close_re:
            own["close_pattern"] = rf"(?:{field.close_re.pattern})\Z"
        self._template = load_response_template({"start_anchor": BREAK, "fields": {CALLS: own}})
        self._request, self._tools = request, {e.name: e for e in callable_tools(request)}

    def parse(self, opening: str, body: str, closing: str) -> list[ToolCall]:
        """None at all, unless the whole text is well-formed calls of the request's tools."""
        # Only JSON shows by itself that it was not cut short.
        if not (closing or self._is_json):
            return []
        if self._tags and regex.sub(self._tags, "", body, flags=regex.DOTALL).strip():
            return []
        if self._has_bare_keys:
            body = _GEMMA_WORD.sub(lambda each: json.dumps(each["key"]), body)
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            found = self._read(text := opening + body + closing)
            if not self._is_json:
                found = [(e, self._typed(text, index, e)) for index, (e, _) in enumerate(found)]
            return [_call(*each) for each in found]
        return []

    def _read(self, text: str, *typed: Any) -> list[tuple[str, Json]]:
        """Each call's name and arguments."""
        found = parse_response(text, self._template, prefix="", tools=[*typed])[CALLS]
        functions = (each.get("function", each) for each in _flattened(found))
        return [(self._tools[each["name"]].name, _arguments(each)) for each in functions]

    def _typed(self, text: str, index: int, name: str) -> Json:
        """Where a value has no quotes, its type comes from the schema."""
        tool = self._tools[name]
        root = json_object("its parameters", tool.parameters)
        if has_grammar := is_enforced(tool, self._request):
            text = _QUOTED_TAG.sub(BREAK, text)
        written, properties = self._read(text)[index][1], properties_of(root)
        known = written.keys() & properties.keys()
        ways = {key: alternatives(properties[key], root, loosely=not has_grammar) for key in known}
        types = {key: {"type": types_of(each)} for key, each in ways.items()}
        arguments = self._read(text, {"name": name, "parameters": {"properties": types}})[index][1]
        for key, own in ways.items():
            if has_grammar and not is_text(own):  # then the grammar wrote it as JSON
                arguments[key] = json.loads(written[key])
            elif any(written[key] in listed_strings(each) for each in own):
                arguments[key] = written[key]
        return arguments


def _arguments(function: Json) -> Json:
    """They may be missing only if nothing stands in their place."""
    if function.keys() <= {"name", "id", "type"}:
        return {}
    given = function["arguments" if "arguments" in function else "parameters"]
    return {**(json.loads(given) if isinstance(given, str) else given)}


def _call(name: str, arguments: Json) -> ToolCall:
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False).replace(BREAK, "")
    text.encode()  # an escape may be half a character
    return ToolCall(id=f"call_{secrets.token_hex(12)}", name=name, arguments=text)


def _flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for each in value:
            yield from _flattened(each)
    else:
        yield value
