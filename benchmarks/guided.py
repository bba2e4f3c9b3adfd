"""Samples answers under nested JSON Schemas: how many finish and validate, and how they draft."""

import asyncio
import json
from typing import Any

import jsonschema
import typer

from draftwire import AsyncClient, Completion, Guide, Message, Request, Sampling, Usage
from draftwire_cli.options import PairOptions, ungrouped
from draftwire_cli.terminal import launch_with_progress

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


async def ask(address: str, samples: int, max_tokens: int) -> list[tuple[Schema, Completion]]:
    requests = [
        Request(
            [Message("user", f"Describe {subject} in JSON.")],
            max_tokens=max_tokens,
            sampling=Sampling(temperature=0.8),
            samples=samples,
            guide=Guide(json_schema=schema),
        )
        for subject, schema in TASKS.items()
    ]
    async with AsyncClient(address) as client:
        groups = await asyncio.gather(*map(client.generate_all, requests))
    pairs = zip(TASKS.values(), groups, strict=True)
    return [(schema, answer) for schema, answers in pairs for answer in answers]


def is_valid(schema: Schema, text: str) -> bool:
    checker = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    try:
        return checker.is_valid(json.loads(text))
    except json.JSONDecodeError:
        return False


def main(*, samples: int = 10, max_tokens: int = 256, pair: PairOptions) -> None:
    with launch_with_progress(pair) as services:
        answers = asyncio.run(ask(services.address, samples, max_tokens))
    finished = [(schema, each.text) for schema, each in answers if each.finish_reason == "stop"]
    invalid = [text for schema, text in finished if not is_valid(schema, text)]
    usage = sum((each.usage for _, each in answers), Usage())
    print(f"{len(finished)} of {len(answers)} finished, and {len(invalid)} of those are invalid")
    print(f"{usage.completion_tokens} tokens, acceptance length {usage.acceptance_length or 0:.2f}")
    if invalid:
        raise SystemExit(json.dumps(invalid, indent=1))


if __name__ == "__main__":
    typer.run(ungrouped(main))
