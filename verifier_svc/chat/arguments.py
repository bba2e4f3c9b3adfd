"""The grammar of a call's arguments, in each syntax that formats have.

What a syntax has no way to enforce is written as JSON, which its parser reads too.
"""

import re
from collections.abc import Callable
from typing import Any

from draftwire.errors import RequestError
from draftwire.sampling.grammar.schema import Schema
from verifier_svc.chat.lark import Lark, either, literal
from verifier_svc.chat.parameters import (
    ANY_STRING,
    BARE_KEY,
    NULL,
    TYPES,
    alternatives,
    is_text,
    listed_strings,
    plain_object,
    standalone,
)

_QUOTE = '<|"|>'  # Gemma's
_ANY_OBJECT = {"type": "object"}
_ANY = {"type": [*TYPES]}


def _json(lark: Lark, root: Schema) -> str:
    """A model that may add keys of its own invention tends to, so it gets only those listed."""
    ways = alternatives(root, root)
    is_plain = "properties" in root and plain_object(ways[0]) is not None
    closed = {"additionalProperties": False} if is_plain else {}
    return lark.json({"type": "object"} | closed | root)


def _xml(lark: Lark, root: Schema) -> str:
    ways, end, parameters = alternatives(root, root), "\n</parameter>\n", []
    if ways in ([{}], [_ANY_OBJECT]):
        return lark.rule(f'("<parameter=" /[^>\\n]+/ ">\\n" {lark.text_until(end)})*')
    properties = plain_object({"properties": {}} | ways[0]) if len(ways) == 1 else None
    if properties is None:
        raise RequestError(
            "this model writes XML, so the schema must be a plain list of properties"
        )
    for name, (schema, is_required) in properties.items():
        if not re.fullmatch("[^>\n]+", name):
            raise RequestError(
                f"this model writes XML, which cannot name the property {name!r:.80}"
            )
        if not (ways := alternatives(schema, root)):
            continue
        lark.count(len(ways))  # many properties may refer to one long list of them
        if not is_text(ways):
            value = f"{either(lark.json(standalone(each, root)) for each in ways)} {literal(end)}"
        elif ANY_STRING in ways:
            value = lark.text_until(end)
        else:
            texts = (text for each in ways for text in (listed_strings(each) or ["null"]))
            value = either(literal(each + end) for each in texts)
        start = literal(f"<parameter={name}>\n")
        parameters.append(lark.rule(f"{start} {value}") + ("" if is_required else "?"))
    return lark.rule(" ".join(parameters) or literal(""))


class _Gemma:
    """JSON with bare keys in alphabetical order, quotes of its own, and no spaces."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark, self._root = lark, {"type": "object"} | root
        self._rules: dict[int, str] = {}  # by schema, since one may refer to itself

    def whole(self) -> str:
        return self._value(self._root)

    def _value(self, schema: Any) -> str:
        if id(schema) not in self._rules:
            self._rules[id(schema)] = name = self._lark.new_name()
            self._lark.define(name, either(map(self._way, alternatives(schema, self._root))))
        return self._rules[id(schema)]

    def _way(self, way: Schema) -> str:
        lark = self._lark
        if not way:
            return self._value(_ANY)
        if way == _ANY_OBJECT:
            member = f'/[A-Za-z0-9_$@.-]+/ ":" {self._value(_ANY)}'
            return f'"{{" ({member} ("," {member})*)? "}}"'
        if way == ANY_STRING:
            return f"{lark.markup(_QUOTE)} {lark.text_until(_QUOTE)}"
        if texts := listed_strings(way):
            return f"{lark.markup(_QUOTE)} {either(map(literal, texts))} {lark.markup(_QUOTE)}"
        if (properties := plain_object(way)) is not None:
            return f'"{{" {self._members(properties)} "}}"'
        items = way.get("items", True)
        if way | {"items": items} == {"type": "array", "items": items} and _is_schema(items):
            item = self._value(items)
            return f'"[" ({item} ("," {item})*)? "]"'
        return literal("null") if way == NULL else lark.json(standalone(way, self._root))

    def _members(self, properties: dict[str, tuple[Any, bool]]) -> str:
        """From the last one back: the members from here on, as the first, and after another."""
        first = later = literal("")
        for name in sorted(properties, key=str.lower, reverse=True):
            schema, is_required = properties[name]
            if not alternatives(schema, self._root):
                continue
            key = name if re.fullmatch(BARE_KEY, name) else literal(name)
            member = self._lark.rule(f"{literal(f'{key}:')} {self._value(schema)} {later}")
            first = member if is_required else self._lark.rule(f"{member} | {first}")
            later = self._lark.rule(f'"," {member}' + ("" if is_required else f" | {later}"))
        return first


def _is_schema(value: object) -> bool:
    return isinstance(value, dict) or value is True


SYNTAXES: dict[str, Callable[[Lark, Schema], str]] = {
    "json": _json,
    "xml": _xml,
    "gemma": lambda lark, root: _Gemma(lark, root).whole(),
}
