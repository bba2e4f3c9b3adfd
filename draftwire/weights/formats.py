"""How a matrix is held in memory. Only the loader, the memory plan and the kernels ask."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from draftwire.settings import Dtype
from draftwire.weights.quantised import Factor, Matrix, Quantised, centred


def held_dtype(asked: Dtype, stored: torch.dtype | None) -> torch.dtype:
    return (stored or torch.float32) if asked == Dtype.AUTO else getattr(torch, asked)


@dataclass(frozen=True)
class Format:
    """Floating-point numbers of one type. A quantised matrix stays as it is stored."""

    dtype: torch.dtype

    def held_bytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * self.dtype.itemsize

    def encode(self, weight: Matrix) -> Matrix:
        return weight if isinstance(weight, Quantised) else self._encode(weight)

    def _encode(self, weight: Tensor) -> Matrix:
        return weight.to(self.dtype)


@dataclass(frozen=True)
class Int8Format(Format):
    """Rounded to whole numbers, with a scale for each output. It is for drafts only."""

    def held_bytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[:-1]) * (shape[-1] + 4 * -(-shape[-1] // 256))

    def _encode(self, weight: Tensor) -> Quantised:
        """It works in pieces, to need little memory."""
        most = torch.maximum(weight.amax(-1, keepdim=True), -weight.amin(-1, keepdim=True))
        scales = most.float().clamp(min=1e-30) / 127
        pieces = zip(torch.split(weight, 1024, -2), torch.split(scales, 1024, -2), strict=True)
        codes = [((rows / own).round() + 128).to(torch.uint8) for rows, own in pieces]
        return Quantised(centred(8), torch.cat(codes, -2), (Factor(scales, weight.shape[-1]),))
