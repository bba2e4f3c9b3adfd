"""Reads the tensors of targets, draft models and heads, one at a time."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

import torch
from torch import Tensor

from draftwire.weights.naming import Naming, Part
from draftwire.weights.quantised import Matrix, Quantised
from draftwire.weights.repository import Progress, Repository
from draftwire.weights.tensors import stored_parts


class Cut(NamedTuple):
    """The part of a tensor that is held: these ranges along an axis, joined."""

    axis: int
    ranges: tuple[range, ...]

    def of(self, tensor: Tensor) -> Tensor:
        pieces = [tensor.narrow(self.axis, each.start, len(each)) for each in self.ranges]
        return torch.cat(pieces, self.axis)


@dataclass(frozen=True)
class Stored:
    """A tensor that a model needs from its checkpoint."""

    name: str
    shape: tuple[int, ...]
    tied_to: tuple[str, ...] = ()  # these serve if the checkpoint lacks it
    cut: Cut | None = None
    is_float: bool = True
    is_widened: bool = False  # it is held as floating point, even if it is stored quantised

    @property
    def held_shape(self) -> tuple[int, ...]:
        if not self.cut:
            return self.shape
        axis, ranges = self.cut
        return (*self.shape[:axis], sum(map(len, ranges)), *self.shape[axis + 1 :])


class _Entry(NamedTuple):
    naming: Naming
    parts: list[Part]


class Weights:
    """A file is mapped anew for every tensor, and unmapped when that is dropped.

    With `from_pretrained` the whole file would stay resident beside our own copy.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._entries: dict[str, _Entry] = {}
        self._unread: set[str] = set()
        self._samples: dict[str, bytes] = {}
        self.has_quantised_gguf = False

    def add(
        self,
        repository: Repository,
        naming: Naming,
        wanted: Callable[[str], object] = bool,
        *,
        pickles: bool = False,
    ) -> "Weights":
        """Takes on the tensors whose names in the model are `wanted`, and fetches their files."""

        def names(stored: str) -> list[str]:
            return [name for name in naming.names(stored) if wanted(name)]

        for part in stored_parts(repository, self._progress, names, pickles=pickles):
            for name in names(part.name):
                self._entries.setdefault(name, _Entry(naming, [])).parts.append(part)
                self._unread.add(name)
                self.has_quantised_gguf |= bool(repository.gguf and part.quantised_bytes)
        return self

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def find(self, stored: Stored) -> str:
        """The name under which the checkpoint has it."""
        if name := next(filter(self.__contains__, (stored.name, *stored.tied_to)), None):
            return name
        raise ValueError(f"it lacks the tensor {stored.name}")

    def dtype(self, tensors: Iterable[Stored]) -> torch.dtype:
        """The type that holds all these exactly, whatever the config claims, if not quantised."""
        found = {part.dtype for each in tensors for part in self._parts(each) if part.dtype}
        only = torch.float32 if len(found) > 1 else found.pop() if found else torch.bfloat16
        return only if isinstance(only, torch.dtype) else torch.float32

    def quantised_bytes(self, stored: Stored) -> int:
        """Of the part of a matrix that is held, or 0 if it is not quantised."""
        naming, parts = self._entries[self.find(stored)]
        whole = sum(each.quantised_bytes // len(naming.names(each.name)) for each in parts)
        return whole * math.prod(stored.held_shape) // math.prod(stored.shape)

    def read(self, stored: Stored) -> Tensor:
        """The part of it that is held. It may still map its file."""
        tensor = self.read_matrix(stored)
        return tensor if isinstance(tensor, Tensor) else tensor.dequantise()

    def read_matrix(self, stored: Stored, *, is_transposed: bool = False) -> Matrix:
        """As `read`, but by its outputs, and quantised if it is stored so."""
        naming, parts = self._entries[name := self.find(stored)]
        if stored.is_float and (other := next((e for e in parts if type(e.dtype) is str), None)):
            raise ValueError(f"{other.name} is stored as {other.dtype}, not as BF16, F16 or F32")
        matrix = naming.convert(name, parts)
        found = list(matrix.shape)
        if is_transposed and isinstance(matrix, Quantised):
            if not all(each.is_by_outputs for each in parts):
                raise ValueError(f"{name} is quantised, and stored by its inputs, not its outputs")
            found[-2:] = found[-1], found[-2]
        if found != list(stored.shape):
            raise ValueError(f"{name} is {found}, but its config says {list(stored.shape)}")
        self._unread.discard(name)
        self._samples[name] = _sample(matrix)
        self._progress(f"loading weights, {1 - len(self._unread) / len(self._entries):.0%}")
        if isinstance(matrix, Quantised):
            return _held_part(matrix, stored, is_transposed=is_transposed)
        matrix = stored.cut.of(matrix) if stored.cut else matrix
        return matrix.mT if is_transposed else matrix

    def fingerprint(self) -> str:
        """Of the first values of each tensor that was read, whatever the files and their names."""
        return sha256(b"".join(sorted(self._samples.values()))).hexdigest()[:32]

    def require_all_read(self) -> None:
        """AutoGPTQ gave every matrix a bias, of zeros if the model had none."""
        for part in (self._entries[name].parts[0] for name in sorted(self._unread)):
            values = part.read() if part.name.endswith(".bias") else None
            if not isinstance(values, Tensor) or values.any():
                raise ValueError(f"its tensor {part.name} has no place in the model")

    def _parts(self, stored: Stored) -> list[Part]:
        return self._entries[self.find(stored)].parts


def _sample(matrix: Matrix) -> bytes:
    values = matrix if isinstance(matrix, Tensor) else matrix.codes
    row = values[(0,) * (values.ndim - 1)] if values.numel() else values
    return sha256(row.reshape(-1)[:1024].float().cpu().numpy().tobytes()).digest()


def _held_part(matrix: Quantised, stored: Stored, *, is_transposed: bool) -> Quantised:
    if not (cut := stored.cut):
        return matrix
    if (cut.axis == len(stored.shape) - 1) == is_transposed:
        return matrix.by_outputs(cut._replace(axis=-2).of)
    try:
        return matrix.narrow_inputs(*cut.ranges)
    except ValueError as error:
        raise ValueError(f"--tensor-parallel cannot split {stored.name}: {error}") from None
