"""Reads a checkpoint's tensors one at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from draftwire.settings import Dtype


class Weights:
    """Hands out each tensor once, as bf16 or fp32, for the skeleton's module that it belongs to.

    A file is mapped anew for every tensor and unmapped when that is dropped. With
    `from_pretrained` the whole mapped file would stay resident beside our packed copy.
    """

    def __init__(
        self, files: list[Path], skeleton: Any, dtype: Dtype, progress: Callable[[str], None]
    ) -> None:
        self._names = {module: name for name, module in skeleton.named_modules()}
        self._dtype, self._progress = dtype, progress
        self.unread: dict[str, Path] = {}
        for file in files:
            with safe_open(file, "pt") as tensors:
                names = tensors.keys()
            # Older checkpoints store the rotary frequencies, which follow from the configuration.
            self.unread |= {name: file for name in names if not name.endswith("inv_freq")}
        self._count = len(self.unread)
        self.tied = skeleton.config.tie_word_embeddings and "lm_head.weight" not in self.unread

    def weight(self, *modules: Any) -> Tensor:
        """The weights of several modules, one below the other."""
        return self._join(modules, "weight")

    def bias(self, *modules: Any) -> Tensor | None:
        return None if getattr(modules[0], "bias", None) is None else self._join(modules, "bias")

    def _join(self, modules: tuple[Any, ...], kind: str) -> Tensor:
        tensors = [
            self._take(f"{self._names[module]}.{kind}", getattr(module, kind).shape)
            for module in modules
        ]
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

    def _take(self, name: str, shape: torch.Size) -> Tensor:
        if name not in self.unread:
            raise ValueError(f"it lacks the tensor {name}")
        with safe_open(self.unread.pop(name), "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        if tensor.shape != shape:
            raise ValueError(f"{name} is {list(tensor.shape)}, but its config says {list(shape)}")
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise ValueError(f"{name} is stored as {tensor.dtype}")
        self._progress(f"loading weights, {1 - len(self.unread) / self._count:.0%}")
        stays_bf16 = self._dtype == Dtype.AUTO and tensor.dtype == torch.bfloat16
        return tensor.bfloat16() if stays_bf16 or self._dtype == Dtype.BFLOAT16 else tensor.float()
