"""Times drafted and plain answers through the services, as a gRPC client gets them.

Without a real pair, a head of EAGLE-3's shape does all its work, and then has its tokens replaced
by a script's.
"""

import asyncio
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from statistics import median
from typing import Any

from benchmarks.acceptance_script import DEPTH, TOKENS_PER_STEP
from benchmarks.gpu.answers import PROMPTS
from benchmarks.gpu.figures import Figure, ratios
from benchmarks.gpu.service_process import serve
from benchmarks.gpu.setup import Setup
from benchmarks.gpu.weights import RandomWeights
from drafter_svc.settings import DrafterSettings, TreeLimits
from draftwire import AsyncClient, Request, Sampling, Usage
from draftwire.serving.service import Status
from draftwire.settings import ModelSettings
from draftwire_cli.in_process import InProcess
from draftwire_cli.process import Settings
from verifier_svc.settings import VerifierSettings

SPAWN = multiprocessing.get_context("spawn")  # a fork cannot use CUDA
SPEED_UPS = 2.5, 1.8  # the targets at the scripted acceptance, for one request and for many


def measure(setup: Setup, *, in_process: bool) -> Iterator[Figure]:
    in_models, scale = SPAWN.Value("d", 0.0), setup.scale
    way = "in one process" if in_process else "two services"
    with _serving(setup, in_models, in_process=in_process) as address:
        for count, target in zip(scale.requests, SPEED_UPS, strict=True):
            requests = _requests(setup, count)
            asyncio.run(_answer(address, [replace(each, max_tokens=2) for each in requests]))
            plain, drafted, lengths, outside = [], [], [], []
            for _ in range(scale.rounds):
                seconds, usage = asyncio.run(
                    _answer(address, [replace(e, plain=True) for e in requests])
                )
                plain.append(usage.completion_tokens / seconds)
                before = in_models.value
                seconds, usage = asyncio.run(_answer(address, requests))
                if usage.acceptance_length is None:
                    raise RuntimeError("no step had a draft")
                drafted.append(usage.completion_tokens / seconds)
                lengths.append(usage.acceptance_length)
                outside.append(1e6 * (seconds - in_models.value + before) * count / usage.steps)
            is_scripted = not (setup.pair or setup.on_host)  # a tiny answer has too few steps
            if is_scripted and abs(median(lengths) - TOKENS_PER_STEP) > 0.1:
                raise RuntimeError(f"the script gave {median(lengths):.2f} tokens a step")
            yield Figure(f"{way}, {count} at once, prefill included", drafted, "tokens/s")
            speed_ups = ratios(drafted, plain)
            yield Figure(
                "  over plain answers", speed_ups, "x", above=None if setup.pair else target
            )
            yield Figure("  acceptance length", lengths, "tokens")
            most = 1000 if count == 1 else None
            yield Figure("  a step outside the two models", outside, "us", below=most)


def _requests(setup: Setup, count: int) -> list[Request]:
    length, greedy = max(1, setup.scale.context // 8), Sampling(temperature=0)
    return [
        Request(
            PROMPTS[each % len(PROMPTS)] if setup.pair else range(each, 2 * each + length),
            max_tokens=setup.scale.answer_tokens,
            sampling=greedy,
        )
        for each in range(count)
    ]


async def _answer(address: str, requests: list[Request]) -> tuple[float, Usage]:
    async with AsyncClient(address) as client:
        await client.model_info()
        start = time.perf_counter()
        answers = await asyncio.gather(*map(client.generate, requests))
        return time.perf_counter() - start, sum((each.usage for each in answers), Usage())


@contextmanager
def _serving(setup: Setup, in_models: Any, *, in_process: bool) -> Iterator[str]:
    """Starts them as `serve` does, but with no prefix cache: every round has the same prompts."""
    names = setup.pair or (RandomWeights(setup).counting_target(), RandomWeights(setup).head())
    target, draft = (ModelSettings(each, device="cuda", prefix_cache=False) for each in names)
    drafter = DrafterSettings(draft, target=target)
    if not setup.pair:
        limits = TreeLimits(DEPTH, 2, 2 * DEPTH, min_score=0, fixed_budget=True)
        drafter = replace(drafter, limits=limits, with_lookup=False)
    ports: Any = dict.fromkeys(("port", "draft_port", "http_port"), 0)
    waits: Any = {"draft_timeout": 600, "draft_patience": 600}
    verifier = VerifierSettings(target, **ports, **waits, awaits_drafter=True)
    with ExitStack() as stack:
        first = InProcess(verifier, drafter) if in_process else verifier
        pipes = [stack.enter_context(_service(first, setup, in_models))]
        addresses, ready = _status(pipes[0]).addresses, set[object]()
        if not in_process:
            drafter = replace(drafter, verifiers=(addresses["--draft-port"],))
            pipes.append(stack.enter_context(_service(drafter, setup, in_models)))
        while len(ready) < len(pipes):  # each waits for the other, and either may fail
            ready.update(each for each in wait(pipes) if _status(each).ready)
        yield addresses["--port"]


@contextmanager
def _service(settings: Settings, setup: Setup, in_models: Any) -> Iterator[Connection]:
    reports, theirs = SPAWN.Pipe(duplex=False)
    process = SPAWN.Process(target=serve, args=(settings, setup, in_models, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield reports
    finally:
        process.kill()
        process.join()


def _status(reports: Any) -> Status:
    status: Status | Exception = reports.recv()
    if isinstance(status, Exception):
        raise status
    return status
