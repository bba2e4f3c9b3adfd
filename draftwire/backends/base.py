"""What the model runner needs of a device, and the choice of one."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from draftwire.cache.pages import Move
from draftwire.cache.span import Span
from draftwire.distributed.group import Group
from draftwire.models.blueprint import Blueprint
from draftwire.sampling.verification import Sampler
from draftwire.settings import Dtype, ModelSettings
from draftwire.weights.loader import Weights

OLDEST_GPU = (8, 0)


@dataclass(frozen=True)
class Capacity:
    pages: int
    max_batch: int
    prefill_chunk: int


class Model(ABC):
    """A loaded model."""

    taps: tuple[int, ...] = ()
    features: Tensor  # of the last pass, in bf16: [taps, rows, width]

    def tap(self, taps: tuple[int, ...]) -> None:
        """Has later passes keep these hidden states, numbered as FeatureNeeds describes."""
        self.taps = taps

    @abstractmethod
    def allocate(self, capacity: Capacity) -> None:
        """Makes the KV cache and all else that a pass needs. It is called once, before any."""

    @abstractmethod
    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Returns [sum of the spans' logit_rows, vocab], which the device may still be writing.

        A span may attend to pages that an earlier span of the same call fills.
        """

    @abstractmethod
    def move(self, paths: Sequence[Sequence[Move]]) -> None:
        """Makes the moves of several sequences, each as one `PageTable.keep` gave them."""


class Backend(ABC):
    description: str
    hardware: tuple[str, ...]  # as in a drafter's hello
    where: torch.device
    sampler: Sampler
    prefill_chunk: int  # the default
    draft_kv_bytes: int | None = None  # the most that a draft's KV takes by default

    @abstractmethod
    def dtypes(self, asked: Dtype, stored: torch.dtype | None) -> tuple[torch.dtype, torch.dtype]:
        """How the weights and the KV are held."""

    def working_bytes(
        self, blueprint: Blueprint, dtype: torch.dtype, max_batch: int, prefill_chunk: int
    ) -> int:
        """An estimate of what to set aside, beyond the weights and the KV, for the largest pass."""
        return 0

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all the work that has been asked for."""

    @contextmanager
    def timing(self) -> Iterator[Callable[[], float]]:
        """Gives a function that tells when the block's work was done, by `time.perf_counter`.

        It waits for nothing, so call it after a result that follows that work has been read.
        """
        yield lambda: end
        end: float = time.perf_counter()

    @abstractmethod
    def linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        """One matrix product on its own, for a draft head. It takes and gives fp32 rows."""

    @abstractmethod
    def load(
        self,
        blueprint: Blueprint,
        weights: Weights,
        dtype: torch.dtype,
        context: int,
        group: Group | None,
    ) -> Model:
        """With a group, the blueprint is this rank's shard."""


def open_backend(settings: ModelSettings, skip: int = 0) -> Backend:
    """Imports only the chosen path: the other's libraries may be absent.

    `skip` passes over the GPUs of a machine's earlier ranks.
    """
    name = settings.device
    if name == "auto":
        usable = torch.cuda.is_available() and torch.cuda.get_device_capability() >= OLDEST_GPU
        name = "cuda" if usable else "cpu"
    if name == "cpu":
        from draftwire.backends.cpu.device import CpuBackend

        return CpuBackend(int8=settings.int8)
    from draftwire.backends.cuda import gpu

    found = gpu.Gpu(f"cuda:{int(name.partition(':')[2] or 0) + skip}" if skip else name)
    from draftwire.backends.cuda.device import CudaBackend

    return CudaBackend(found)
