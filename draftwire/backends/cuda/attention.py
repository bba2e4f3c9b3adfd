"""Attention over paged KV with a tree mask, in Triton. packing.py describes tiles and partitions.

One kernel attends over each partition, reading the pages where they lie, for all the query
heads that share a KV head. Another merges a row's partitions. prefill.py takes the prefill tiles.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from draftwire.backends.cuda.gpu import Gpu
from draftwire.backends.cuda.jit import jit, tl, triton
from draftwire.backends.cuda.packing import SPLIT_STEP, Packer, PaddedBatch
from draftwire.backends.cuda.prefill import HOPPER, attend_prefill, prefill_blocks
from draftwire.backends.cuda.softmax import (
    NOTHING,
    Heads,
    block_for,
    fold,
    head_cache,
    is_light,
    load_queries,
    most_queries,
    start_softmax,
)
from draftwire.cache.kv import Attention

PROGRAMS_PER_PROCESSOR = 2  # attention is split until it has about this many
NO_WINDOW = 2**30
STEP = tl.constexpr(SPLIT_STEP)


def packer_for(layers: Sequence[Attention], dtype: torch.dtype, gpu: Gpu, **sizes: Any) -> Packer:
    """One whose tiles suit all these layers on this GPU. `sizes` are its other fields."""
    programs, windows = PROGRAMS_PER_PROCESSOR * gpu.processors, [each.window for each in layers]
    shapes, tiles = [Heads.of(each, dtype) for each in layers], []
    for heads in shapes:
        queries, slots = prefill_blocks(heads.dim, dtype, gpu.generation)
        tiles.append((most_queries(heads.dim, dtype) // heads.group, queries // heads.group, slots))
    rows, prefill_rows, slots = (max(1, min(each)) for each in zip(*tiles, strict=True))
    return Packer(
        tile_rows=rows,
        spare_partitions=max(1, programs // min(each.programs for each in shapes)),
        prefill_tile=(prefill_rows, slots),
        generation=gpu.generation,
        window=max(windows) if all(windows) else 0,
        **sizes,
    )


def attend(
    qkv: Tensor, batch: PaddedBatch, cache: Tensor, layer: Attention, sinks: Tensor | None = None
) -> Tensor:
    """Shapes are as for `rotate_and_store`, which comes first. Gives [rows, heads * value_dim]."""
    rows, partitions, heads = batch.rows, batch.partitions, Heads.of(layer, qkv.dtype)
    count, light = len(partitions.ends), is_light(heads.dim, qkv.dtype)
    shape = count * batch.tile_rows, heads.total, heads.width
    partials = qkv.new_empty(shape, dtype=torch.float32)
    log_totals = partials.new_empty(partials.shape[:2])
    scale, cap = (each * math.log2(math.e) for each in (layer.scale, layer.cap))
    scores = scale, cap or None, layer.window or NO_WINDOW
    _attend_partition[count, heads.programs](
        qkv,
        cache[0],
        cache[-1],
        rows.positions,
        rows.branch_starts,
        rows.branch_lengths,
        rows.splits,
        *partitions,
        batch.heap,
        partials,
        log_totals,
        *scores,
        VISIBILITY=layer.visibility.name,
        HEADS=heads.constants(),
        TILE_ROWS=batch.tile_rows,
        BLOCK_QUERIES=block_for(batch.tile_rows * heads.group),
        BLOCK_SLOTS=(64 if batch.generation == HOPPER else 32) if light else 16,
        num_warps=4 if light and heads.dim > 64 else 8,  # with 4, small heads spill on sm_120
        num_stages=3 if light else 1,
        maxnreg=255,  # left to itself, ptxas takes fewer on sm_100, and spills
    )
    out = qkv.new_empty(len(qkv), heads.total * heads.width)
    block_heads = 4 if heads.width <= 256 else 2
    _merge[len(qkv), triton.cdiv(heads.total, block_heads)](
        partials,
        log_totals,
        rows.partials,
        rows.splits,
        sinks,
        out,
        HEADS=heads.total,
        DIM=heads.width,
        TILE_ROWS=batch.tile_rows,
        BLOCK_HEADS=block_heads,
        BLOCK_DIM=heads.block_width,
    )
    if len(batch.prefill_tiles.first_rows):  # the merge has left their rows zero
        attend_prefill(qkv, batch, cache, heads, scores, sinks, out)
    return out


@jit
def _attend_partition(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    branch_starts: tl.tensor,
    branch_lengths: tl.tensor,
    splits: tl.tensor,
    first_rows: tl.tensor,
    row_counts: tl.tensor,
    page_starts: tl.tensor,
    indices: tl.tensor,
    ends: tl.tensor,
    committeds: tl.tensor,
    heap: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    VISIBILITY: tl.constexpr,
    HEADS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
) -> None:
    partition = tl.program_id(0)
    row_count = tl.load(row_counts + partition)
    if row_count == 0:
        return
    first_row, dims = tl.load(first_rows + partition), tl.arange(0, HEADS.block_width)[None, :]
    place, head, query = load_queries(qkv, first_row, row_count, HEADS, BLOCK_QUERIES)
    row, live = first_row + place, place < row_count
    position, depth = tl.load(positions + row, live, 0), tl.load(branch_lengths + row, live, 0)
    reach = tl.minimum(depth, window)
    if VISIBILITY != "CAUSAL":
        position, reach = position - depth, depth

    pages, committed = heap + tl.load(page_starts + partition), tl.load(committeds + partition)
    # A committed token's slot is its position. The tile's partitions share what its rows can see.
    end = tl.load(ends + partition)
    earliest = tl.maximum(
        0, tl.minimum(committed, tl.min(tl.where(live, position, end)) - window + 1)
    )
    length = tl.cdiv(end - earliest, tl.load(splits + first_row) * STEP) * STEP
    start = earliest + tl.load(indices + partition) * length
    end = tl.minimum(end, start + length)
    top, total = start_softmax(None, head, live)  # a sink joins in the merge
    out = tl.zeros([BLOCK_QUERIES, HEADS.block_width], tl.float32)
    cache = head_cache(keys, values, pages, HEADS)

    stop = tl.minimum(end, committed)
    for block in range(start, stop, BLOCK_SLOTS):
        slots = block + tl.arange(0, BLOCK_SLOTS)
        back = position[:, None] - slots[None, :]
        visible = (back >= 0) & (back < window) & (slots < stop)[None, :]
        top, total, out = fold(
            query, cache, slots, stop, visible, scale, cap, top, total, out, HEADS, False
        )

    # A node sees the nodes of its own branch, which lists them by their distance from it.
    branch = heap + tl.load(branch_starts + row, live, 0)
    longest = tl.max(reach)
    BLOCK_NODES: tl.constexpr = min(32, BLOCK_SLOTS)  # more would spill
    for block in range(tl.maximum(start, committed), end, BLOCK_NODES):
        slots = block + tl.arange(0, BLOCK_NODES)
        on_branch = tl.zeros([BLOCK_QUERIES, BLOCK_NODES], tl.int1)
        for distance in range(longest):
            on_branch |= tl.load(branch + distance, distance < reach, -1)[:, None] == slots[None, :]
        if VISIBILITY == "BLOCK":
            on_branch |= (depth > 0)[:, None]
        on_branch &= (slots < end)[None, :]
        top, total, out = fold(
            query, cache, slots, end, on_branch, scale, cap, top, total, out, HEADS, True
        )

    total = tl.maximum(total, 1e-30)  # a row may see nothing of this partition
    to = (partition.to(tl.int64) * TILE_ROWS + place) * HEADS.total + head
    tl.store(log_totals + to, top + tl.log2(total), live)
    writable = live[:, None] & (dims < HEADS.width)
    tl.store(partials + to[:, None] * HEADS.width + dims, out / total[:, None], writable)


@jit
def _merge(
    partials: tl.tensor,
    log_totals: tl.tensor,
    first_partials: tl.tensor,
    splits: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    dims = tl.arange(0, BLOCK_DIM)
    first, count = tl.load(first_partials + row).to(tl.int64), tl.load(splits + row)
    top, total = start_softmax(sinks, head, head < HEADS)
    merged = tl.zeros([BLOCK_HEADS, BLOCK_DIM], tl.float32)
    for block in range(0, count, 8):
        split = block + tl.arange(0, 8)[None, :]
        at = (first + split * TILE_ROWS) * HEADS + head[:, None]  # [heads, splits]
        live = (split < count) & (head < HEADS)[:, None]
        log_total = tl.load(log_totals + at, live, NOTHING)
        readable = live[:, :, None] & (dims < DIM)[None, None, :]
        parts = tl.load(partials + at[:, :, None] * DIM + dims[None, None, :], readable, 0.0)
        new_top = tl.maximum(top, tl.max(log_total, 1))
        weights, decay = tl.exp2(log_total - new_top[:, None]), tl.exp2(top - new_top)
        merged = merged * decay[:, None] + tl.sum(weights[:, :, None] * parts, 1)
        top, total = new_top, total * decay + tl.sum(weights, 1)
    to = out + (row * HEADS + head[:, None]) * DIM + dims[None, :]
    writable = (head < HEADS)[:, None] & (dims < DIM)[None, :]
    tl.store(to, merged / tl.maximum(total, 1e-30)[:, None], writable)
