"""The CPU as a device: weights as they are stored, and fp32 for all else."""

from collections.abc import Sequence

import psutil
import torch
from torch import Tensor

from draftwire.backends.base import Backend, Capacity, Model
from draftwire.backends.cpu import native
from draftwire.backends.cpu.cache import KvCache
from draftwire.backends.cpu.decoder import Decoder
from draftwire.backends.cpu.layers import Linear
from draftwire.backends.cpu.sampling import CpuSampler
from draftwire.cache.pages import Move
from draftwire.cache.span import Span
from draftwire.distributed.group import Group
from draftwire.models.blueprint import Blueprint
from draftwire.serving.hardware import own_cores
from draftwire.settings import Dtype
from draftwire.weights.loader import Weights


class CpuModel(Model):
    def __init__(self, decoder: Decoder, blueprint: Blueprint) -> None:
        self._decoder, self._plan = decoder, blueprint

    def allocate(self, capacity: Capacity) -> None:
        self._cache = KvCache(self._plan.kv, capacity.pages)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        rows = sum(len(span.tokens) for span in spans)
        self.features = torch.empty(len(self.taps), rows, self._plan.width, dtype=torch.bfloat16)
        return self._decoder.run(
            spans, self._cache, dict(zip(self.taps, self.features, strict=True))
        )

    def move(self, paths: Sequence[Sequence[Move]]) -> None:
        self._cache.move([move for path in paths for move in path])


class CpuBackend(Backend):
    description = f"{native.INSTRUCTION_SETS[0]} kernels on {native.THREADS} threads"
    sampler = CpuSampler()
    prefill_chunk = 96
    where = torch.device("cpu")

    def __init__(self, *, int8: bool = False) -> None:
        self._int8, self.hardware = int8, own_cores()
        # The kernels have their own threads, which torch's would fight by spinning while idle.
        torch.set_num_threads(1)

    def dtypes(self, asked: Dtype, stored: torch.dtype | None) -> tuple[torch.dtype, torch.dtype]:
        as_bf16 = asked == Dtype.BFLOAT16 or (asked == Dtype.AUTO and stored == torch.bfloat16)
        return torch.bfloat16 if as_bf16 else torch.float32, torch.float32

    def free_memory(self) -> int:
        return psutil.virtual_memory().available

    def synchronize(self) -> None:
        pass

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        weight = weight if weight.dtype == torch.bfloat16 else weight.float()
        return Linear(weight, bias, int8=self._int8)

    def load(
        self,
        blueprint: Blueprint,
        weights: Weights,
        dtype: torch.dtype,
        context: int,
        group: Group | None,
    ) -> Model:
        decoder = Decoder(blueprint, weights, dtype, context, group, int8=self._int8)
        return CpuModel(decoder, blueprint)
