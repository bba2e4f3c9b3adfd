"""How a matrix is held in memory. Only the loader, the memory plan and the kernels ask."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from draftwire.serving.cgroups import usable_cores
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

LEAST_HALF = 2**-24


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

    group_bytes = 16 + 4

    def held_bytes(self, shape: tuple[int, ...]) -> int:
        if _is_router(shape):
            return super().held_bytes(shape)
        return math.prod(shape[:-1]) * -(-shape[-1] // GROUP) * self.group_bytes

    def encode(self, weight: Matrix) -> Matrix:
        if _is_router(weight.shape) or self._keeps(weight):
            return super().encode(weight)
        *experts, outputs, inputs = weight.shape
        piece = 2**19 if isinstance(weight, Quantised) or weight.is_cpu else 2**25  # fits a cache
        step = max(1, piece // (inputs * math.prod(experts)))

        def encode_from(first: int) -> Quantised:
            rows = _outputs(weight, slice(first, first + step))
            if missing := -inputs % GROUP:
                rows = torch.cat([rows, rows[..., -1:].repeat_interleave(missing, -1)], -1)
            return self._round(torch.unflatten(rows, -1, (-1, GROUP))).narrow_inputs(range(inputs))

        with ThreadPoolExecutor(usable_cores()) as threads:
            return concatenate([*threads.map(encode_from, range(0, outputs, step))])

    def _keeps(self, weight: Matrix) -> bool:
        return isinstance(weight, Quantised) and weight.coding.bits <= 5

    def _round(self, groups: Tensor) -> Quantised:
        """It may change `groups`."""
        offsets = groups.amin(-1).half()
        scales = ((groups.amax(-1) - offsets) / 15).half().clamp(min=LEAST_HALF)
        codes = _codes(groups.sub_(offsets.float()[..., None]), scales, Coding(4))
        return Quantised(Coding(4), codes, (Factor(scales, GROUP),), (Factor(offsets, GROUP),))


@dataclass(frozen=True)
class Int5Format(Int4Format):
    """With no offset: a group's largest weight takes the lowest code. Quantised weights stay."""

    group_bytes = 20 + 2

    def _keeps(self, weight: Matrix) -> bool:
        return isinstance(weight, Quantised)

    def _round(self, groups: Tensor) -> Quantised:
        low, high = groups.amin(-1), groups.amax(-1)
        scales = (torch.where(high > -low, high, low) / -16).half()
        scales = scales.masked_fill(scales == 0, LEAST_HALF)
        return Quantised(centred(5), _codes(groups, scales, centred(5)), (Factor(scales, GROUP),))


ROUNDED: dict[int | None, type[Format]] = {
    None: Format,
    8: Int8Format,
    5: Int5Format,
    4: Int4Format,
}


def _is_router(shape: tuple[int, ...]) -> bool:
    return 16 * shape[-2] <= shape[-1]


def _outputs(weight: Matrix, run: slice) -> Tensor:
    """A copy, in fp32."""
    if isinstance(weight, Tensor):
        return weight[..., run, :].to(
            torch.float32, copy=True, memory_format=torch.contiguous_format
        )
    return weight.by_outputs(lambda each: each[..., run, :]).dequantise()


def _codes(groups: Tensor, scales: Tensor, coding: Coding) -> Tensor:
    steps = groups.div_(scales.float()[..., None]).add_(coding.zero + 0.5)
    return steps.clamp_(0, 2**coding.bits - 1).to(torch.int8).view(torch.uint8).flatten(-2)
