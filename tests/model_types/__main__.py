"""`make models`: compares every model type in transformers with ours, and writes the docs' list."""

import multiprocessing
import sys
import textwrap
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import transformers
import typer

from tests.model_types.compare import Status, is_a_reason, outcome_of
from tests.model_types.tiny import CAUSAL, MULTIMODAL

PAGE = Path(__file__).parents[2] / "docs/model-types.md"
OTHER_CODE = "its own code fails on our operations, or with its default config"


def attempt(model_type):
    """Its outcome, or the text of what is wrong."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    with TemporaryDirectory() as folder:
        try:
            outcome = outcome_of(model_type, folder)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
    if outcome.status is Status.UNTRIED and model_type in CAUSAL:
        return "it loads, and there is no tiny model to compare it with"
    return outcome


def listed(types):
    return ", ".join(f"`{each}`" for each in sorted(types))


def page(outcomes):
    def section(title, sentence, types):
        text = textwrap.fill(listed(types), 100, break_on_hyphens=False)
        return f"## {title}\n\n{sentence}\n\n{text}\n\n" if types else ""

    matching = {name: each for name, each in outcomes.items() if each.status is Status.MATCHES}
    causal, refused = matching.keys() & {*CAUSAL}, defaultdict(list)
    for name, each in outcomes.items():
        if each.status is Status.REFUSED:
            refused[each.refusal if is_a_reason(each.refusal) else OTHER_CODE].append(name)
    rows = [
        f"| {r[0].upper()}{r[1:]}. | {listed(types)} |\n" for r, types in sorted(refused.items())
    ]
    return "".join(
        [
            "# Model types\n\n`make models` writes this page, from transformers",
            f" {transformers.__version__}.\n",
            "[Models](models.md#what-is-tested) describes the comparison.\n\n",
            section(
                "Causal models that match",
                f"These {len(causal)} of the {len(CAUSAL)} causal types give transformers' logits.",
                causal,
            ),
            section(
                "Multimodal models that match",
                f"The text models of these {len(matching) - len(causal)} other types match too.",
                matching.keys() - causal,
            ),
            section(
                "Fused",
                "The layers of these take the [fused path](architecture.md#the-model-runtime).",
                [name for name, each in matching.items() if each.is_fused],
            ),
            section(
                "Not repeatable bit for bit",
                "On a CPU, the last bits of these types' logits depend on the batch.",
                [name for name, each in matching.items() if not each.is_batch_invariant],
            ),
            section(
                "No tensor parallelism",
                "These match on one rank, and refuse to be split over several.",
                [name for name, each in matching.items() if not each.splits],
            ),
            section(
                "Not compared",
                "These multimodal types pass the check at start-up, but have no tiny model here.",
                [name for name, each in outcomes.items() if each.status is Status.UNTRIED],
            ),
            "## Refused\n\n| Reason | Types |\n|---|---|\n",
            *rows,
        ]
    )


def main(
    types: Annotated[list[str] | None, typer.Argument(help="Only these, and no page.")] = None,
    check: Annotated[bool, typer.Option(help="Fail if the page is out of date.")] = False,
):
    chosen, outcomes = types or sorted({*CAUSAL, *MULTIMODAL}), {}
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        for name, outcome in zip(chosen, pool.map(attempt, chosen), strict=True):
            outcomes[name] = outcome
            if isinstance(outcome, str):
                print(f"{name}: WRONG: {outcome}", flush=True)
            else:
                print(f"{name}: {outcome.status.name.lower()} {outcome.refusal}", flush=True)
    if wrong := [name for name, each in outcomes.items() if isinstance(each, str)]:
        sys.exit(f"wrong: {', '.join(wrong)}")
    if check and not types and PAGE.read_text() != page(outcomes):
        sys.exit(f"{PAGE.name} is out of date: run `make models`")
    if not (check or types):
        PAGE.write_text(page(outcomes))


if __name__ == "__main__":
    typer.run(main)
