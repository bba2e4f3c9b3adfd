"""The experts of an MoE layer. Which rows an expert gets is data, so a graph can record it.

A pair is a row and one of its experts, and is numbered row * top_k + rank. Each expert's programs
walk its list of pairs, and end at once if that is empty: only the chosen weights are read.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from draftwire.backends.base import Kernel
from draftwire.backends.cuda.jit import jit, jit_for_any, tl, triton


@dataclass(frozen=True)
class Experts:
    up: Tensor  # [experts, outputs, width]
    down: Tensor  # [experts, width, inner]

    def __call__(self, x: Tensor, chosen: Tensor, activate: Kernel) -> Tensor:
        groups, dtype = group(chosen.flatten().int(), len(self.up)), self.up.dtype
        inner = _product(x.to(dtype), self.up, groups, pairs_per_input=chosen.shape[1])
        return _product(activate(inner).to(dtype), self.down, groups, pairs_per_input=1)


class Groups(NamedTuple):
    pairs: Tensor  # sorted by expert
    bounds: Tensor  # [experts, 2]: where each one's pairs start and end


def group(chosen: Tensor, experts: int) -> Groups:
    groups = Groups(torch.empty_like(chosen), chosen.new_empty(experts, 2))
    _group[experts,](chosen, len(chosen), *groups, BLOCK=512)
    return groups


def _product(x: Tensor, weights: Tensor, groups: Groups, *, pairs_per_input: int) -> Tensor:
    """Multiplies each pair's row of `x` by its expert's weights. Gives [pairs, outputs]."""
    (experts, outputs, inputs), block_outputs = weights.shape, 64
    out = x.new_empty(len(groups.pairs), outputs)
    _multiply[triton.cdiv(outputs, block_outputs), experts](
        x.contiguous(),
        weights,
        *groups,
        out,
        INPUTS=inputs,
        OUTPUTS=outputs,
        PAIRS_PER_INPUT=pairs_per_input,
        BLOCK_PAIRS=32 if x.itemsize == 2 else 16,
        BLOCK_INPUTS=64 if x.itemsize == 2 else 32,
        BLOCK_OUTPUTS=block_outputs,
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
    pairs: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    outputs = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    columns = weights + (expert.to(tl.int64) * OUTPUTS + outputs) * INPUTS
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
            right = tl.load(columns + down, (down < INPUTS) & (outputs < OUTPUTS), 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        tl.store(out + pair * OUTPUTS + outputs, total, live & (outputs < OUTPUTS))
