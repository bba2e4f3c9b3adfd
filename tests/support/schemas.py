"""Nested JSON Schemas to ask a model for, and the check of an answer."""

import json
from typing import Any

import jsonschema

Schema = dict[str, Any]

TEXT, WHOLE, FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


def record(**fields: Schema) -> Schema:
    return {
        "type": "object",
        "properties": fields,
        "required": [*fields],
        "additionalProperties": False,
    }


def list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item, "minItems": 1}


TASKS: dict[str, Schema] = {
    "a person and their address": record(
        name=TEXT,
        age=WHOLE | {"minimum": 0, "maximum": 120},
        address=record(street=TEXT, city=TEXT, postcode=TEXT | {"pattern": "^[0-9]{5}$"}),
    ),
    "an order from a grocer": record(
        customer=record(name=TEXT, member=FLAG),
        items=list_of(record(product=TEXT, quantity=WHOLE, price={"type": "number"})),
        status={"enum": ["open", "paid", "shipped"]},
    ),
    "a novel": record(
        title=TEXT,
        author=record(name=TEXT, born=TEXT | {"format": "date"}),
        genres=list_of(TEXT),
        sequel={"anyOf": [{"type": "null"}, record(title=TEXT, year=WHOLE)]},
    ),
    "a weather forecast for two days": record(
        city=TEXT,
        days=list_of(record(day=TEXT, celsius=record(low=WHOLE, high=WHOLE), rain=FLAG)),
    ),
    "a small folder and its subfolders": record(
        name=TEXT, files=list_of(TEXT), folders={"type": "array", "items": {"$ref": "#"}}
    ),
}


def is_valid(schema: Schema, text: str) -> bool:
    checker = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    try:
        return checker.is_valid(json.loads(text))
    except json.JSONDecodeError:
        return False
