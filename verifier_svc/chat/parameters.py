"""What a tool's schema says of its values, as far as formats other than JSON must know it."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from draftwire.sampling.grammar.schema import Schema, referent, subschemas

# Any other keyword is an annotation.
_CONSTRAINTS = {
    *("type", "const", "enum", "$ref", "allOf", "anyOf", "oneOf", "not", "if"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems"),
    *("contains", "unevaluatedItems", "unevaluatedProperties", "propertyNames"),
    *("properties", "required", "additionalProperties", "patternProperties"),
    *("minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
}
TYPES = ("null", "integer", "number", "boolean", "object", "array", "string")
_TYPES_OF = {
    type(None): ["null"],
    int: ["integer", "number"],
    float: ["number"],
    bool: ["boolean"],
    dict: ["object"],
    list: ["array"],
    str: ["string"],
}
ANY_STRING, NULL = {"type": "string"}, {"type": "null"}
BARE_KEY = r"[\w$@.-]+"  # one that Gemma writes without quotes


def alternatives(schema: Any, root: Schema, *, loosely: bool = False) -> list[Schema]:
    """The constraints of each way to fit it, through references, `anyOf` and lists of types.

    `loosely` goes through `oneOf` too, and so may admit more than the schema does.
    """
    found: list[Schema] = []
    stack, seen = [schema], set[int]()
    while stack:
        if id(whole := stack.pop()) in seen or whole is False:
            continue
        seen.add(id(whole))
        own = (
            {k: v for k, v in whole.items() if k in _CONSTRAINTS} if isinstance(whole, dict) else {}
        )
        match [*own.items()]:
            case [("$ref", _)] if (target := referent(own, root)) is not None:
                stack.append(target)
            case [("allOf", [only])]:
                stack.append(only)
            case [(key, [*branches])] if key == "anyOf" or (loosely and key == "oneOf"):
                stack += reversed(branches)
            case _:
                found += _by_type(own)
    return found


def _by_type(way: Schema) -> Iterator[Schema]:
    """If it lists both types and values, each type keeps its own values."""
    if not isinstance(types := way.get("type"), list):
        yield way
        return
    values = [way["const"]] if "const" in way else way.get("enum")
    for name in (each for each in TYPES if each in types):
        if not isinstance(values, list):
            yield way | {"type": name}
        elif own := [each for each in values if name in _TYPES_OF[type(each)]]:
            listed = {} if "const" in way else {"enum": own}
            yield NULL if name == "null" else way | {"type": name} | listed


def properties_of(root: Schema) -> dict[str, Any]:
    tops = (each.get("properties") for each in [root, *alternatives(root, root)])
    return next((each for each in tops if isinstance(each, dict)), {})


def listed_strings(way: Schema) -> list[str]:
    """The strings that it admits, if it lists them and admits nothing else."""
    values = [way["const"]] if "const" in way else way.get("enum")
    is_plain = len(way.keys() - {"type"}) == 1 and way.get("type", "string") == "string"
    is_strings = isinstance(values, list) and all(isinstance(each, str) for each in values)
    return values if is_plain and is_strings and values else []


def is_text(ways: list[Schema]) -> bool:
    """Whether a value needs no quotes to be understood, since it is a string or else null."""
    return all(each in (ANY_STRING, NULL) or listed_strings(each) for each in ways)


def types_of(ways: list[Schema]) -> list[str]:
    named = ["string" if listed_strings(each) else each.get("type") for each in ways]
    return [each for each in TYPES if each in named or None in named]


def plain_object(way: Schema) -> dict[str, tuple[Any, bool]] | None:
    """If it is no more than a list of properties: each one's schema, and whether it is required."""
    properties, required = way.get("properties"), way.get("required", [])
    is_plain = way.keys() <= {"type", "properties", "required", "additionalProperties"}
    if not (is_plain and isinstance(properties, dict) and isinstance(required, list)):
        return None
    if way.get("type", "object") != "object" or any(each not in [*properties] for each in required):
        return None
    return {name: (schema, name in required) for name, schema in properties.items()}


def standalone(schema: Schema, root: Schema) -> Schema:
    """A part of `root`, with all that it refers to."""
    if not any("$ref" in each for each in subschemas(schema)):
        return schema
    moved = deepcopy(schema) | {"$defs": {"root": deepcopy(root)}}
    for each in subschemas(moved):
        each.pop("$id", None)
        if isinstance(pointer := each.get("$ref"), str) and pointer.startswith("#"):
            each["$ref"] = f"#/$defs/root{pointer[1:]}"
    return moved
