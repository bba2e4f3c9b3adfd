"""A GPU as a backend: cuBLAS products, with Triton kernels between them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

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
    LinearKernel,
    MlpParts,
    NormWeights,
)
from draftwire.backends.cuda.attention import attend
from draftwire.backends.cuda.executor import CudaBatch, CudaExecutor, most_rows
from draftwire.backends.cuda.experts import Experts
from draftwire.backends.cuda.gpu import Gpu
from draftwire.backends.cuda.layers import activate, add_and_norm, rotate_and_store
from draftwire.backends.cuda.ops import MOST_TEAMS, team_words
from draftwire.backends.cuda.packing import ROWS_PER_SEQUENCE
from draftwire.backends.cuda.quantised import SLAB, Packed, QuantisedLinear
from draftwire.backends.cuda.sampling import CudaSampler
from draftwire.backends.cuda.self_check import check_kernels
from draftwire.cache.kv import Attention
from draftwire.cache.plan import CachePlan, Sizes
from draftwire.sampling.logits import MOST_PROCESSED
from draftwire.sampling.tree import MAX_NODES
from draftwire.settings import Dtype
from draftwire.weights.formats import Format, Int4Format, held_dtype
from draftwire.weights.quantised import Matrix, Quantised


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x.to(self.weight.dtype), self.weight, self.bias)

    def rows(self, indices: Tensor) -> Tensor:
        return embedding(indices, self.weight).float()


@dataclass(frozen=True)
class Joined:
    """A product whose parts a checkpoint stores in different formats. It is never an embedding."""

    parts: Sequence[LinearKernel]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(each.shape[0] for each in self.parts), self.parts[0].shape[1]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([each(x) for each in self.parts], 1)

    def rows(self, indices: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class FusedKernel:
    """Eleven launches, where stock modules make one for every small operation."""

    parts: LayerParts

    def __call__(self, hidden: Tensor, angles: Angles | None, batch: CudaBatch) -> None:
        parts, mlp, residual = self.parts, self.parts.mlp, hidden[0]
        attention, cache, padded = batch.next_attention()
        x = add_and_norm(residual, None, None, parts.norm, cache.dtype)
        qkv = parts.qkv(x).view(len(x), -1, attention.kv.head_dim)
        rotate_and_store(qkv, padded.rows, cache, angles, parts.head_norms)
        attended = attend(qkv, padded, cache, attention)
        if parts.gate:
            attended *= parts.gate(x).sigmoid()
        delta = _whole(parts.output(attended), parts.all_reduce)
        x = add_and_norm(residual, delta, parts.out_norm, mlp.norm if mlp else None, cache.dtype)
        if mlp:
            _add_mlp(residual, x, mlp, parts.all_reduce)


def _add_mlp(residual: Tensor, normed: Tensor, mlp: MlpParts, all_reduce: AllReduce) -> None:
    active = activate(mlp.up(normed), mlp.activation, gated=mlp.up.shape[0] != mlp.down.shape[1])
    add_and_norm(residual, _whole(mlp.down(active), all_reduce), mlp.out_norm, None, normed.dtype)


def _whole(share: Tensor, all_reduce: AllReduce) -> Tensor:
    if all_reduce:
        all_reduce(share)
    return share


class CudaBackend(Backend):
    """Embeddings come in fp32, so the residual stream of every model is fp32 too."""

    prefill_chunk = 1024

    def __init__(self, gpu: Gpu, bits: int | None = None) -> None:
        self._format = Int4Format if bits == 4 else Format
        self.gpu, self.description, self.sampler = gpu, gpu.name, CudaSampler(gpu)
        self.device, self.hardware = gpu.device, (gpu.uuid,)
        self.gpu_memory, self._has_experts = gpu.total_memory, False
        self._samples: dict[str, Quantised] = {}  # a corner of a matrix in each layout
        self._slab_elements = 0

    def format(self, asked: Dtype, stored: torch.dtype | None) -> Format:
        return self._format(held_dtype(asked, stored))

    def compute_dtype(self, weights: Format) -> torch.dtype:
        return weights.dtype

    def linear(self, weight: Matrix, bias: Tensor | None, held: Format) -> LinearKernel:
        bias = None if bias is None else self._place(bias.to(held.dtype))
        if isinstance(values := self._hold(weight, held), Tensor):
            return Linear(values, bias)
        self._slab_elements = max(self._slab_elements, min(SLAB, values.shape[0]) * values.shape[1])
        return QuantisedLinear(values, None if bias is None else bias.float(), held.dtype)

    def join(self, parts: Sequence[LinearKernel]) -> Joined:
        return Joined(parts)

    def experts(
        self, up: Matrix, down: Matrix, held: Format, biases: Biases = (None, None)
    ) -> Experts:
        self._has_experts = True
        placed = (None if each is None else self._place(each.float()) for each in biases)
        return Experts(self._hold(up, held), self._hold(down, held), held.dtype, *placed)

    def by_head(self, weights: Tensor, held: Format) -> Kernel:
        placed = self._place(weights.to(held.dtype)).mT
        return lambda x: torch.bmm(x.to(held.dtype).transpose(0, 1), placed).transpose(0, 1)

    def norm(self, weights: NormWeights, dtype: torch.dtype) -> Kernel:
        return lambda x: add_and_norm(x.contiguous(), None, None, weights, dtype)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return activate(x.contiguous(), activation, gated=False)

    def fuse(self, parts: LayerParts, attention: Attention) -> FusedKernel:
        return FusedKernel(parts)

    def fuse_mlp(self, parts: MlpParts, all_reduce: AllReduce, dtype: torch.dtype) -> InPlace:
        norm = self.norm(parts.norm, dtype)
        return lambda hidden: _add_mlp(hidden[0], norm(hidden[0]), parts, all_reduce)

    def executor(
        self, plan: CachePlan, sizes: Sizes, dtype: torch.dtype, capacity: Capacity
    ) -> CudaExecutor:
        self.gpu.claim(sum(self._sampling_bytes(capacity, dtype)))
        return CudaExecutor(self.gpu, plan, sizes, dtype, capacity)

    def check_kernels(self, plan: CachePlan, dtype: torch.dtype) -> None:
        check_kernels(
            self.gpu, plan, dtype, [*self._samples.values()], has_experts=self._has_experts
        )

    def upload(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            return tensor.to(self.device)
        return self.gpu.upload(tensor, torch.empty_like(tensor, device=self.device))

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        return self.gpu.download(tensor) if tensor.device == self.device else lambda: tensor

    def logit_rows(self, capacity: Capacity) -> int:
        return max(1 + MAX_NODES, capacity.max_batch * ROWS_PER_SEQUENCE)

    def working_bytes(self, capacity: Capacity, dtype: torch.dtype) -> int:
        """Graphs share their memory, and a draft's also hold its logits."""
        slabs = 2 * self._slab_elements  # the next is made before the last is freed
        activations = (most_rows(capacity) * capacity.row_elements + slabs) * dtype.itemsize
        plain, processed = self._sampling_bytes(capacity, dtype)
        return max(activations, plain * capacity.is_draft) + plain + processed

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

    def _sampling_bytes(self, capacity: Capacity, dtype: torch.dtype) -> tuple[int, int]:
        """For a full batch's logits with the kernels' scratch memory, and for logits processors."""
        rows, vocab = self.logit_rows(capacity), capacity.vocab_size
        logits = capacity.logit_copies * rows * vocab * dtype.itemsize
        scratch = 4 * MOST_TEAMS * team_words(vocab, self.gpu.processors)
        return logits + scratch, MOST_PROCESSED * vocab * (dtype.itemsize + 4)

    def _hold(self, weight: Matrix, held: Format) -> Tensor | Packed:
        if isinstance(held, Int4Format) and isinstance(weight, Tensor):
            weight = weight.to(self.device)  # where rounding takes no time
        if isinstance(encoded := held.encode(weight), Tensor):
            return self._place(encoded)
        if (key := f"{encoded.layout}") not in self._samples:
            self._samples[key] = encoded.by_outputs(
                lambda each: each.flatten(0, -2)[:40].to("cpu", copy=True)
            )
        return Packed.of(encoded, self.device)

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, copy=True, memory_format=torch.contiguous_format)
