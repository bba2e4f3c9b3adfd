"""Required calls under varied schemas: how many validate, and how they draft."""

import json

from draftwire import Client, Completion, Message, Request, Sampling, Tool, Usage
from tests.support.schemas import FLAG, TASKS, TEXT, WHOLE, Schema, is_valid, list_of, record

SCHEMAS: dict[str, Schema] = TASKS | {
    "a meeting next week": record(
        start=TEXT | {"format": "date-time"},
        minutes=WHOLE | {"minimum": 15, "maximum": 240, "multipleOf": 15},
        guests=list_of(TEXT | {"format": "email"}) | {"maxItems": 3},
    ),
    "a search for flats, with optional filters": {
        "type": "object",
        "properties": {
            "query": TEXT | {"maxLength": 60},
            "rooms": {"type": ["integer", "null"]},
            "balcony": FLAG,
            "sort": {"enum": ["price", "size", "newest"]},
        },
        "required": ["query"],
    },
    "a shape to draw": record(
        shape={
            "oneOf": [
                {"type": "object", "properties": {"kind": {"const": kind}, size: WHOLE}}
                | {"required": [size], "additionalProperties": False}
                for kind, size in (("circle", "radius"), ("square", "side"))
            ]
        },
        colour=TEXT | {"pattern": "^#[0-9a-f]{6}$"},
    ),
    "the marks of three pupils, by name": record(
        marks={"type": "object", "propertyNames": TEXT, "additionalProperties": WHOLE}
    ),
    "a Python file that prints a greeting": record(path=TEXT, code=TEXT),
}


def required_calls(client: Client, *, samples: int, max_tokens: int) -> None:
    """One request at a time, each sampled with a seed of its own."""
    answers: list[tuple[Schema, Completion]] = []
    for seed in range(samples):
        for subject, schema in SCHEMAS.items():
            request = Request(
                [Message("user", f"Make up {subject}, and save that.")],
                max_tokens=max_tokens,
                sampling=Sampling(temperature=0.8, seed=seed),
                tools=[Tool("save", f"Saves {subject}.", schema)],
                tool_choice="required",
                cache_salt=str(seed),  # so that lookup knows no earlier answer for this schema
            )
            answers.append((schema, client.generate(request)))
    ended = [(schema, each) for schema, each in answers if each.finish_reason != "length"]
    invalid = [repr(each) for schema, each in ended if not _validates(schema, each)]
    usage = sum((each.usage for _, each in answers), Usage())
    cut = len(answers) - len(ended)
    print(f"{len(ended) - len(invalid)} of {len(answers)} validate, and {cut} met max_tokens")
    print(f"{usage.completion_tokens} tokens, acceptance length {usage.acceptance_length or 0:.2f}")
    if invalid:
        raise SystemExit(json.dumps(invalid, indent=1))


def _validates(schema: Schema, answer: Completion) -> bool:
    calls = answer.tool_calls
    return bool(calls) and not answer.text and all(is_valid(schema, e.arguments) for e in calls)
