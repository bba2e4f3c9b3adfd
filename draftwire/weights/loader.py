"""Reads a checkpoint's tensors one at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from draftwire.models.blueprint import Blueprint, Norm, Parameter, Projection
from draftwire.models.families import is_prediction_layer, tensor_name
from draftwire.settings import Dtype

FORMATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class _Entry(NamedTuple):
    file: Path
    name: str  # as it is stored
    dtype: torch.dtype
    is_matrix: bool


class Weights:
    """Hands out each tensor once, or the part that a rank holds.

    Only --dtype bfloat16 rounds any. A file is mapped anew for every tensor and unmapped when
    that is dropped. With `from_pretrained` the whole file would stay resident beside our copy.
    """

    def __init__(
        self, files: list[Path], config: Any, asked: Dtype, progress: Callable[[str], None]
    ) -> None:
        self._asked, self._progress = asked, progress
        self._unread = _index(files, config)
        self._count = len(self._unread)
        self._has_head = "lm_head.weight" in self._unread
        self.stored = _projections_dtype(self._unread)

    def projection(self, plan: Projection, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """The weight, as [outputs, inputs], and the bias. Either may still map its file."""
        parts = [self._take(each).to(dtype) for each in plan.weights]
        weight = parts[0] if len(parts) == 1 else torch.cat(parts)
        biases = [self._take(each).to(dtype) for each in plan.biases]
        bias = torch.cat(biases) if biases and plan.adds_bias else None
        return weight.T if plan.transposed else weight, bias

    def norm(self, plan: Norm) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias in fp32, since adding the offset would round a shorter type."""
        return self.vector(plan.weight) + plan.offset, self.vector(plan.bias) if plan.bias else None

    def vector(self, parameter: Parameter) -> Tensor:
        return self._take(parameter).to(torch.float32, copy=True)

    def is_tied(self, blueprint: Blueprint) -> bool:
        return blueprint.tied and not self._has_head

    def require_all_read(self) -> None:
        if self._unread:
            name = min(entry.name for entry in self._unread.values())
            raise ValueError(f"its tensor {name} has no place in the model")

    def _take(self, parameter: Parameter) -> Tensor:
        if parameter.name not in self._unread:
            raise ValueError(f"it lacks the tensor {parameter.name}")
        entry = self._unread.pop(parameter.name)
        with safe_open(entry.file, "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(entry.name)
        if tensor.shape != parameter.shape:
            found, expected = list(tensor.shape), list(parameter.shape)
            raise ValueError(f"{entry.name} is {found}, but its config says {expected}")
        if cut := parameter.cut:
            parts = [tensor.narrow(cut.axis, each.start, len(each)) for each in cut.ranges]
            tensor = torch.cat(parts, cut.axis)
        self._progress(f"loading weights, {1 - len(self._unread) / self._count:.0%}")
        return tensor.bfloat16() if self._asked == Dtype.BFLOAT16 else tensor


def _index(files: list[Path], config: Any) -> dict[str, _Entry]:
    """The tensors that the files' headers list, by their names in a blueprint."""
    entries: dict[str, _Entry] = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            names = {stored: tensor_name(config, stored) for stored in tensors.offset_keys()}
            for stored, name in names.items():
                if name is None or is_prediction_layer(config, name):
                    continue
                header = tensors.get_slice(stored)
                if (kind := header.get_dtype()) not in FORMATS:
                    raise ValueError(f"{stored} is stored as {kind}, not as BF16, F16 or F32")
                if name in entries:
                    raise ValueError(f"it holds the tensor {name} twice")
                entries[name] = _Entry(file, stored, FORMATS[kind], len(header.get_shape()) > 1)
    return entries


def _projections_dtype(entries: dict[str, _Entry]) -> torch.dtype:
    """The type that holds every matrix and its bias exactly, whatever the config claims."""
    matrices = [name for name, entry in entries.items() if entry.is_matrix]
    biases = {name.removesuffix("weight") + "bias" for name in matrices} & entries.keys()
    found = {entries[name].dtype for name in (*matrices, *biases)}
    return found.pop() if len(found) == 1 else torch.float32
