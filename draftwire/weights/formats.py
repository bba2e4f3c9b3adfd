"""How a matrix is held in memory. Only the loader, the memory plan and the kernels ask."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from draftwire.settings import Dtype
from draftwire.weights.quantised import (
    GROUP,
    Coding,
    Factor,
    Matrix,
    Quantised,
    centred,
    concatenate,
)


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


@dataclass(frozen=True)
class Int4Format(Format):
    """Rounded to 4 bits, with a scale and an offset for each 32 inputs. It is for drafts only.

    It also rounds quantised weights of more than 5 bits. A router is small, and its choices
    matter, so that stays as it is.
    """

    def held_bytes(self, shape: tuple[int, ...]) -> int:
        if _is_router(shape):
            return super().held_bytes(shape)
        return math.prod(shape[:-1]) * -(-shape[-1] // GROUP) * (GROUP // 2 + 4)

    def encode(self, weight: Matrix) -> Matrix:
        if _is_router(weight.shape) or (isinstance(weight, Quantised) and weight.coding.bits <= 5):
            return super().encode(weight)
        *experts, outputs, inputs = weight.shape
        piece = 2**18 if isinstance(weight, Quantised) or weight.is_cpu else 2**25  # fits a cache
        step = max(1, piece // (inputs * math.prod(experts)))
        parts = (_outputs(weight, slice(at, at + step)) for at in range(0, outputs, step))
        return concatenate([_in_4_bits(each) for each in parts])


ROUNDED: dict[int | None, type[Format]] = {None: Format, 8: Int8Format, 4: Int4Format}


def _is_router(shape: tuple[int, ...]) -> bool:
    return 16 * shape[-2] <= shape[-1]


def _outputs(weight: Matrix, run: slice) -> Tensor:
    if isinstance(weight, Tensor):
        return weight[..., run, :].float()
    return weight.by_outputs(lambda each: each[..., run, :]).dequantise()


def _in_4_bits(weight: Tensor) -> Quantised:
    inputs = weight.shape[-1]
    if missing := -inputs % GROUP:
        weight = torch.cat([weight, weight[..., -1:].repeat_interleave(missing, -1)], -1)
    groups = torch.unflatten(weight, -1, (-1, GROUP))
    offsets = groups.amin(-1).half()
    scales = ((groups.amax(-1) - offsets) / 15).half().clamp(min=2**-24)
    steps = (groups - offsets.float()[..., None]).div_(scales.float()[..., None])
    codes = steps.add_(0.5).clamp_(0, 15).to(torch.int8).view(torch.uint8).flatten(-2)[..., :inputs]
    return Quantised(Coding(4), codes, (Factor(scales, GROUP),), (Factor(offsets, GROUP),))
