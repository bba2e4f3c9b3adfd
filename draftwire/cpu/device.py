"""The CPU as a device: weights as they are stored, and fp32 for all else."""

from collections.abc import Sequence
from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import AttentionInterface

from draftwire.batch import Span
from draftwire.cpu import native
from draftwire.cpu.assembly import assemble
from draftwire.cpu.attention import KvCache, PagedBatch
from draftwire.cpu.layout import Layout
from draftwire.cpu.modules import paged_attention
from draftwire.cpu.sampling import CpuSampler
from draftwire.model.device import Capacity, Device, Model
from draftwire.model.skeleton import KvShape
from draftwire.model.weights import Weights
from draftwire.pages import Move
from draftwire.settings import Dtype


class CpuModel(Model):
    def __init__(self, skeleton: Any, weights: Weights, context: int) -> None:
        self._shape, self._model = KvShape.of(skeleton), skeleton
        assemble(skeleton, weights, positions=context)

    def allocate(self, capacity: Capacity) -> None:
        self._cache = KvCache(self._shape, capacity.pages)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        layout = Layout.of(spans)
        hidden = self._model.model(
            input_ids=torch.tensor([[token for span in spans for token in span.tokens]]),
            position_ids=torch.from_numpy(layout.positions).long()[None],
            use_cache=False,
            paged=PagedBatch(self._cache, layout),
        ).last_hidden_state[0]
        ends = zip(spans, layout.row_starts[1:].tolist(), strict=True)
        rows = [row for span, end in ends for row in range(end - span.logit_rows, end)]
        logits: Tensor = self._model.lm_head(hidden[rows])
        return logits

    def move(self, paths: Sequence[Sequence[Move]]) -> None:
        self._cache.move([move for path in paths for move in path])


class CpuDevice(Device):
    description = f"{native.INSTRUCTION_SETS[0]} kernels on {native.THREADS} threads"
    sampler = CpuSampler()
    attention = "draftwire"
    prefill_chunk = 96

    def __init__(self) -> None:
        # The kernels have their own threads, which torch's would fight by spinning while idle.
        torch.set_num_threads(1)
        AttentionInterface.register(self.attention, paged_attention)

    def dtypes(self, asked: Dtype, stored: torch.dtype | None) -> tuple[torch.dtype, torch.dtype]:
        as_bf16 = asked == Dtype.BFLOAT16 or (asked == Dtype.AUTO and stored == torch.bfloat16)
        return torch.bfloat16 if as_bf16 else torch.float32, torch.float32

    def free_memory(self) -> int:
        return psutil.virtual_memory().available

    def synchronize(self) -> None:
        pass

    def load(self, skeleton: Any, weights: Weights, dtype: torch.dtype, context: int) -> Model:
        return CpuModel(skeleton, weights, context)
