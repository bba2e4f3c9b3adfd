"""Quantised matrices on a GPU. A kernel widens a tile of weights, and then multiplies by it.

Each output's codes lie in a row of bytes. With 5 or 6 bits, a second array has the bits above the
nibbles. Activations are not rounded.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from draftwire.backends.cuda.jit import jit, jit_for_any, tl, triton
from draftwire.weights.quantised import Factor, Quantised

BLOCK_INPUTS = 64


class Arrays(NamedTuple):
    """A scale or an offset is the product of up to two factors."""

    low: Tensor
    high: Tensor | None
    table: Tensor | None
    scale: Tensor
    rescale: Tensor | None
    offset: Tensor | None
    reoffset: Tensor | None


@dataclass(frozen=True)
class Packed:
    shape: tuple[int, ...]  # [outputs, inputs], after any axis of experts
    arrays: Arrays
    layout: Mapping[str, object]  # the constants of `widened`
    order: Tensor | None

    @classmethod
    def of(cls, weight: Quantised, device: torch.device) -> "Packed":
        def place(values: Tensor) -> Tensor:
            is_exponent = values.dtype == torch.float8_e8m0fnu
            return (
                (values.view(torch.uint8) if is_exponent else values)
                .contiguous()
                .to(device, copy=True)
            )

        def pair(factors: tuple[Factor, ...]) -> list[Factor | None]:
            return [*factors, None, None][:2]

        coding, factors = weight.coding, pair(weight.scales) + pair(weight.offsets)
        codes = pad(weight.codes.to(device), (0, -weight.shape[-1] % BLOCK_INPUTS))
        low = codes if coding.bits == 8 else _pack(codes & 15, 4)
        high = _pack(codes >> 4, coding.bits - 4) if coding.bits in (5, 6) else None
        table = place(coding.values()) if coding.table else None
        arrays = Arrays(place(low), high, table, *(each and place(each.values) for each in factors))  # type: ignore[arg-type]
        widths = tuple(each.width if each else 0 for each in factors)
        layout = {"CODING": (coding.bits, coding.zero, coding.is_float), "WIDTHS": widths}
        return cls(
            (*weight.shape,), arrays, layout, None if weight.order is None else place(weight.order)
        )

    def in_order(self, x: Tensor) -> Tensor:
        return x.contiguous() if self.order is None else x.index_select(1, self.order)


@dataclass(frozen=True)
class QuantisedLinear:
    weight: Packed
    bias: Tensor | None
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    def __call__(self, x: Tensor) -> Tensor:
        weight, x = self.weight, self.weight.in_order(x.to(self.dtype))
        out = x.new_empty(len(x), weight.shape[0])
        # With few rows memory binds, and narrow tiles give every multiprocessor some to read.
        rows, outputs = (16, 32) if len(x) <= 32 or x.itemsize == 4 else (64, 64)
        grid = triton.cdiv(len(x), rows), triton.cdiv(weight.shape[0], outputs)
        blocks = {"BLOCK_ROWS": rows, "BLOCK_OUTPUTS": outputs, "BLOCK_INPUTS": BLOCK_INPUTS}
        _multiply_rows[grid](
            x, len(x), weight.arrays, self.bias, out, *self.shape, **weight.layout, **blocks
        )
        return out

    def rows(self, indices: Tensor) -> Tensor:
        weight, inputs = self.weight, self.shape[1]
        out = torch.empty(len(indices), inputs, dtype=torch.float32, device=indices.device)
        grid = len(indices), triton.cdiv(inputs, BLOCK_INPUTS)
        _read_rows[grid](
            indices.contiguous(), weight.arrays, out, inputs, **weight.layout, BLOCK=BLOCK_INPUTS
        )
        return (
            out if weight.order is None else torch.empty_like(out).index_copy_(1, weight.order, out)
        )


def _pack(codes: Tensor, bits: int) -> Tensor:
    first, *others = torch.unflatten(codes, -1, (-1, 8 // bits)).unbind(-1)
    return sum((each << bits * (1 + index) for index, each in enumerate(others)), first)


@jit
def widened(
    arrays: tl.tensor,
    outputs: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    CODING: tl.constexpr,
    WIDTHS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The weights of `outputs` [n, 1], for BLOCK inputs from the `first`, in fp32."""
    BITS: tl.constexpr = CODING[0]
    codes = _fields(arrays.low, outputs, first, INPUTS, 8 if BITS == 8 else 4, BLOCK)
    if arrays.high is not None:
        codes |= _fields(arrays.high, outputs, first, INPUTS, BITS - 4, BLOCK) << 4
    if arrays.table is not None:
        values = tl.load(arrays.table + codes)
    elif CODING[2]:  # by way of fp16, since only recent GPUs convert FP8
        halves = ((codes & 128) << 8 | (codes & 127) << 7).to(tl.uint16)
        values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        values = (codes - CODING[1]).to(tl.float32)
    # The inputs, in runs that share all their factors.
    RUN: tl.constexpr = 16 if BITS == 6 else 32
    starts = tl.minimum(first + RUN * tl.arange(0, BLOCK // RUN), INPUTS - 1)[None, :]
    values = tl.reshape(values, outputs.shape[0], BLOCK // RUN, RUN)
    values *= _product(arrays.scale, arrays.rescale, outputs, starts, INPUTS, WIDTHS[0], WIDTHS[1])
    if arrays.offset is not None:
        values += _product(
            arrays.offset, arrays.reoffset, outputs, starts, INPUTS, WIDTHS[2], WIDTHS[3]
        )
    return tl.reshape(values, outputs.shape[0], BLOCK)


@jit
def _fields(
    packed: tl.tensor,
    outputs: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    EACH: tl.constexpr = 8 // BITS
    STRIDE: tl.constexpr = (INPUTS + BLOCK - 1) // BLOCK * BLOCK // EACH
    columns = first // BLOCK * (BLOCK // EACH) + tl.arange(0, BLOCK // EACH)
    fields = tl.load(packed + outputs * STRIDE + columns[None, :]).to(tl.int32)
    if BITS < 8:
        fields = tl.interleave(fields & 15, fields >> 4)
    if BITS < 4:
        fields = tl.interleave(fields & 3, fields >> 2)
    if BITS < 2:
        fields = tl.interleave(fields & 1, fields >> 1)
    return fields


@jit
def _product(
    one: tl.tensor,
    other: tl.tensor,
    outputs: tl.tensor,
    starts: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    OTHER_WIDTH: tl.constexpr,
) -> tl.tensor:
    values = _factor(one, outputs, starts, INPUTS, WIDTH)
    if other is not None:
        values *= _factor(other, outputs, starts, INPUTS, OTHER_WIDTH)
    return values[:, :, None]


@jit
def _factor(
    factor: tl.tensor,
    outputs: tl.tensor,
    starts: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    values = tl.load(factor + outputs * ((INPUTS + WIDTH - 1) // WIDTH) + starts // WIDTH)
    if values.dtype == tl.uint8:  # 2 ** (exponent - 127)
        bits = tl.maximum(values.to(tl.int32) << 23, 1 << 22)
        values = bits.to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@jit_for_any("count")
def _multiply_rows(
    x: tl.tensor,
    count: tl.tensor,
    arrays: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    CODING: tl.constexpr,
    WIDTHS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    """Programs with the same outputs start together, and so share their weights in the L2 cache."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    outputs = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    own = tl.minimum(outputs, OUTPUTS - 1).to(tl.int64)
    total = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    for first in range(0, INPUTS, BLOCK_INPUTS):
        inputs = first + tl.arange(0, BLOCK_INPUTS)[None, :]
        left = tl.load(x + rows * INPUTS + inputs, (rows < count) & (inputs < INPUTS), 0.0)
        right = widened(arrays, own[:, None], first, INPUTS, CODING, WIDTHS, BLOCK_INPUTS)
        total = tl.dot(left, tl.trans(right.to(left.dtype)), total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + own)[None, :]
    live = (rows < count) & (outputs[None, :] < OUTPUTS)
    tl.store(out + rows * OUTPUTS + outputs[None, :], total, live)


@jit
def _read_rows(
    indices: tl.tensor,
    arrays: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    CODING: tl.constexpr,
    WIDTHS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    output = tl.load(indices + row).to(tl.int64) + tl.zeros([1, 1], tl.int64)
    inputs = first + tl.arange(0, BLOCK)[None, :]
    weights = widened(arrays, output, first, INPUTS, CODING, WIDTHS, BLOCK)
    tl.store(out + row * INPUTS + inputs, weights, inputs < INPUTS)
