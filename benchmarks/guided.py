"""Samples answers under nested JSON Schemas: how many finish and validate, and how they draft."""

import asyncio
import json

import typer

from draftwire import AsyncClient, Completion, Guide, Message, Request, Sampling, Usage
from draftwire_cli.groups import ungrouped
from draftwire_cli.options import PairOptions
from draftwire_cli.terminal import launch_with_progress
from tests.support.schemas import TASKS, Schema, is_valid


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
