"""Reads tool calls from their whole text, with transformers' parser."""

import json
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import regex
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from draftwire.protocol.tools import Tool, ToolCall, json_object
from verifier_svc.chat.parameters import alternatives, is_text, types_of
from verifier_svc.chat.template import Json

CALLS = "tool_calls"  # the field of a response template
# Goes inside the text of a delimiter that is not meant as one. Unicode keeps it for such uses.
BREAK = "\ufdd2"


class CallParser:
    def __init__(self, template: Json, tools: Sequence[Tool]) -> None:
        field = load_response_template(template).fields[CALLS]
        self._tags = field.content_args.get("tag_pattern")
        self.is_json = field.content == "json"
        self.has_json_strings = self.is_json and "string_delims" not in field.content_args
        # The text is one call, so only its last characters can close it.
        own = {key: value for key, value in template["fields"][CALLS].items() if key != "close"}
        if field.close_re:
            own["close_pattern"] = rf"(?:{field.close_re.pattern})\Z"
        self._template = load_response_template({"start_anchor": BREAK, "fields": {CALLS: own}})
        self._ways = {tool.name: _ways_of(tool) for tool in tools}
        # Where a value has no quotes, its type comes from the schema.
        self._typed: list[Any] = [
            {"name": name, "parameters": {"properties": _types(ways)}}
            for name, ways in self._ways.items()
            if not self.is_json
        ]

    def parse(self, opening: str, body: str, closing: str) -> list[ToolCall]:
        """None at all, unless the whole text is well-formed calls of the request's tools."""
        # Only JSON shows by itself that it was not cut short.
        if not (closing or self.is_json):
            return []
        if self._tags and regex.sub(self._tags, "", body, flags=regex.DOTALL).strip():
            return []
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            text = opening + body + closing
            found = parse_response(text, self._template, prefix="", tools=self._typed)[CALLS]
            return [self._call(each.get("function", each)) for each in _flattened(found)]
        return []

    def _call(self, function: Json) -> ToolCall:
        name = function["name"]
        ways, given = self._ways[name], function.get("arguments", function.get("parameters", {}))
        arguments: Any = json.loads(given) if isinstance(given, str) else given
        for key, value in arguments.items():
            # A grammar writes a string as JSON if it has a pattern, a format or a length.
            if self._tags and isinstance(value, str) and not is_text(ways.get(key, [])):
                with suppress(ValueError):
                    arguments[key] = json.loads(value) if value.startswith('"') else value
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False).replace(BREAK, "")
        text.encode()  # an escape may be half a character
        return ToolCall(id=f"call_{secrets.token_hex(12)}", name=name, arguments=text)


def _ways_of(tool: Tool) -> dict[str, list[Json]]:
    root = json_object("its parameters", tool.parameters)
    tops = (each.get("properties") for each in [root, *alternatives(root, root)])
    properties = next((each for each in tops if isinstance(each, dict)), {})
    return {name: alternatives(schema, root) for name, schema in properties.items()}


def _types(ways: dict[str, list[Json]]) -> Json:
    return {name: {"type": types_of(each)} for name, each in ways.items()}


def _flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for each in value:
            yield from _flattened(each)
    else:
        yield value
