"""Reads the tensors of targets, draft models and heads, one at a time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftwire.weights.naming import Naming, Part
from draftwire.weights.repository import Repository

Progress = Callable[[str], None]

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Cut(NamedTuple):
    """The part of a tensor that is held: these ranges along an axis, joined."""

    axis: int
    ranges: tuple[range, ...]


@dataclass(frozen=True)
class Stored:
    """A tensor that a model needs from its checkpoint."""

    name: str
    shape: tuple[int, ...]
    tied_to: tuple[str, ...] = ()  # these serve if the checkpoint lacks it
    cut: Cut | None = None
    is_float: bool = True

    @property
    def held_shape(self) -> tuple[int, ...]:
        if not self.cut:
            return self.shape
        axis, ranges = self.cut
        return (*self.shape[:axis], sum(map(len, ranges)), *self.shape[axis + 1 :])


class _Entry(NamedTuple):
    naming: Naming
    parts: list[Part]
    dtypes: set[torch.dtype | str]  # a type that is no float of ours is known by its name


class Weights:
    """A file is mapped anew for every tensor, and unmapped when that is dropped.

    With `from_pretrained` the whole file would stay resident beside our own copy.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._entries: dict[str, _Entry] = {}
        self._unread: set[str] = set()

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

        for file in repository.weight_files(self._progress, wanted=names, pickles=pickles):
            try:
                contents = _contents(file)
            except SafetensorError as error:
                raise repository.damage(file.name, error) from error
            for part, dtype in contents:
                for name in names(part.name):
                    entry = self._entries.setdefault(name, _Entry(naming, [], set()))
                    entry.parts.append(part)
                    entry.dtypes.add(dtype)
                    self._unread.add(name)
        return self

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def find(self, stored: Stored) -> str:
        """The name under which the checkpoint has it."""
        if name := next(filter(self.__contains__, (stored.name, *stored.tied_to)), None):
            return name
        raise ValueError(f"it lacks the tensor {stored.name}")

    def dtype(self, tensors: Iterable[Stored]) -> torch.dtype:
        """The type that holds all of these exactly, whatever the config claims."""
        found = {dtype for each in tensors for dtype in self._entries[self.find(each)].dtypes}
        only = found.pop() if len(found) == 1 else None
        return only if isinstance(only, torch.dtype) else torch.float32

    def read(self, stored: Stored) -> Tensor:
        """The part of it that is held. It may still map its file."""
        naming, parts, dtypes = self._entries[name := self.find(stored)]
        if stored.is_float and (other := next((e for e in dtypes if isinstance(e, str)), None)):
            raise ValueError(f"{parts[0].name} is stored as {other}, not as BF16, F16 or F32")
        tensor = naming.convert(name, parts)
        if tensor.shape != stored.shape:
            found, expected = list(tensor.shape), list(stored.shape)
            raise ValueError(f"{name} is {found}, but its config says {expected}")
        if cut := stored.cut:
            pieces = [tensor.narrow(cut.axis, each.start, len(each)) for each in cut.ranges]
            tensor = torch.cat(pieces, cut.axis)
        self._unread.discard(name)
        self._progress(f"loading weights, {1 - len(self._unread) / len(self._entries):.0%}")
        return tensor

    def require_all_read(self) -> None:
        if self._unread:
            name = self._entries[min(self._unread)].parts[0].name
            raise ValueError(f"its tensor {name} has no place in the model")


def _contents(file: Path) -> list[tuple[Part, torch.dtype | str]]:
    if file.suffix != ".bin":
        with safe_open(file, "pt") as opened:
            kinds = {name: opened.get_slice(name).get_dtype() for name in opened.offset_keys()}
        return [(Part(n, partial(_read, file, n)), FLOATS.get(k, k)) for n, k in kinds.items()]
    try:
        tensors = torch.load(file, "cpu", weights_only=True)
    except UnpicklingError:
        raise ValueError(f"{file.name} holds more than weights, or is damaged") from None
    return [
        (Part(name, each.detach), each.dtype if each.dtype in FLOATS.values() else str(each.dtype))
        for name, each in tensors.items()
    ]


def _read(file: Path, name: str) -> Tensor:
    with safe_open(file, "pt") as opened:
        tensor: Tensor = opened.get_tensor(name)
    return tensor
