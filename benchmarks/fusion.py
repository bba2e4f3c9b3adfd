"""Times a model's pass with its layers fused, and with transformers' code between our kernels."""

import time
from statistics import median
from unittest.mock import patch

import typer

from draftwire.cache.pages import PageTable
from draftwire.models.fusion import ANATOMIES
from draftwire.models.runner import ModelRunner
from draftwire.settings import ModelSettings

CONTEXT, PASSES = 128, 30


def milliseconds(runner: ModelRunner) -> float:
    """The median of some passes of one token."""
    table, times = PageTable(runner.pool), []
    table.reserve(CONTEXT + PASSES)
    runner.forward([table.extend([*range(CONTEXT)], logit_rows=0)])
    for token in range(PASSES):
        start = time.perf_counter()
        runner.forward([table.extend([token], logit_rows=1)])
        runner.backend.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    table.release()
    return median(times)


def main(model: str, *, int8: bool = False, rounds: int = 5) -> None:
    """With --int8, the weights are rounded to 8 bits."""
    settings = ModelSettings(
        model, bits=8 if int8 else None, memory_fraction=0.1, prefix_cache=False
    )
    runners = {"fused": ModelRunner(settings)}
    with patch.dict(ANATOMIES, clear=True):
        runners["unfused"] = ModelRunner(settings)
    figures = [[*map(milliseconds, runners.values())] for _ in range(rounds)]
    for name, own in zip(runners, zip(*figures, strict=True), strict=True):
        print(f"{name}: {median(own):.1f} ms ({min(own):.1f} to {max(own):.1f})")


if __name__ == "__main__":
    typer.run(main)
