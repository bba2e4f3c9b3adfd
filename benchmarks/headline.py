"""`make bench`: the figures of docs/performance.md, in one run."""

import json
import time
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Annotated

import typer

from draftwire import Client, Request, Sampling
from draftwire_cli.bench.chart import titled_chart
from draftwire_cli.bench.command import peak_memory
from draftwire_cli.bench.figures import Figures
from draftwire_cli.bench.openai_peer import peers_named
from draftwire_cli.bench.report import show
from draftwire_cli.bench.running import measure
from draftwire_cli.bench.systems import OURS, System, our_systems
from draftwire_cli.bench.traffic import Codec, Pace, Traffic
from draftwire_cli.options import DEFAULT_DRAFT_MODEL, DEFAULT_MODEL, DEFAULT_PAIR, PairOptions
from draftwire_cli.prompts import Prompt, pick, read_prompts
from draftwire_cli.terminal import launch_with_progress

HERE = Path(__file__).parent
LARGE_MODEL = "HuggingFaceTB/SmolLM3-3B"
NO_THINKING = "/no_think"  # or a short answer would be only the start of its reasoning
COLUMNS = "Case", "Draftwire", "Plain", "Over plain", "Best peer", "Over it", "Tokens a step"

Peers = Annotated[list[str] | None, typer.Option(help="A server of it, as NAME=URL. Repeatable.")]


@dataclass(frozen=True)
class Case:
    title: str
    pair: PairOptions
    prompts: list[Prompt]
    peers: dict[str, System] = field(default_factory=dict)
    temperature: float = 0.0
    concurrency: int = 1
    max_tokens: int = 48
    is_charted: bool = False


def main(
    file: Annotated[Path | None, typer.Argument(help="Prompts. By default, four of ours.")] = None,
    *,
    group: list[str] | None = None,
    per_group: Annotated[int, typer.Option(min=1)] = 1,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    model: str = DEFAULT_MODEL,
    peer: Peers = None,
    large_model: str = LARGE_MODEL,
    large_peer: Peers = None,
    draft_model: str = DEFAULT_DRAFT_MODEL,
    folder: Annotated[Path, typer.Option(help="For the table and the chart.")] = Path(
        "build/bench"
    ),
) -> None:
    prompts = read_prompts(file or HERE / "questions.jsonl", raw=False)
    prompts = pick(prompts, per_group, group or ()) if file else pick(prompts, None, ["general"])
    edits = pick(read_prompts(HERE / "edits.jsonl", raw=False), 1)
    peers, large_peers = (peers_named(e or [], None, is_cached=False) for e in (peer, large_peer))
    uncached = replace(DEFAULT_PAIR, target=replace(DEFAULT_PAIR.target, prefix_cache=False))
    pair = replace(uncached, model=model, draft_model=draft_model)
    drafted, alone = replace(pair, model=large_model), replace(uncached, model=large_model)
    small, large, draft = (
        Path(each).name.removesuffix("-Instruct") for each in (model, large_model, draft_model)
    )
    cases = [
        Case(f"{small} by {draft}, greedy", pair, prompts, peers, is_charted=True),
        Case("The same at temperature 0.8", pair, prompts, peers, temperature=0.8),
        Case("The same, editing a given text", pair, edits, max_tokens=96),
        Case("The same, 4 requests at once", pair, prompts, concurrency=4),
        Case("The same, 16 requests at once", pair, prompts, concurrency=16, max_tokens=32),
        Case(f"{large} by {draft}, greedy", drafted, prompts, large_peers, is_charted=True),
        Case(f"{large} with no draft named, greedy", alone, prompts),
        Case(f"{large} with no draft named, at 0.8", alone, prompts, temperature=0.8),
    ]
    folder.mkdir(parents=True, exist_ok=True)
    start, results = time.monotonic(), list[tuple[Case, list[Figures]]]()
    for own, its_cases in groupby(cases, lambda each: each.pair):
        with launch_with_progress(own) as services, Client(services.address) as client:
            for case in its_cases:
                systems, pace = our_systems(client) | case.peers, Pace(case.concurrency)
                *_, figures = measure(systems, _traffic(case), [services], rounds=rounds, pace=pace)
                print(f"\n{case.title}")
                show(figures)
                results.append((case, figures))
                _save(results, folder)
            print(peak_memory(services))
    print(f"\n{_table(results)}\nThat took {(time.monotonic() - start) / 60:.0f} minutes.")
    if any(len(figures) < len(OURS) + len(case.peers) for case, figures in results):
        raise SystemExit("not every peer could be measured")


def _traffic(case: Case) -> Traffic:
    sampling = Sampling(temperature=case.temperature)
    request = Request("", max_tokens=case.max_tokens, sampling=sampling)
    system = NO_THINKING if case.pair.model == LARGE_MODEL else ""
    return Traffic(case.prompts, Codec(case.pair.verifier().model), request, system)


def _save(results: list[tuple[Case, list[Figures]]], folder: Path) -> None:
    charted = {f"{e.title}: tokens/s": own for e, own in results if e.is_charted}
    everything = {case.title: [*map(asdict, own)] for case, own in results}
    (folder / "speed.svg").write_text(titled_chart(charted), "utf-8")
    (folder / "table.md").write_text(_table(results), "utf-8")
    (folder / "figures.json").write_text(json.dumps(everything, indent=1), "utf-8")


def _table(results: list[tuple[Case, list[Figures]]]) -> str:
    rows = [[*COLUMNS], ["---"] * len(COLUMNS)]
    for case, (ours, plain, *peers) in results:
        best = max(peers, key=_rate, default=None)
        peer = [f"{_cell(best)}, {best.system}", _ratio(ours, best)] if best else ["", ""]
        length = f"{ours.acceptance_length or 1:.2f}"
        rows.append([case.title, _cell(ours), _cell(plain), _ratio(ours, plain), *peer, length])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _rate(figures: Figures) -> float:
    return median(figures.compared_rates)


def _cell(figures: Figures) -> str:
    low, high = min(figures.compared_rates), max(figures.compared_rates)
    return f"{_rate(figures):.1f} ({low:.1f}\N{EN DASH}{high:.1f})"


def _ratio(ours: Figures, other: Figures) -> str:
    return f"{_rate(ours) / _rate(other):.2f}\N{MULTIPLICATION SIGN}"


if __name__ == "__main__":
    typer.run(main)
