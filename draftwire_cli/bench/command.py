"""The command: which systems run, on what, and where the figures go."""

import platform
import re
from dataclasses import asdict, replace
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from drafter_svc.methods.loading import method_of
from drafter_svc.settings import Method
from draftwire import Client, DraftwireError, Request
from draftwire_cli import options
from draftwire_cli.bench.figures import Figures
from draftwire_cli.bench.openai_peer import peers_named
from draftwire_cli.bench.report import out, show
from draftwire_cli.bench.running import MOST_AT_ONCE, measure
from draftwire_cli.bench.saving import OutputOptions
from draftwire_cli.bench.systems import System, our_systems
from draftwire_cli.bench.traffic import Codec, Pace, Traffic
from draftwire_cli.groups import values_of
from draftwire_cli.launcher import Services
from draftwire_cli.prompts import pick, read_prompts
from draftwire_cli.request import read_text
from draftwire_cli.terminal import launch_with_progress


class PeerDtype(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"


def bench(
    file: Annotated[Path, Argument(help="JSON Lines, each with prompt, messages or turns.")],
    *,
    context: Context,
    per_group: Annotated[
        int | None, Option(min=1, help="Take this many prompts from each category, not all.")
    ] = None,
    group: Annotated[list[str] | None, Option(help="Take only this category. Repeatable.")] = None,
    rounds: Annotated[int, Option(min=1, help="How often each prompt is answered.")] = 3,
    concurrency: Annotated[
        list[int] | None,
        Option(min=1, max=MOST_AT_ONCE, help="Requests at once: 1. Repeat it to sweep."),
    ] = None,
    rate: Annotated[
        list[float] | None,
        Option(min=0.001, help="Send so many requests a second, at random times. Repeatable."),
    ] = None,
    conversations: Annotated[
        bool, Option("--conversations", help="Replay every turn of a line, not only its first.")
    ] = False,
    system_prompt: Annotated[
        Path | None, Option(help="A file with a system prompt to put before each prompt.")
    ] = None,
    max_tokens: Annotated[int, Option(min=2, help="The most tokens in an answer.")] = 96,
    temperature: options.Temperature = 0.0,
    filters: options.FilterOptions,
    raw: options.Raw = False,
    server: Annotated[
        list[str] | None,
        Option(help="Also time an OpenAI-compatible server, as NAME=BASE_URL. Repeatable."),
    ] = None,
    server_key: Annotated[str | None, Option(help="The API key of those servers.")] = None,
    transformers: Annotated[
        list[PeerDtype] | None,
        Option(help="Also time transformers, plain and assisted, in this dtype. Repeatable."),
    ] = None,
    output: OutputOptions,
    pair: options.PairOptions,
) -> None:
    """Measure speed and acceptance, against plain decoding and other servers.

    Here the prefix cache is off, unless --prefix-cache is given.
    """
    if raw and conversations:
        raise DraftwireError("--conversations needs the chat template, which --raw skips")
    prompts = read_prompts(file, raw=raw, conversations=conversations)
    prompts = pick(prompts, per_group, group or ())
    output.check(file, system_prompt)
    is_asked = options.is_given(context, "prefix_cache", "COMMANDLINE", "ENVIRONMENT")
    is_cached = pair.target.prefix_cache and is_asked
    pair = replace(pair, target=replace(pair.target, prefix_cache=is_cached))
    servers = peers_named(server or [], server_key, is_cached=is_cached)
    traffic = Traffic(
        prompts,
        Codec(pair.verifier().model),
        Request("", max_tokens=max_tokens, sampling=filters.sampling(temperature)),
        _system_prompt(system_prompt) if system_prompt else "",
        is_cached=is_cached,
        is_marked=is_cached and bool(servers),
    )
    paces = [*map(Pace, concurrency or ()), *(Pace(rate=each) for each in rate or ())] or [Pace(1)]
    traffic.check(file, paces)
    about: dict[str, object] = {
        "draftwire": version("draftwire"),
        "platform": platform.platform(),
        "prompts": {
            "file": file.name,
            "lines": [each.line for each in prompts],
            "raw": raw,
            "conversations": conversations,
            "system_prompt": system_prompt and system_prompt.name,
        },
        "request": {"max_tokens": max_tokens, "temperature": temperature, **asdict(filters)},
    }
    results, failures = list[Figures](), 0
    with launch_with_progress(pair) as services, Client(services.address) as client:
        about["options"] = _options(pair, services.method)
        systems = our_systems(client)
        unbatched = _transformers(pair, transformers or [])
        out.print(f"Prompts: {len(prompts)}. Tokens each: up to {max_tokens}. Rounds: {rounds}.")
        for pace in dict.fromkeys(paces):
            chosen = systems | servers | (unbatched if pace.concurrency == 1 else {})
            if (count := pace.concurrency or 0) > (batch := pair.target.max_batch):
                out.print(f"Of {count} requests, all but --max-batch ({batch}) will queue.")
            for figures in measure(chosen, traffic, [services], rounds=rounds, pace=pace):
                output.save(about, results + figures)
            show(figures, is_cached=is_cached)
            results += figures
            failures += len(chosen) - len({each.system for each in figures})
        out.print(peak_memory(services))
    if failures:
        raise DraftwireError("not every system could be measured")


def _options(pair: options.PairOptions, chosen: str) -> dict[str, object]:
    """If the drafter has chosen a method, that stands in the place of the one asked for."""
    if chosen:
        pair = replace(pair, drafting=replace(pair.drafting, method=Method(chosen)))
    groups = {"target": values_of(pair.target), "drafting": values_of(pair.drafting)}
    return vars(pair) | {"draft_model": pair.drafter().name} | groups


def _system_prompt(path: Path) -> str:
    if not (text := read_text(path).strip()):
        raise DraftwireError(f"{path} holds no text")
    return text


def _transformers(pair: options.PairOptions, dtypes: list[PeerDtype]) -> dict[str, System]:
    systems: dict[str, System] = {}
    for dtype in dtypes:
        from draftwire_cli.bench.transformers_peer import TransformersPeer

        drafter = pair.drafter()
        # transformers can be assisted only by a whole model.
        draft = drafter.model if method_of(drafter) == Method.MODEL else None
        systems |= TransformersPeer(pair.verifier().model, draft, dtype.value).systems
    return systems


def peak_memory(services: Services) -> str:
    peaks = {}
    for role, process in services.processes.items():
        status = Path(f"/proc/{process.pid}/status")
        found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
        if not found:
            return f"The {role}'s peak memory is not available."
        peaks[role] = int(found[1]) * 1024 / 1e9
    parts = ", ".join(f"{role} {peak:.2f}" for role, peak in peaks.items())
    return f"Peak resident memory, loading included: {sum(peaks.values()):.2f} GB ({parts})"
