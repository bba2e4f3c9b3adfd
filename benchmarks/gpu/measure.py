"""The timed part of gpu-check."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.gpu import answers, sampling, steps
from benchmarks.gpu.figures import Figure
from drafter_svc.settings import DrafterSettings, TreeLimits
from draftwire import Request, Sampling
from draftwire.backends.cuda import gpu as hardware
from draftwire.settings import ModelSettings
from tests.support import host_gpu as host
from tests.support import llamas as models

PROMPTS = ["The three longest rivers are", "def quicksort(items):", "Dear committee,\n\nI write to"]


@dataclass(frozen=True)
class Scale:
    target: tuple[int, ...]
    draft: tuple[int, ...]
    dtype: torch.dtype
    vocab: int
    batches: tuple[int, int]
    context: int
    repeats: int
    answer_tokens: int


FULL = Scale(models.LLAMA_8B, models.LLAMA_1B, torch.bfloat16, 128_256, (1, 64), 1024, 50, 200)
SMALL = Scale(models.TINY, models.TINY, torch.float32, 100, (1, 2), 4, 1, 4)


class Benchmark:
    """`pair` names a target and a draft. Without it, weights are random."""

    def __init__(self, pair: tuple[str, str] | None, *, on_host: bool) -> None:
        if on_host:
            host.install()
        self._pair, self._on_host, self._scale = pair, on_host, SMALL if on_host else FULL
        self.gpu = hardware.Gpu("cuda")
        self.failures: list[str] = []
        self.omissions: list[str] = []

    def figures(self) -> Iterator[Figure]:
        scale, gpu = self._scale, self.gpu
        for batch, target in zip(scale.batches, (150, 500), strict=True):
            yield from sampling.measure(gpu, batch, scale.vocab, scale.repeats, target)
        with TemporaryDirectory() as folder:
            names = self._pair or [
                models.save_random(Path(folder, role), sizes, scale.dtype, gpu.device)
                for role, sizes in (("target", scale.target), ("draft", scale.draft))
            ]
            target_model, draft = (ModelSettings(name, device="cuda") for name in names)
            # A random draft is never confident, and by default would send a single node.
            limits = (
                TreeLimits() if self._pair else TreeLimits(4, 2, min_score=0, fixed_budget=True)
            )
            drafter = DrafterSettings(draft, limits=limits, with_lookup=bool(self._pair))
            requests = [
                Request(prompt, max_tokens=scale.answer_tokens, sampling=Sampling(temperature=0))
                for prompt in (PROMPTS if self._pair else [(1,)])
            ]
            _release_memory()
            yield self._check(target_model, drafter, requests)
            _release_memory()
            yield from steps.measure(gpu, target_model, scale.context, scale.repeats)
            _release_memory()
            yield from self._through_services(target_model, drafter, requests)

    def _check(
        self, target: ModelSettings, draft: DrafterSettings, requests: list[Request]
    ) -> Figure:
        plain = [replace(each, plain=True) for each in requests]
        generated = answers.generate(target, draft, requests + plain)
        _release_memory()
        shortfall = answers.shortfall(target.name, generated, self.gpu.device)
        if not shortfall < 1:
            self.failures.append("a greedy token is not transformers' best, within the tolerance")
        return Figure("worst token below transformers' best", [shortfall], "tolerances", below=1)

    def _through_services(
        self, target: ModelSettings, draft: DrafterSettings, requests: list[Request]
    ) -> list[Figure]:
        try:
            from benchmarks.gpu import stream
        except Exception as error:  # the stubs' version checks raise types of their own
            self.omissions.append(f"the two services, which cannot be imported: {error}")
            return []
        outside, *speeds = stream.measure(target, draft, requests, on_host=self._on_host)
        return [outside, *speeds] if self._pair else [outside]


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
