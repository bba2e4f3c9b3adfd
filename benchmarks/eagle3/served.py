"""`python -m benchmarks.eagle3.served FOLDER`: serves a trained head on its held-out prompts."""

import json
from dataclasses import replace
from pathlib import Path

import typer

from drafter_svc.settings import TreeLimits
from draftwire import Client, Request, Sampling, Usage
from draftwire_cli.options import DEFAULT_PAIR, DraftingOptions
from draftwire_cli.terminal import launch_with_progress
from tests.support.eagle3.training import served_share

FIRST_TOKEN = TreeLimits(max_depth=1, max_children=1, min_score=0, fixed_budget=True)
TREES = {
    "a chain of 4": replace(FIRST_TOKEN, max_depth=4),
    "a tree of 8": replace(FIRST_TOKEN, max_depth=4, max_children=4, max_nodes=8),
    "a tree of 16": replace(FIRST_TOKEN, max_depth=5, max_children=6, max_nodes=16),
}


def main(folder: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    target = config["speculators_config"]["verifier"]["name_or_path"]
    held_out = json.loads((folder / "held_out.json").read_text())
    max_tokens, greedy = held_out[0]["max_tokens"], Sampling(temperature=0)
    requests = [Request(e["prompt"], max_tokens=max_tokens, sampling=greedy) for e in held_out]

    def acceptance_length(limits: TreeLimits) -> float:
        drafting = DraftingOptions(lookup=False, limits=limits, int8_draft=False)
        pair = replace(DEFAULT_PAIR, model=target, draft_model=str(folder), drafting=drafting)
        with launch_with_progress(pair) as services, Client(services.address) as client:
            usage = sum((client.generate(each).usage for each in requests), Usage())
        return usage.acceptance_length or 1

    expected = served_share([each["hits"] for each in held_out], max_tokens=max_tokens)
    served = acceptance_length(FIRST_TOKEN) - 1
    print(f"{len(requests)} prompts; first tokens: {served:.3f} served, {expected:.3f} in training")
    for name, limits in TREES.items():
        print(f"{name}: acceptance length {acceptance_length(limits):.2f}")


if __name__ == "__main__":
    typer.run(main)
