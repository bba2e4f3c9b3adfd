"""A mixture of experts, in Triton. Which rows an expert gets is data, so a graph can record it.

A pair is a row and one of its experts, and is numbered row * top_k + rank. Each expert's programs
walk its list of pairs, and end at once if that is empty: only the chosen weights are read.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from draftwire.backends.cuda.jit import jit, jit_for_any, tl, triton
from draftwire.backends.cuda.layers import activate
from draftwire.backends.routing import route_in_groups
from draftwire.models.blueprint import Activation, Grouping

LOWEST = tl.constexpr(-3e38)


class Mixture(NamedTuple):
    router: Tensor  # [experts, width]
    gate_up: Tensor  # [experts, 2 * inner, width]
    down: Tensor  # [experts, width, inner]
    activation: Activation
    top_k: int
    renormalise: bool
    grouping: tuple[Tensor, Grouping] | None = None  # with its bias
    shared: Callable[[Tensor], Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        chosen, shares = self._route(linear(x.to(self.router.dtype), self.router))
        groups = group(chosen, len(self.router))
        gate_up = _product(x, self.gate_up, groups, pairs_per_input=self.top_k, shares=None)
        active = activate(gate_up, self.activation, gated=True)
        outputs = _product(active, self.down, groups, pairs_per_input=1, shares=shares)
        mixed = outputs.view(len(x), self.top_k, -1).sum(1)
        return mixed + self.shared(x) if self.shared else mixed

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        if not self.grouping:
            return route(logits, self.top_k, renormalise=self.renormalise)
        chosen, shares = route_in_groups(
            logits, *self.grouping, self.top_k, renormalise=self.renormalise
        )
        return chosen.flatten().int(), shares.flatten()


class Groups(NamedTuple):
    pairs: Tensor  # sorted by expert
    bounds: Tensor  # [experts, 2]: where each one's pairs start and end


def route(scores: Tensor, top_k: int, *, renormalise: bool) -> tuple[Tensor, Tensor]:
    """Each pair's expert and share, from the router's scores [rows, experts]."""
    rows, experts = scores.shape
    chosen = scores.new_empty(rows * top_k, dtype=torch.int32)
    shares = scores.new_empty(rows * top_k, dtype=torch.float32)
    block = triton.next_power_of_2(experts)
    _route[rows,](scores, chosen, shares, experts, top_k, renormalise, block, num_warps=1)
    return chosen, shares


def group(chosen: Tensor, experts: int) -> Groups:
    groups = Groups(torch.empty_like(chosen), chosen.new_empty(experts, 2))
    _group[experts,](chosen, len(chosen), *groups, BLOCK=512)
    return groups


def _product(
    x: Tensor, weights: Tensor, groups: Groups, *, pairs_per_input: int, shares: Tensor | None
) -> Tensor:
    """Multiplies each pair's row of `x` by its expert's weights. Gives [pairs, outputs]."""
    (experts, outputs, inputs), block_outputs = weights.shape, 64
    out = x.new_empty(len(groups.pairs), outputs)
    _multiply[triton.cdiv(outputs, block_outputs), experts](
        x,
        weights,
        *groups,
        shares,
        out,
        INPUTS=inputs,
        OUTPUTS=outputs,
        PAIRS_PER_INPUT=pairs_per_input,
        BLOCK_PAIRS=32 if x.itemsize == 2 else 16,
        BLOCK_INPUTS=64 if x.itemsize == 2 else 32,
        BLOCK_OUTPUTS=block_outputs,
    )
    return out


@jit
def _route(
    scores: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, experts = tl.program_id(0), tl.arange(0, BLOCK)
    live = experts < EXPERTS
    score = tl.load(scores + row * EXPERTS + experts, live, -float("inf")).to(tl.float32)
    # A row of NaN must get TOP_K real experts too, or some of its pairs would never be written.
    left = tl.where(live, tl.where(score > LOWEST, score, LOWEST), -float("inf"))
    weight = tl.exp(score - tl.max(left))
    rank = tl.full([BLOCK], TOP_K, tl.int32)
    for turn in range(TOP_K):
        is_next = experts == tl.min(tl.where(left == tl.max(left), experts, BLOCK))
        rank, left = tl.where(is_next, turn, rank), tl.where(is_next, -float("inf"), left)
    if RENORMALISE:
        weight = tl.where(rank < TOP_K, weight, 0.0)
    tl.store(chosen + row * TOP_K + rank, experts, rank < TOP_K)
    tl.store(shares + row * TOP_K + rank, weight / tl.sum(weight), rank < TOP_K)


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
    shares: tl.tensor,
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
        if shares is not None:
            total *= tl.load(shares + pair, live, 0.0)
        tl.store(out + pair * OUTPUTS + outputs, total, live & (outputs < OUTPUTS))
