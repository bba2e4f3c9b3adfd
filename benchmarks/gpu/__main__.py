"""Runs from a checkout in which nothing is installed or built."""

import os
import shutil
import subprocess
import sys
from typing import Annotated

import typer
from rich.console import Console

TESTS = ("tests/library/backends/cuda", "tests/library/sampling")


def main(
    model: Annotated[str | None, typer.Option(help="A real target, not random weights.")] = None,
    draft_model: Annotated[str | None, typer.Option(help="Its draft.")] = None,
    host: Annotated[bool, typer.Option("--host", help="Tiny sizes, and no GPU.")] = False,
) -> None:
    """Test, sanitize and time the CUDA path. A missed speed target is shown, but is no failure."""
    if bool(model) != bool(draft_model):
        raise typer.BadParameter("give both --model and --draft-model, or neither")
    if host:
        os.environ["TRITON_INTERPRET"] = "1"
    # Late, because triton reads that variable on import.
    from benchmarks.gpu.figures import table
    from benchmarks.gpu.measure import Benchmark
    from draftwire import DraftwireError

    try:
        benchmark = Benchmark((model, draft_model) if model and draft_model else None, on_host=host)
        failures = _test(host=host)
        console, figures = Console(markup=False, highlight=False, width=120), []
        try:
            for figure in benchmark.figures():
                figures.append(figure)  # one at a time, to show them even if a later one fails
        finally:
            weights = model or "random weights, which show a step's cost and not acceptance"
            console.print(f"On {benchmark.gpu.name}, with {weights}:", table(figures))
    except DraftwireError as error:
        sys.exit(f"gpu-check FAILED: {error}")
    for omission in benchmark.omissions:
        console.print(f"NOT MEASURED: {omission}")
    if failures := failures + benchmark.failures:
        sys.exit(f"gpu-check FAILED: {'; '.join(failures)}")
    console.print("gpu-check passed")


def _test(*, host: bool) -> list[str]:
    """Ends the run if the tests fail. Returns what the sanitizers have against the kernels."""
    pytest = [sys.executable, "-m", "pytest", "-q", f"--cuda={'host' if host else 'gpu'}", *TESTS]
    brief = [*pytest, "-m", "brief"]
    if subprocess.run(brief if host else pytest).returncode:
        sys.exit("gpu-check FAILED: the tests")
    if host:
        return []
    if not shutil.which("compute-sanitizer"):
        return ["compute-sanitizer is not on PATH"]
    # Without torch's cache, every tensor is an allocation whose bounds memcheck knows.
    uncached = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    return [
        f"compute-sanitizer's {tool}"
        for tool in ("memcheck", "racecheck", "synccheck")
        if subprocess.run([*sanitizer, f"--tool={tool}", *brief], env=uncached).returncode
    ]


if __name__ == "__main__":
    typer.run(main)
