"""How a matrix is held in memory. Only the loader, the memory plan and the kernels ask."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Encoded(NamedTuple):
    values: Tensor  # [outputs, inputs]
    scales: Tensor | None = None  # one for each output


@dataclass(frozen=True)
class Format:
    """Floating-point numbers of one type."""

    dtype: torch.dtype

    def held_bytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * self.dtype.itemsize

    def encode(self, weight: Tensor) -> Encoded:
        return Encoded(weight.to(self.dtype))


@dataclass(frozen=True)
class Int8Format(Format):
    """Rounded to whole numbers, with a scale for each output. It is for drafts only."""

    def held_bytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[:-1]) * (shape[-1] + 4)

    def encode(self, weight: Tensor) -> Encoded:
        """It works in pieces, to need little memory."""
        scales = torch.maximum(weight.amax(1), -weight.amin(1)).float().clamp(min=1e-30) / 127
        pieces = zip(torch.split(weight, 1024), torch.split(scales[:, None], 1024), strict=True)
        whole = [(rows / own).round().to(torch.int8) for rows, own in pieces]
        return Encoded(torch.cat(whole), scales)
