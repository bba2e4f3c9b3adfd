"""Quantised matrices on a GPU. Their weights are widened to the inputs' type, and then multiplied.

Each output's codes lie in a row of bytes. With 5 or 6 bits, a second array has the bits above the
nibbles. With few rows, kernels/cuda/products.cu widens them in registers. With many, arithmetic
binds, so a slab of them is widened in memory for cuBLAS.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from draftwire.backends.cuda import driver
from draftwire.backends.cuda.jit import jit, jit_for_any, tl, triton
from draftwire.weights.quantised import GROUP, Factor, Quantised

BLOCK_INPUTS = 64
FEW_ROWS = 96
SLAB = 4096  # outputs
NUMBERS = driver.FORMATS | {torch.int8: "Int8", torch.float8_e8m0fnu: "Exponent"}
# For so many rows at once: a block's tiles of outputs, its warps, and the blocks at once.
BLOCKS = {8: (1, 8, 3), 16: (2, 8, 2), 32: (2, 8, 1)}


class Groups(NamedTuple):
    """The rows of each expert."""

    pairs: Tensor  # sorted by expert
    bounds: Tensor  # [experts, 2]: where each one's pairs start and end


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
    macros: tuple[str, ...]  # those of kernels/cuda/codes.h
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
        order = None if weight.order is None else place(weight.order)
        return cls((*weight.shape,), arrays, layout, _macros(weight, factors), order)

    def in_order(self, x: Tensor) -> Tensor:
        return x.contiguous() if self.order is None else x.index_select(1, self.order)

    def multiply(
        self, x: Tensor, bias: Tensor | None, groups: Groups | None = None, pairs_per_input: int = 1
    ) -> Tensor:
        """For few rows in 16 bits, or few for each expert. `bias` is in fp32."""
        (*experts, outputs, inputs), rows = self.shape, len(x) * pairs_per_input
        likely = min(len(x), 2 * rows // experts[0]) if groups else rows
        block_rows = next((each for each in BLOCKS if likely <= each), max(BLOCKS))
        tiles, warps, resident = BLOCKS[block_rows]
        macros = (*self.macros, f"ROW_TILES={block_rows // 8}", f"OUTPUT_TILES={tiles}")
        program = driver.Program(driver.SOURCES / "products.cu", 32 * warps, resident, macros)
        shares, x = experts[0] if groups else -(-rows // block_rows), self.in_order(x)
        arguments: dict[str, Tensor | int | None] = {
            "x": pad(x, (0, -inputs % GROUP)) if inputs % GROUP or x.data_ptr() % 16 else x,
            "rows": rows,
            "inputs": inputs,
            "outputs": outputs,
            **self.arrays._asdict(),
            "bias": bias,
            "shares": shares,
            **(groups._asdict() if groups else dict.fromkeys(Groups._fields)),
            "pairs_per_input": pairs_per_input,
            "out": (out := x.new_empty(rows, outputs)),
        }
        grid = shares * triton.cdiv(outputs, 16 * tiles), 1
        driver.start(driver.Launch("product_kernel", grid, x, program, **arguments))
        return out

    def widen(self, outputs: Tensor | range, dtype: torch.dtype) -> Tensor:
        """The weights of these outputs, with their inputs in the stored order."""
        indices, first = (outputs, 0) if isinstance(outputs, Tensor) else (None, outputs.start)
        out = self.arrays.low.new_empty(len(outputs), inputs := self.shape[1], dtype=dtype)
        _widen[triton.cdiv(len(out), 32), triton.cdiv(inputs, BLOCK_INPUTS)](
            indices, first, len(out), self.arrays, out, inputs, **self.layout, BLOCK=BLOCK_INPUTS
        )
        return out


@dataclass(frozen=True)
class QuantisedLinear:
    weight: Packed
    bias: Tensor | None  # in fp32
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    def __call__(self, x: Tensor) -> Tensor:
        weight, x = self.weight, x.to(self.dtype)
        if 0 < len(x) <= FEW_ROWS and x.itemsize == 2:
            return weight.multiply(x, self.bias)
        x, out = weight.in_order(x), x.new_empty(len(x), outputs := self.shape[0])
        for first in range(0, outputs, SLAB):
            slab, own = (
                weight.widen(range(outputs)[first : first + SLAB], x.dtype),
                out[:, first : first + SLAB],
            )
            if self.bias is None:
                torch.mm(x, slab.T, out=own)
            else:
                torch.addmm(self.bias[first : first + SLAB].to(x.dtype), x, slab.T, out=own)
        return out

    def rows(self, indices: Tensor) -> Tensor:
        out, order = self.weight.widen(indices.contiguous(), torch.float32), self.weight.order
        return out if order is None else torch.empty_like(out).index_copy_(1, order, out)


def _macros(weight: Quantised, factors: list[Factor | None]) -> tuple[str, ...]:
    def kind(factor: Factor) -> str:
        width = factor.width if factor.width < weight.shape[-1] else 0
        return f"Factor<{NUMBERS[factor.values.dtype]},{width}>"

    coding, names = weight.coding, ("SCALE", "RESCALE", "OFFSET", "REOFFSET")
    return (
        f"BITS={coding.bits}",
        f"ZERO={coding.zero}",
        f"IS_FLOAT={coding.is_float:d}",
        f"HAS_TABLE={bool(coding.table):d}",
        *(f"{name}={kind(e) if e else 'Absent'}" for name, e in zip(names, factors, strict=True)),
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


@jit_for_any("first_output", "count")
def _widen(
    indices: tl.tensor,
    first_output: tl.tensor,
    count: tl.tensor,
    arrays: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    CODING: tl.constexpr,
    WIDTHS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, first = tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32), tl.program_id(1) * BLOCK
    outputs = first_output + tl.minimum(rows, count - 1)
    if indices is not None:
        outputs = tl.load(indices + outputs).to(tl.int64)
    inputs = first + tl.arange(0, BLOCK)[None, :]
    weights = widened(arrays, outputs[:, None], first, INPUTS, CODING, WIDTHS, BLOCK)
    tl.store(
        out + rows[:, None] * INPUTS + inputs, weights, (rows[:, None] < count) & (inputs < INPUTS)
    )
