"""Reads a head's tensors, and those that it borrows from its target."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from draftwire.models.families import tensor_name
from draftwire.models.skeleton import blueprint_of
from draftwire.protocol.speculation import FeatureNeeds
from draftwire.settings import ModelSettings
from draftwire.weights.checkpoint import Checkpoint
from draftwire.weights.repository import Repository

Progress = Callable[[str], None]


class Tensors:
    """Hands out each tensor once, after checking its shape. Nothing is read before that."""

    def __init__(self, files: Iterable[Path], rename: Callable[[str], str | None]) -> None:
        """`rename` gives our name for a stored tensor, or None to leave it out."""
        self._unread: dict[str, tuple[str, Callable[[], Tensor]]] = {}
        for file in files:
            for stored, read in _contents(file).items():
                if name := rename(stored):
                    self._unread[name] = stored, read

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._unread:
            raise ValueError(f"it lacks the tensor {name}")
        stored, read = self._unread.pop(name)
        tensor = read()
        if tensor.shape != shape:
            raise ValueError(f"{stored} is {list(tensor.shape)}, where {list(shape)} would fit")
        if name not in ("d2t", "t2d") and not (tensor.is_floating_point() and tensor.itemsize > 1):
            raise ValueError(f"{stored} is stored as {tensor.dtype}")
        return tensor

    def require_all_read(self) -> None:
        if self._unread:
            raise ValueError(
                f"its tensor {min(self._unread.values())[0]} has no place in the draft"
            )


def head_tensors(repository: Repository, progress: Progress) -> Tensors:
    """By the names of the speculators layout."""

    def rename(stored: str) -> str | None:
        name = stored.removeprefix("model.").replace("midlayer.", "layers.0.")
        return None if name.startswith("verifier_") or name.endswith("inv_freq") else name

    return Tensors(repository.weight_files(progress, pickles=True), rename)


class Target:
    """The model that a head drafts for. Only the files with the tensors asked for are fetched."""

    def __init__(self, settings: ModelSettings, progress: Progress) -> None:
        self.checkpoint, self._progress = Checkpoint(settings.name, settings.revision), progress
        self._plan = plan = blueprint_of(self.checkpoint.config)
        self.layers, self.width, self.vocab_size = len(plan.layers), plan.width, plan.vocab_size
        self.context = plan.context

    def needs(self, layers: Iterable[int]) -> FeatureNeeds:
        return FeatureNeeds(tuple(layers), self.layers, self.width)

    def require(self, what: str, drafts: object, targets: object) -> None:
        if drafts != targets:
            raise ValueError(
                f"it was made for another target: its {what} is {drafts},"
                f" and that of {self.checkpoint.name} is {targets}"
            )

    def embedding(self) -> Tensor:
        name, shape, _ = self._plan.embedding.weights[0]
        with self.checkpoint.reading():
            return self.tensors(name).take(name, *shape)

    def lm_head(self) -> Tensor:
        name, shape, _ = self._plan.head.weights[0]
        with self.checkpoint.reading():
            stored = self.tensors(name)
            return (
                self.embedding()
                if self._plan.tied and name not in stored
                else stored.take(name, *shape)
            )

    def tensors(self, prefix: str) -> Tensors:
        def rename(stored: str) -> str | None:
            name = tensor_name(self.checkpoint.config, stored)
            return name if name and name.startswith(prefix) else None

        return Tensors(self.checkpoint.weight_files(self._progress, wanted=rename), rename)


def _contents(file: Path) -> dict[str, Callable[[], Tensor]]:
    if file.suffix == ".bin":
        try:
            tensors = torch.load(file, "cpu", weights_only=True)
        except UnpicklingError:
            raise ValueError(f"{file.name} holds more than weights, or is damaged") from None
        return {name: tensor.detach for name, tensor in tensors.items()}
    opened: Any = safe_open(file, "pt")
    return {name: partial(opened.get_tensor, name) for name in opened.offset_keys()}
