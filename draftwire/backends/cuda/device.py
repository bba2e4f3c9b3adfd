"""A GPU as a device: every pass is one copy to a static buffer, and one replay of a CUDA graph."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from draftwire.backends.base import Backend, Capacity, Model
from draftwire.backends.cuda.attention import tile_rows
from draftwire.backends.cuda.batch import Packed, Packer
from draftwire.backends.cuda.decoder import Decoder
from draftwire.backends.cuda.gpu import Gpu
from draftwire.backends.cuda.ops import MOST_BLOCKS, SCRATCH_WORDS
from draftwire.backends.cuda.sampling import CudaSampler, upload
from draftwire.cache.pages import Move
from draftwire.cache.span import PAGE_SIZE, Span
from draftwire.distributed.group import Group
from draftwire.models.blueprint import Blueprint, Mixture, Mlp
from draftwire.settings import Dtype
from draftwire.weights.loader import Weights

ROWS_PER_SEQUENCE = 33  # a root and 32 nodes; a batch of larger trees takes more than one pass
PROGRAMS_PER_PROCESSOR = 2  # attention is split until it has about this many


class CudaModel(Model):
    def __init__(
        self,
        gpu: Gpu,
        blueprint: Blueprint,
        weights: Weights,
        dtype: torch.dtype,
        context: int,
        group: Group | None = None,
    ) -> None:
        self.gpu, self._plan = gpu, blueprint
        self._decoder = Decoder(blueprint, weights, dtype, gpu.device, context, group)

    def allocate(self, capacity: Capacity) -> None:
        gpu, plan, shape, head = self.gpu, self._plan, self._plan.kv, self._decoder.head
        group, slots = plan.heads // shape.kv_heads, capacity.pages * PAGE_SIZE
        self._packer = packer = Packer(
            max_rows=_most_rows(capacity.max_batch, capacity.prefill_chunk),
            max_batch=capacity.max_batch,
            pages=capacity.pages,
            tile_rows=tile_rows(group, shape.head_dim, head.dtype),
            spare_items=max(1, PROGRAMS_PER_PROCESSOR * gpu.processors // shape.kv_heads),
        )
        self.cache = head.new_empty((shape.layers, 2, slots, shape.kv_heads, shape.head_dim))
        self._hidden = head.new_empty((packer.max_rows, plan.width))
        self._buffer = torch.zeros(packer.buffer_words, dtype=torch.int32, device=gpu.device)
        self._batches = {rows: packer.view(self._buffer, rows) for rows in packer.buckets}
        self.tap(())
        # torch keeps what is freed. So this claims what a full batch will need, before the other
        # service on this GPU can count it as free.
        head.new_empty(_sampling_bytes(plan, head.dtype, capacity.max_batch), dtype=torch.uint8)

    def tap(self, taps: tuple[int, ...]) -> None:
        """Records the graphs anew, so that a model with no taps pays nothing for them."""
        self.taps, self._graphs = taps, {}
        self._tapped = self._hidden.new_empty(
            (len(taps), *self._hidden.shape), dtype=torch.bfloat16
        )
        self._buffer.zero_()  # all padding, so the runs that capturing needs leave the cache alone
        # The largest comes first, and the others reuse its memory.
        for rows, batch in reversed(self._batches.items()):
            outputs = self._hidden[:rows], dict(zip(taps, self._tapped[:, :rows], strict=True))
            run = partial(self._decoder.run, batch, self.cache, *outputs)
            self._graphs[rows] = self.gpu.capture(run)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        logits, features = [], []
        for packed in self._packer.passes(spans):
            logits.append(self.replay(packed))
            if self.taps:
                features.append(self._tapped[:, : packed.rows].clone())
        if features:
            self.features = torch.cat(features, 1)
        return logits[0] if len(logits) == 1 else torch.cat(logits)

    def move(self, paths: Sequence[Sequence[Move]]) -> None:
        starts = np.array([0, *accumulate(map(len, paths))], np.int32)
        moves = np.array([move for path in paths for move in path], np.int32)
        planes = self.cache.flatten(3).flatten(0, 1)
        torch.ops.draftwire.move_kv(planes, *upload(self.gpu, starts, moves))

    def replay(self, packed: Packed) -> Tensor:
        self.gpu.upload(packed.words, self._buffer[: len(packed.words)])
        self._graphs[packed.bucket]()
        # Outside the graph, so that no logits are made for a prompt's rows.
        rows = self._batches[packed.bucket].heap[: packed.logit_rows]
        return self._decoder.logits(self._hidden.index_select(0, rows))


class CudaBackend(Backend):
    prefill_chunk = 1024

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.description, self.sampler = gpu, gpu.name, CudaSampler(gpu)
        self.where, self.hardware = gpu.device, (gpu.uuid,)
        # A draft may load first, and must leave room for a target on the same GPU.
        self.draft_kv_bytes = gpu.total_memory // 16

    def dtypes(self, asked: Dtype, stored: torch.dtype | None) -> tuple[torch.dtype, torch.dtype]:
        dtype = (stored or torch.float32) if asked == Dtype.AUTO else getattr(torch, asked)
        return dtype, dtype

    def working_bytes(
        self, blueprint: Blueprint, dtype: torch.dtype, max_batch: int, prefill_chunk: int
    ) -> int:
        layers, width = blueprint.layers, blueprint.width
        row = max(_row_elements(layer.mlp, width) for layer in layers) + 16 * width
        activations = _most_rows(max_batch, prefill_chunk) * row * dtype.itemsize
        tables = len({layer.attention.rope for layer in layers} - {None})
        rotary = tables * 2 * blueprint.context * blueprint.kv.head_dim * 4
        return activations + rotary + _sampling_bytes(blueprint, dtype, max_batch)

    def free_memory(self) -> int:
        return self.gpu.free_memory()

    def synchronize(self) -> None:
        self.gpu.synchronize()

    @contextmanager
    def timing(self) -> Iterator[Callable[[], float]]:
        def done_at() -> float:
            now = time.perf_counter()
            return min(now, start + first.elapsed_time(last) / 1000) if last.query() else now

        start, first = time.perf_counter(), self.gpu.event()
        yield done_at
        last: Any = self.gpu.event()

    def linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        weight = weight.to(self.where)
        bias = None if bias is None else bias.to(weight)
        return lambda x: linear(x.to(weight.dtype), weight, bias).float()

    def load(
        self,
        blueprint: Blueprint,
        weights: Weights,
        dtype: torch.dtype,
        context: int,
        group: Group | None,
    ) -> Model:
        return CudaModel(self.gpu, blueprint, weights, dtype, context, group)


def _most_rows(max_batch: int, prefill_chunk: int) -> int:
    return max_batch * ROWS_PER_SEQUENCE + prefill_chunk


def _row_elements(mlp: Mlp | Mixture, width: int) -> int:
    """How many values one row makes on its way through."""
    if isinstance(mlp, Mixture):
        return mlp.top_k * (_row_elements(mlp.experts[0], width) + width)
    inner = math.prod(mlp.down.weights[0].held_shape) // width
    return (len(mlp.up.weights) + 1) * inner


def _sampling_bytes(blueprint: Blueprint, dtype: torch.dtype, max_batch: int) -> int:
    """A full batch's logits, and the sampling kernels' scratch memory."""
    copies = 3 if blueprint.head.weights[0].cut else 1  # ranks' parts are gathered, then joined
    logits = copies * max_batch * ROWS_PER_SEQUENCE * dtype.itemsize
    scratch = min(MOST_BLOCKS, 2 * max_batch) * SCRATCH_WORDS * 4
    return blueprint.vocab_size * (logits + scratch)
