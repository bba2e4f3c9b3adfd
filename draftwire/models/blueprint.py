"""A model of any family in the one form that both devices run. It names tensors, and holds none."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from draftwire.cache.span import PAGE_SIZE

Rotary = tuple[Tensor, Tensor]  # cosines and sines, each [positions, how much of a head turns]


class Activation(Enum):
    SILU = auto()
    GELU = auto()
    GELU_TANH = auto()


class Cut(NamedTuple):
    """The part of a tensor that one rank holds: these ranges along an axis, joined."""

    axis: int
    ranges: tuple[range, ...]


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]  # as it is stored
    cut: Cut | None = None

    @property
    def held_shape(self) -> tuple[int, ...]:
        if not self.cut:
            return self.shape
        axis, ranges = self.cut
        return (*self.shape[:axis], sum(map(len, ranges)), *self.shape[axis + 1 :])


@dataclass(frozen=True)
class Projection:
    """One matrix product, which gives the outputs of several stored ones side by side."""

    weights: tuple[Parameter, ...]
    biases: tuple[Parameter, ...] = ()
    transposed: bool = False  # stored as [inputs, outputs]
    adds_bias: bool = True  # false if another rank does


@dataclass(frozen=True)
class Norm:
    """An RMS norm or, with a bias, a layer norm."""

    weight: Parameter
    epsilon: float
    bias: Parameter | None = None
    offset: float = 0.0  # added to the stored weight


@dataclass(frozen=True)
class Attention:
    qkv: Projection
    output: Projection
    scale: float
    window: int = 0  # how many positions a row sees, its own included; 0 for all
    cap: float = 0.0  # the soft cap of the scaled scores; 0 for none
    head_norms: tuple[Norm, Norm] | None = None  # of each query and each key, before RoPE
    rope: str | None = None  # a key of the blueprint's rotary tables


@dataclass(frozen=True)
class Mlp:
    """It is gated if `up` has two parts: the gate, and then what that multiplies."""

    up: Projection
    down: Projection
    activation: Activation


@dataclass(frozen=True)
class Grouping:
    """DeepSeek-V3's routing. An expert's score is a sigmoid, and its share `scale` times that.

    Experts are picked by score plus bias, from the `kept` groups whose best two sum highest.
    """

    bias: Parameter
    groups: int
    kept: int
    scale: float


@dataclass(frozen=True)
class Mixture:
    """Scores are a softmax, unless grouped. With `renormalise`, a row's `top_k` sum to 1."""

    router: Projection
    experts: tuple[Mlp, ...]
    top_k: int
    renormalise: bool
    grouping: Grouping | None = None
    shared: Mlp | None = None  # runs for every row, and is added


@dataclass(frozen=True)
class Layer:
    """Each half does `hidden += out_norm(half(norm(hidden)))`."""

    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp | Mixture
    attention_out_norm: Norm | None = None
    mlp_out_norm: Norm | None = None


@dataclass(frozen=True)
class KvShape:
    layers: int
    kv_heads: int
    head_dim: int

    def page_bytes(self, dtype: torch.dtype) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * PAGE_SIZE * dtype.itemsize


@dataclass(frozen=True)
class Blueprint:
    embedding: Projection
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Projection
    tied: bool  # the embedding is the head, unless the checkpoint stores one
    heads: int
    kv: KvShape
    context: int
    parameters: int
    rotary: Callable[[int], dict[str, Rotary]] = lambda _: {}  # makes tables of so many positions
    position_embedding: Projection | None = None
    embedding_scale: float = 1.0
    logit_cap: float = 0.0  # 0 for none

    @property
    def vocab_size(self) -> int:
        return self.embedding.weights[0].shape[0]

    @property
    def width(self) -> int:
        return self.embedding.weights[0].shape[1]
