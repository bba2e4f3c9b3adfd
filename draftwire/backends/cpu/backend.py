"""The CPU as a backend: weights as they are stored, and fp32 for all else."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from draftwire.backends.base import (
    Activation,
    AllReduce,
    Angles,
    Backend,
    Biases,
    Capacity,
    InPlace,
    Kernel,
    LayerParts,
    MlpParts,
    NormWeights,
)
from draftwire.backends.cpu import layers, native
from draftwire.backends.cpu.executor import CpuBatch, CpuExecutor, shape_of
from draftwire.backends.cpu.layers import as_rows, packed_norm
from draftwire.backends.cpu.sampling import CpuSampler
from draftwire.cache.kv import Attention
from draftwire.cache.plan import CachePlan, Sizes
from draftwire.serving.cgroups import available_memory
from draftwire.serving.hardware import own_cores
from draftwire.settings import Dtype
from draftwire.weights.formats import ROUNDED, Format, held_dtype
from draftwire.weights.quantised import Matrix


class FusedKernel:
    """One call into C++."""

    def __init__(self, parts: LayerParts, attention: Attention) -> None:
        self._all_reduce = parts.all_reduce
        self._layer = native.kernels.DecoderLayer(
            packed_norm(parts.norm),
            parts.qkv.packed,
            *map(packed_norm, parts.head_norms or (None, None)),
            shape_of(attention, attention.heads),
            parts.gate and parts.gate.packed,
            parts.output.packed,
            packed_norm(parts.out_norm),
            parts.mlp and _packed_mlp(parts.mlp),
        )

    def __call__(self, hidden: Tensor, angles: Angles | None, batch: CpuBatch) -> None:
        (_, cache), exchange = batch.next_attention(), _exchange(self._all_reduce, hidden)
        self._layer.apply(*batch.arrays_of(hidden, angles), *cache, exchange)


def _packed_mlp(mlp: MlpParts) -> Any:
    activation = native.kernels.Activation[mlp.activation.name]
    norm, out_norm = packed_norm(mlp.norm), packed_norm(mlp.out_norm)
    return native.kernels.Mlp(norm, mlp.up.packed, activation, mlp.down.packed, out_norm)


def _exchange(all_reduce: AllReduce, hidden: Tensor) -> object:
    """A kernel puts its share in the array, and calls the function to have the sum there."""
    if not all_reduce:
        return None
    share = torch.empty_like(hidden)
    return as_rows(share), partial(all_reduce, share)


class CpuBackend(Backend):
    description = f"{native.INSTRUCTION_SETS[0]} kernels on {native.THREADS} threads"
    sampler = CpuSampler()
    prefill_chunk = 96
    device = torch.device("cpu")
    mixes_types = True

    def __init__(self, bits: int | None = None) -> None:
        self._format, self.hardware = ROUNDED[bits], own_cores()
        # The kernels have their own threads, which torch's would fight by spinning while idle.
        torch.set_num_threads(1)

    def format(self, asked: Dtype, stored: torch.dtype | None) -> Format:
        return self._format(held_dtype(asked, stored))

    def compute_dtype(self, weights: Format) -> torch.dtype:
        return torch.float32

    def linear(self, weight: Matrix, bias: Tensor | None, held: Format) -> layers.Linear:
        return layers.Linear.of(held.encode(weight), bias)

    def join(self, parts: Sequence[layers.Linear]) -> layers.Linear:
        return layers.Linear(native.kernels.join([each.packed for each in parts]))

    def experts(
        self, up: Matrix, down: Matrix, held: Format, biases: Biases = (None, None)
    ) -> layers.Experts:
        return layers.Experts(up, down, held, biases)

    def by_head(self, weights: Tensor, held: Format) -> Kernel:
        return partial(layers.by_head, [layers.Linear.of(held.encode(each)) for each in weights])

    def norm(self, weights: NormWeights, dtype: torch.dtype) -> Kernel:
        return layers.norm(weights)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return layers.activate(x, activation)

    def fuse(self, parts: LayerParts, attention: Attention) -> FusedKernel:
        return FusedKernel(parts, attention)

    def fuse_mlp(self, parts: MlpParts, all_reduce: AllReduce, dtype: torch.dtype) -> InPlace:
        mlp = _packed_mlp(parts)
        return lambda hidden: mlp.apply(hidden.numpy()[0], _exchange(all_reduce, hidden))

    def executor(
        self, plan: CachePlan, sizes: Sizes, dtype: torch.dtype, capacity: Capacity
    ) -> CpuExecutor:
        return CpuExecutor(plan, sizes)

    def free_memory(self) -> int:
        return available_memory()
