"""`python -m benchmarks.scaling`: time and memory for a usual job, and for ten times that."""

import asyncio
import time
from dataclasses import replace
from random import Random

import psutil
import typer

from draftwire import AsyncClient, Request, Sampling
from draftwire_cli.groups import ungrouped
from draftwire_cli.launcher import Services
from draftwire_cli.options import PairOptions
from draftwire_cli.terminal import launch_with_progress

JOBS = [(1, 500), (1, 5000), (64, 24), (640, 24)]  # requests at once, and each one's prompt tokens
GREEDY = Sampling(temperature=0)


async def measure(services: Services, count: int, length: int) -> tuple[float, float]:
    """The seconds, and by how many megabytes the two services grew at their peak."""
    random, processes = Random(0), [psutil.Process(e.pid) for e in services.processes.values()]

    def request(length: int) -> Request:
        prompt = random.choices(range(100, 10_000), k=length)
        return Request(prompt, max_tokens=8, sampling=GREEDY, ignore_eos=True)

    def megabytes() -> float:
        return sum(each.memory_info().rss for each in processes) / 1e6

    async with AsyncClient(services.address) as client:
        await client.generate(request(8))
        idle = peak = megabytes()
        start = time.perf_counter()
        answers = asyncio.gather(*(client.generate(request(length)) for _ in range(count)))
        while not answers.done():
            await asyncio.wait([answers], timeout=0.1)
            peak = max(peak, megabytes())
        answers.result()
        return time.perf_counter() - start, peak - idle


def main(*, pair: PairOptions) -> None:
    # The cache keeps what it can by design, which would hide a leak.
    pair = replace(pair, target=replace(pair.target, prefix_cache=False))
    for count, length in JOBS:
        with launch_with_progress(pair) as services:
            seconds, growth = asyncio.run(measure(services, count, length))
        print(f"{count} x {length} prompt tokens: {seconds:.2f} s, {growth:.0f} MB more")


if __name__ == "__main__":
    typer.run(ungrouped(main))
