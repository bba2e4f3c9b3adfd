"""The operations that a device supplies. reference.py is their specification."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from draftwire.cache.kv import Attention, Recurrence
from draftwire.cache.pages import Move
from draftwire.cache.plan import CachePlan, Sizes
from draftwire.cache.span import Run, Span
from draftwire.sampling.tree import MAX_NODES
from draftwire.sampling.verification import Sampler
from draftwire.settings import Dtype
from draftwire.weights.formats import Format
from draftwire.weights.quantised import Matrix

Kernel = Callable[[Tensor], Tensor]  # from [rows, inputs] to [rows, outputs]
Angles = tuple[Tensor, Tensor]  # RoPE's cosines and sines, each [1, rows, rotary_dim]
# Takes rows, each one's experts [rows, top_k], and what lies between an expert's two products.
# Gives [rows * top_k, width].
ExpertsKernel = Callable[[Tensor, Tensor, Kernel], Tensor]
InPlace = Callable[[Tensor], None]
AllReduce = InPlace | None  # for the output of each half of a layer, if that is a shard
Biases = tuple[Tensor | None, Tensor | None]  # of those two products, each [experts, outputs]


class Activation(Enum):
    SILU = auto()
    GELU = auto()
    GELU_TANH = auto()


class LinearKernel(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """Its outputs and inputs."""

    def __call__(self, x: Tensor) -> Tensor: ...

    def rows(self, indices: Tensor) -> Tensor:
        """Uses the weight as an embedding, so that a tied table is held once. Gives fp32."""


class NormWeights(NamedTuple):
    """Of an RMS norm or, with a bias, a layer norm. They are fp32."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None


class DeltaWeights(NamedTuple):
    """Of a gated delta-net layer. They are fp32."""

    convolution: Tensor  # [taps, channels], with the oldest token's first
    rates: Tensor  # a head's state decays by exp(-rate * softplus(a + bias))
    biases: Tensor
    norm: Tensor  # of each head's output, before its gate
    epsilon: float


class MlpParts(NamedTuple):
    """It is gated if `up` gives twice what `down` takes: the gate, then what that multiplies."""

    norm: NormWeights
    up: Any  # this and `down` are the backend's own linear kernels
    activation: Activation
    down: Any
    out_norm: NormWeights | None


class LayerParts(NamedTuple):
    """A decoder layer of Llama's shape. Each half does `hidden += out_norm(half(norm(hidden)))`."""

    norm: NormWeights
    qkv: Any
    head_norms: tuple[NormWeights, NormWeights] | None  # of each query and key, before RoPE
    output: Any
    out_norm: NormWeights | None
    mlp: MlpParts | None  # None leaves the second half to the caller
    all_reduce: AllReduce
    gate: Any = None  # a product of the normed input, whose sigmoid scales attention's result


class Batch(ABC):
    """The rows of one pass, as a model sees them. A GPU adds rows of padding."""

    tokens: Tensor  # [rows]
    positions: Tensor
    inputs: Tensor  # [rows, width]: what a head is given beside its tokens

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Stores the next layer's KV, and attends to its cache. All are [rows, heads, head_dim].

        The nth call of a pass is the nth layer. A query with no heads only stores. The options
        are what transformers passes along. Apart from the sinks, `s_aux`, they are known from the
        layer's `Attention` by now. Latent values, and so the result, are narrower than their keys.
        """

    @abstractmethod
    def recur(self, rows: Tensor, shape: Recurrence, weights: DeltaWeights) -> Tensor:
        """Runs the next recurrent layer, from [rows, row_width] to [rows, values]."""


class Hidden(NamedTuple):
    states: Tensor  # [rows, width]: the input of the LM head
    aux: Tensor | None = None  # the auxiliary hidden states, in bf16: [layers, rows, width]


Forward = Callable[[Batch], Hidden]


@dataclass(frozen=True)
class Capacity:
    """What the largest pass needs room for."""

    max_batch: int
    prefill_chunk: int
    row_elements: int  # the most values that one row has at once
    vocab_size: int
    logit_copies: int
    is_draft: bool = False


class KvRows(Protocol):
    """A cache's slots as rows of bf16, laid out as KvFormat in speculation.proto says."""

    width: int

    def read(self, runs: Sequence[Run]) -> Tensor: ...

    def write(self, run: Run, rows: Tensor) -> None: ...


