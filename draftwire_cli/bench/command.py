"""Runs the systems in turn on each prompt, round after round."""

import re
from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from drafter_svc.loading import method_of
from drafter_svc.settings import Method
from draftwire import Client, DraftwireError, Request, RequestError
from draftwire.settings import ModelSettings
from draftwire_cli import options
from draftwire_cli.bench.prompts import Prompt, pick, read_prompts
from draftwire_cli.bench.report import Rounds, table
from draftwire_cli.bench.systems import System, draftwire_system
from draftwire_cli.launcher import Services
from draftwire_cli.terminal import console, launch_with_progress
from verifier_svc.prompts import encode_prompt

WARM_UP_TOKENS = 8


class PeerDtype(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"


def bench(
    file: Annotated[Path, Argument(help="JSON Lines, each with prompt, messages or turns.")],
    *,
    per_group: Annotated[
        int | None, Option(min=1, help="Take this many prompts from each category, not all.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="How often each prompt is answered.")] = 3,
    max_tokens: Annotated[int, Option(min=2, help="The most tokens in an answer.")] = 96,
    temperature: options.Temperature = 0.0,
    filters: options.FilterOptions,
    raw: options.Raw = False,
    transformers: Annotated[
        list[PeerDtype] | None,
        Option(help="Also time transformers, plain and assisted, in this dtype. Repeatable."),
    ] = None,
    pair: options.PairOptions,
) -> None:
    """Measure speed and acceptance length, one request at a time, against plain decoding."""
    prompts = read_prompts(file, raw=raw)
    prompts = pick(prompts, per_group) if per_group else prompts
    template = Request("", max_tokens=max_tokens, sampling=filters.sampling(temperature))
    # Each prompt is asked many times, and its prefill is to be timed every time.
    pair = replace(pair, target=replace(pair.target, prefix_cache=False))
    target, drafter = pair.target.settings(pair.model), pair.drafter()
    # transformers can be assisted only by a whole model.
    draft = drafter.model if transformers and method_of(drafter) == Method.MODEL else None
    requests = [replace(template, prompt=tokens) for tokens in _tokenize(prompts, file, target)]
    with launch_with_progress(pair) as services, Client(services.address) as client:
        systems = {"draftwire": draftwire_system(client, plain=False)}
        systems["draftwire plain"] = draftwire_system(client, plain=True)
        for dtype in transformers or ():
            from draftwire_cli.bench.peer import TransformersPeer  # imports torch

            systems |= TransformersPeer(target, draft, dtype.value).systems
        results = _measure(systems, requests, rounds)
        out = Console(markup=False, highlight=False)
        out.print(f"Prompts: {len(requests)}. Tokens each: up to {max_tokens}. Rounds: {rounds}.")
        out.print(table(results))
        out.print(_peak_memory(services))


def _tokenize(prompts: list[Prompt], file: Path, target: ModelSettings) -> Iterator[list[int]]:
    """Does as the verifier would, so that a bad line is named before any weights load."""
    from draftwire.model.checkpoint import Checkpoint  # imports torch

    checkpoint = Checkpoint(target.name, target.revision)
    for prompt in prompts:
        try:
            yield encode_prompt(
                prompt.content,
                checkpoint.tokenizer,
                vocab_size=checkpoint.config.vocab_size,
                max_context=target.max_context or checkpoint.config.max_position_embeddings,
            )
        except RequestError as error:
            raise DraftwireError(f"{file}, line {prompt.line}: {error}") from None


def _measure(systems: dict[str, System], requests: list[Request], rounds: int) -> dict[str, Rounds]:
    for system in systems.values():
        system(replace(requests[0], max_tokens=WARM_UP_TOKENS))
    results: dict[str, Rounds] = {name: [[] for _ in range(rounds)] for name in systems}
    for round_ in range(rounds):
        for index, request in enumerate(requests, 1):
            for name, system in systems.items():
                results[name][round_].append(answer := system(request))
                place = f"round {round_ + 1}/{rounds}, prompt {index}/{len(requests)}"
                rate = answer.timing.decode_rate
                console.print(f"{place}, {name}:", f"{rate:.2f} tokens/s" if rate else "one step")
    return results


def _peak_memory(services: Services) -> str:
    peaks = {}
    for role, process in services.processes.items():
        status = Path(f"/proc/{process.pid}/status")
        found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
        if not found:
            return f"The {role}'s peak memory is not available."
        peaks[role] = int(found[1]) * 1024 / 1e9
    parts = ", ".join(f"{role} {peak:.2f}" for role, peak in peaks.items())
    return f"Peak resident memory, loading included: {sum(peaks.values()):.2f} GB ({parts})"
