"""The experts of an MoE layer. Which rows an expert gets is data, so a graph can record it.

A pair is a row and one of its experts, and is numbered row * top_k + rank. Each expert's programs
walk its list of pairs, and end at once if that is empty: only the chosen weights are read.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from draftwire.backends.base import Kernel
from draftwire.backends.cuda.jit import jit, jit_for_any, tl, triton
from draftwire.backends.cuda.quantised import BLOCK_INPUTS, Groups, Packed, widened


@dataclass(frozen=True)
class Experts:
    up: Tensor | Packed  # [experts, outputs, width]
    down: Tensor | Packed  # [experts, width, inner]
    dtype: torch.dtype
    up_bias: Tensor | None = None  # [experts, outputs], in fp32
    down_bias: Tensor | None = None

    def __call__(self, x: Tensor, chosen: Tensor, activate: Kernel) -> Tensor:
        groups, dtype = group(chosen.flatten().int(), self.up.shape[0]), self.dtype
        inner = product(x.to(dtype), self.up, groups, self.up_bias, pairs_per_input=chosen.shape[1])
        active = activate(inner).to(dtype)
        return product(active, self.down, groups, self.down_bias, pairs_per_input=1)


def group(chosen: Tensor, experts: int) -> Groups:
    groups = Groups(torch.empty_like(chosen), chosen.new_empty(experts, 2))
    _group[experts,](chosen, len(chosen), *groups, BLOCK=512)
    return groups


def product(
    x: Tensor,
    weights: Tensor | Packed,
    groups: Groups,
    bias: Tensor | None = None,
    *,
    pairs_per_input: int,
) -> Tensor:
    """Multiplies each pair's row of `x` by its expert's weights. Gives [pairs, outputs]."""
    (experts, outputs, inputs), is_wide = weights.shape, x.itemsize == 4
    if isinstance(weights, Packed) and not is_wide:
        return weights.multiply(x, bias, groups, pairs_per_input)
    out = x.new_empty(len(groups.pairs), outputs)
    block_outputs, block_inputs = 64, 32 if is_wide else 64
    layout: Mapping[str, object] = {"CODING": None, "WIDTHS": None}
    if isinstance(weights, Packed):
        x, layout = weights.in_order(x), weights.layout
        block_outputs, block_inputs = 32, BLOCK_INPUTS
    _multiply[triton.cdiv(outputs, block_outputs), experts](
        x.contiguous(),
        weights.arrays if isinstance(weights, Packed) else weights,
        bias,
        *groups,
        out,
        INPUTS=inputs,
        OUTPUTS=outputs,
        PAIRS_PER_INPUT=pairs_per_input,
        BLOCK_PAIRS=16 if is_wide else 32,
        BLOCK_INPUTS=block_inputs,
        BLOCK_OUTPUTS=block_outputs,
        **layout,
    )
    return out


@jit_for_any("count")
def _group(
    chosen: tl.tensor, count: tl.tensor, pairs: tl.tensor, bounds: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A counting sort, with a program for each expert and no atomics."""
    expert, end = tl.program_id(0), 0
    for block in range(0, count, BLOCK):
        pair = block + tl.arange(0, BLOCK)
        end += tl.sum((tl.load(chosen + pair, pair < count, expert) < expert).to(tl.int32))
    tl.store(bounds + 2 * expert, end)
    for block in range(0, count, BLOCK):
        pair = block + tl.arange(0, BLOCK)
        is_own = tl.load(chosen + pair, pair < count, -1) == expert
        tl.store(pairs + end + tl.cumsum(is_own.to(tl.int32)) - 1, pair, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(bounds + 2 * expert + 1, end)


@jit
def _multiply(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    pairs: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    CODING: tl.constexpr,
    WIDTHS: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    outputs = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    own = expert.to(tl.int64) * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1)
    end = tl.load(bounds + 2 * expert + 1)
    for block in range(tl.load(bounds + 2 * expert), end, BLOCK_PAIRS):
        place = block + tl.arange(0, BLOCK_PAIRS)[:, None]
        live = place < end
        pair = tl.load(pairs + place, live, 0).to(tl.int64)
        rows = x + pair // PAIRS_PER_INPUT * INPUTS
        total = tl.zeros([BLOCK_PAIRS, BLOCK_OUTPUTS], tl.float32)
        for first in range(0, INPUTS, BLOCK_INPUTS):
            inputs = first + tl.arange(0, BLOCK_INPUTS)
            across, down = inputs[None, :], inputs[:, None]
            left = tl.load(rows + across, live & (across < INPUTS), 0.0)
            if CODING is None:
                right = tl.load(weights + own[None, :] * INPUTS + down, down < INPUTS, 0.0)
            else:
                tile = widened(weights, own[:, None], first, INPUTS, CODING, WIDTHS, BLOCK_INPUTS)
                right = tl.trans(tile.to(left.dtype))
            total = tl.dot(left, right, total, input_precision="ieee")
        if bias is not None:
            total += tl.load(bias + own)[None, :]
        tl.store(
            out + pair * OUTPUTS + outputs[None, :], total, live & (outputs < OUTPUTS)[None, :]
        )