class Executor(ABC):
    """One model's paged cache, and the passes over it."""

    kv_rows: KvRows | None = None  # if its KV can be copied to and from another's

    def prepare(self, forward: Forward, input_width: int = 0) -> None:  # noqa: B027 - for a GPU
        """Must precede runs of `forward`. Call it again if what that does has changed."""

    def warm_up(self, forward: Forward, span: Span, inputs: Tensor | None) -> Hidden:
        """The first run. It raises StartupError if what `prepare` made gives wrong results."""
        return self.run(forward, [span], inputs)

    @abstractmethod
    def run(self, forward: Forward, spans: Sequence[Span], inputs: Tensor | None = None) -> Hidden:
        """Gives the states of the spans' logit_rows, and the auxiliary ones of all their rows.

        A span may attend to pages that an earlier span of the same call fills.
        """

    @abstractmethod
    def move(self, paths: Sequence[Sequence[Move]]) -> None:
        """Makes the moves of several sequences, each as one `PageTable.keep` gave them."""


class Backend(ABC):
    description: str
    hardware: tuple[str, ...]  # as in a drafter's hello
    device: torch.device
    sampler: Sampler
    prefill_chunk: int  # the default
    mixes_types = False  # whether each matrix may keep its own
    gpu_memory = 0  # in bytes. A device that has any also works while the host goes on.

    @abstractmethod
    def format(self, asked: Dtype, stored: torch.dtype | None) -> Format:
        """How it holds a matrix of this stored type."""

    @abstractmethod
    def compute_dtype(self, weights: Format) -> torch.dtype:
        """The type of the KV, and of what its kernels give."""

    @abstractmethod
    def linear(self, weight: Matrix, bias: Tensor | None, held: Format) -> LinearKernel: ...

    @abstractmethod
    def join(self, parts: Sequence[Any]) -> LinearKernel:
        """One that gives the outputs of several of its own, side by side."""

    @abstractmethod
    def experts(
        self, up: Matrix, down: Matrix, held: Format, biases: Biases = (None, None)
    ) -> ExpertsKernel:
        """Both are [experts, outputs, inputs]."""

    @abstractmethod
    def by_head(self, weights: Tensor, held: Format) -> Kernel:
        """A matrix [outputs, inputs] for each head, of rows that are [rows, heads, inputs]."""

    @abstractmethod
    def norm(self, weights: NormWeights, dtype: torch.dtype) -> Kernel: ...

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation) -> Tensor: ...

    @abstractmethod
    def fuse(
        self, parts: LayerParts, attention: Attention
    ) -> Callable[[Tensor, Angles | None, Any], None]:
        """The layer as one call, which updates fp32 [1, rows, width] in place, for its Batch."""

    @abstractmethod
    def fuse_mlp(self, parts: MlpParts, all_reduce: AllReduce, dtype: torch.dtype) -> InPlace:
        """The same, for the second half alone."""

    @abstractmethod
    def executor(
        self, plan: CachePlan, sizes: Sizes, dtype: torch.dtype, capacity: Capacity
    ) -> Executor: ...

    def check_kernels(  # noqa: B027 - the tests run the very kernels that a CPU gets
        self, plan: CachePlan, dtype: torch.dtype
    ) -> None:
        """Once a model has loaded. Raises StartupError, naming a kernel that is wrong here."""

    def upload(self, tensor: Tensor) -> Tensor:
        """From the host, or from another device, to its own. It does not wait."""
        return tensor.cpu()

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts a copy to the host. Any thread may call what it gives, to wait for that copy."""
        return lambda: tensor

    def logit_rows(self, capacity: Capacity) -> int:
        """How many roots and nodes of one pass there is room for."""
        return capacity.max_batch * (1 + MAX_NODES)

    def working_bytes(self, capacity: Capacity, dtype: torch.dtype) -> int:
        """An estimate of what to set aside, beyond the weights and the KV, for the largest pass."""
        return 0

    @abstractmethod
    def free_memory(self) -> int: ...

    def synchronize(self) -> None:  # noqa: B027 - a CPU's work is done when its call returns
        """Waits for all the work that has been asked for."""

    @contextmanager
    def timing(self) -> Iterator[Callable[[], float]]:
        """Gives a function that tells when the block's work was done, by `time.perf_counter`.

        It waits for nothing, so call it after a result that follows that work has been read.
        """
        yield lambda: end
        end: float = time.perf_counter()
