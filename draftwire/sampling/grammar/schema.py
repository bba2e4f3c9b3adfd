"""Rewrites a client's JSON Schema into one that llguidance takes, and that admits nothing more."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any
from urllib.parse import unquote

from draftwire.errors import RequestError

Schema = dict[str, Any]

# Left free to add white space, a model may never do anything else.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Those that llguidance enforces. Any other is an annotation.
FORMATS = (
    *("date-time", "date", "time", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uuid", "uri"),
)
# Keywords that llguidance lacks, with the values at which they constrain nothing.
VACUOUS: dict[str, list[object]] = {
    "propertyNames": [True, {}, {"type": "string"}],
    "uniqueItems": [False],
    "unevaluatedItems": [True, {}],
    "unevaluatedProperties": [True, {}],
    "dependencies": [{}],
    "dependentRequired": [{}],
    "dependentSchemas": [{}],
    "not": [False],
    "properties": [None],  # as Go writes an empty one
    "required": [None],
}
# llguidance has no look-ahead. This is zod 4's pattern for an email address, and its equal.
_DOMAIN = r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]" + _DOMAIN
_PLAIN_EMAIL = r"^([A-Za-z0-9_'+-]+\.)*[A-Za-z0-9_'+-]*[A-Za-z0-9_+-]" + _DOMAIN
# Keywords that do nothing without one of some others.
PARTNERS = {
    "if": {"then", "else"},
    "then": {"if"},
    "else": {"if"},
    "minContains": {"contains"},
    "maxContains": {"contains"},
}
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINE_SCHEMAS = ("allOf", "anyOf", "oneOf")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def read_schema(text: str) -> Schema:
    try:
        root = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"json_schema cannot be read as JSON: {error}") from None
    if not isinstance(root, dict):
        raise RequestError("json_schema must be a JSON object")
    for schema in subschemas(root):
        for keyword in [each for each in schema if _is_vacuous(each, schema)]:
            del schema[keyword]
        if schema.get("not") in ({}, True):  # zod's way to admit nothing
            schema.clear()
            schema["allOf"] = [False]
        if schema.get("pattern") == _EMAIL:
            schema["pattern"] = _PLAIN_EMAIL
        _require_discriminator(schema, root)
    return _with_exact_numbers(root)


def spaced(schema: Schema) -> Schema:
    """With our white space, unless it asks for its own."""
    own = schema.get("x-guidance", {})
    return schema | {"x-guidance": SPACING | own if isinstance(own, dict) else own}


def subschemas(root: Schema) -> Iterator[Schema]:
    """Each schema in it, itself included. The value of a `const` or a `default` is none."""
    stack: list[object] = [root]
    while stack:
        if isinstance(schema := stack.pop(), list):
            stack += schema
        elif isinstance(schema, dict):
            yield schema
            stack += map(schema.get, _HOLD_SCHEMAS + _COMBINE_SCHEMAS)
            stack += chain(*(_mapping(schema.get(each)).values() for each in _NAME_SCHEMAS))


def referent(schema: Any, root: Schema) -> Any:
    """What its `$ref` points to inside `root`, or else None."""
    pointer = _mapping(schema).get("$ref")
    if not (isinstance(pointer, str) and pointer.partition("/")[0] == "#"):
        return None
    found: Any = root
    for part in unquote(pointer).split("/")[1:]:
        found = _mapping(found).get(part.replace("~1", "/").replace("~0", "~"))
    return found


def _is_vacuous(keyword: str, schema: Schema) -> bool:
    if keyword in ("default", "examples"):
        return True
    if keyword == "format":
        return isinstance(schema[keyword], str) and schema[keyword] not in FORMATS
    if keyword in PARTNERS:
        return PARTNERS[keyword].isdisjoint(schema)
    return schema[keyword] in VACUOUS.get(keyword, ())


def _require_discriminator(schema: Schema, root: Schema) -> None:
    """Objects that differ in a constant exclude each other only once that property is required."""
    branches = schema.get("oneOf")
    pairs = [(e, referent(e, root) or e) for e in branches] if isinstance(branches, list) else []
    objects = [(branch, whole) for branch, whole in pairs if _mapping(whole).get("properties")]
    if len(objects) < 2:
        return
    wholes = [whole for _, whole in objects]
    keys = [key for key in _mapping(wholes[0]["properties"]) if _tells_apart(key, wholes)]
    if keys and not any(all(key in _required(each) for each in wholes) for key in keys):
        for branch, _ in objects:
            branch["required"] = [*dict.fromkeys([*_required(branch), keys[0]])]


def _tells_apart(key: str, objects: list[Schema]) -> bool:
    properties = [_mapping(_mapping(each["properties"]).get(key)) for each in objects]
    groups = [[each["const"]] if "const" in each else each.get("enum") for each in properties]
    values = [json.dumps(value) for each in groups if isinstance(each, list) for value in each]
    return all(isinstance(each, list) for each in groups) and len({*values}) == len(values)


def _required(schema: Schema) -> list[str]:
    names = schema.get("required")
    return [each for each in names if isinstance(each, str)] if isinstance(names, list) else []


def _mapping(value: object) -> dict[str, Any]:
    """llguidance says what is wrong with a malformed schema, so here it is only passed over."""
    return value if isinstance(value, dict) else {}


def _with_exact_numbers(root: Schema) -> Schema:
    checked: Schema = json.loads(json.dumps(root), parse_int=_exact)
    return checked


def _exact(digits: str) -> int:
    if abs(number := int(digits)) > 2**53:
        raise RequestError(
            f"json_schema has {digits[:40]}, and numbers above 2**53 would be rounded"
        )
    return number
