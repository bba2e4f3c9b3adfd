"""Attention over paged KV with a tree mask, in Triton. packing.py describes tiles and partitions.

One kernel attends over each partition, reading the pages where they lie, for all the query
heads that share a KV head. Another merges a row's partitions.
"""

import math

import torch
from torch import Tensor

from draftwire.backends.cuda.jit import jit, tl, triton
from draftwire.backends.cuda.layers import soft_capped
from draftwire.backends.cuda.packing import PaddedBatch
from draftwire.cache.kv import Attention
from draftwire.cache.span import PAGE_SIZE

NO_WINDOW = 2**30
PAGE = tl.constexpr(PAGE_SIZE)
NOTHING = tl.constexpr(-1e30)  # the score of no slot; -inf would give NaN when subtracted


def tile_rows(group: int, head_dim: int, dtype: torch.dtype) -> int:
    """How many rows attend together, with `group` query heads each."""
    queries = 64 if _is_light(head_dim, dtype) else 16
    return max(1, queries // group)


def attend(qkv: Tensor, batch: PaddedBatch, cache: Tensor, layer: Attention) -> Tensor:
    """Shapes are as for `rotate_and_store`, which comes first. Gives [rows, heads * head_dim]."""
    rows, partitions, (kv_heads, head_dim) = batch.rows, batch.partitions, cache.shape[2:]
    heads, count = qkv.shape[1] - 2 * kv_heads, len(partitions.starts)
    block_dim, light = max(16, triton.next_power_of_2(head_dim)), _is_light(head_dim, qkv.dtype)
    partials = qkv.new_empty((count * batch.tile_rows, heads, head_dim), dtype=torch.float32)
    log_totals = partials.new_empty(partials.shape[:2])
    shape = {"HEADS": heads, "DIM": head_dim, "TILE_ROWS": batch.tile_rows, "BLOCK_DIM": block_dim}
    _attend_partition[count, kv_heads](
        qkv,
        cache[0],
        cache[1],
        rows.positions,
        rows.branch_starts,
        rows.branch_lengths,
        *partitions,
        batch.heap,
        partials,
        log_totals,
        layer.scale * math.log2(math.e),
        layer.cap * math.log2(math.e) if layer.cap else None,
        layer.window or NO_WINDOW,
        VISIBILITY=layer.visibility.name,
        KV_HEADS=kv_heads,
        BLOCK_QUERIES=max(16, triton.next_power_of_2(batch.tile_rows * heads // kv_heads)),
        BLOCK_SLOTS=32 if light else 16,
        num_warps=4 if light and head_dim > 64 else 8,  # with 4, small heads spill on sm_120
        num_stages=3 if light else 1,
        maxnreg=255,  # left to itself, ptxas takes fewer on sm_100, and spills
        **shape,
    )
    out, block_heads = qkv.new_empty(len(qkv), heads * head_dim), 4
    _merge[len(qkv), triton.cdiv(heads, block_heads)](
        partials, log_totals, rows.partials, rows.splits, out, BLOCK_HEADS=block_heads, **shape
    )
    return out


def _is_light(head_dim: int, dtype: torch.dtype) -> bool:
    """Whether large blocks fit in registers. Exact fp32 products get no help from tensor cores."""
    return dtype.itemsize == 2 and head_dim <= 128


@jit
def _attend_partition(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    branch_starts: tl.tensor,
    branch_lengths: tl.tensor,
    first_rows: tl.tensor,
    row_counts: tl.tensor,
    page_starts: tl.tensor,
    starts: tl.tensor,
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
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    partition, kv_head = tl.program_id(0), tl.program_id(1)
    row_count = tl.load(row_counts + partition)
    if row_count == 0:
        return
    # Each query is one head of one row.
    place = tl.arange(0, BLOCK_QUERIES) // (HEADS // KV_HEADS)
    head = kv_head * (HEADS // KV_HEADS) + tl.arange(0, BLOCK_QUERIES) % (HEADS // KV_HEADS)
    row, live = tl.load(first_rows + partition) + place, place < row_count
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    first = (row.to(tl.int64) * (HEADS + 2 * KV_HEADS) + head) * DIM
    query = tl.load(qkv + first[:, None] + dims, live[:, None] & (dims < DIM), 0.0)
    position, depth = tl.load(positions + row, live, 0), tl.load(branch_lengths + row, live, 0)
    reach = tl.minimum(depth, window)
    if VISIBILITY != "CAUSAL":
        position, reach = position - depth, depth

    pages, committed = heap + tl.load(page_starts + partition), tl.load(committeds + partition)
    start, end = tl.load(starts + partition), tl.load(ends + partition)
    top = tl.full([BLOCK_QUERIES], NOTHING, tl.float32)
    total = tl.zeros([BLOCK_QUERIES], tl.float32)
    out = tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32)
    head_keys, head_values = keys + kv_head * DIM + dims, values + kv_head * DIM + dims

    # A committed token's slot is its position.
    earliest = tl.min(tl.where(live, position, end)) - window + 1
    stop = tl.minimum(end, committed)
    for block in range(tl.maximum(start, earliest), stop, BLOCK_SLOTS):
        slots = block + tl.arange(0, BLOCK_SLOTS)
        back = position[:, None] - slots[None, :]
        visible = (back >= 0) & (back < window) & (slots < stop)[None, :]
        at, present = _locate(pages, slots, stop, dims, KV_HEADS, DIM)
        top, total, out = _fold(
            query,
            head_keys + at,
            head_values + at,
            present,
            visible,
            scale,
            cap,
            top,
            total,
            out,
            False,
        )

    # A node sees the nodes of its own branch, which lists them by their distance from it.
    branch = heap + tl.load(branch_starts + row, live, 0)
    longest = tl.max(reach)
    for block in range(tl.maximum(start, committed), end, BLOCK_SLOTS):
        slots = block + tl.arange(0, BLOCK_SLOTS)
        on_branch = tl.zeros([BLOCK_QUERIES, BLOCK_SLOTS], tl.int1)
        for distance in range(longest):
            on_branch |= tl.load(branch + distance, distance < reach, -1)[:, None] == slots[None, :]
        if VISIBILITY == "BLOCK":
            on_branch |= (depth > 0)[:, None]
        on_branch &= (slots < end)[None, :]
        at, present = _locate(pages, slots, end, dims, KV_HEADS, DIM)
        top, total, out = _fold(
            query,
            head_keys + at,
            head_values + at,
            present,
            on_branch,
            scale,
            cap,
            top,
            total,
            out,
            True,
        )

    total = tl.maximum(total, 1e-30)  # a row may see nothing of this partition
    to = (partition.to(tl.int64) * TILE_ROWS + place) * HEADS + head
    tl.store(log_totals + to, top + tl.log2(total), live)
    tl.store(
        partials + to[:, None] * DIM + dims, out / total[:, None], live[:, None] & (dims < DIM)
    )


@jit
def _locate(
    pages: tl.tensor,
    slots: tl.tensor,
    stop: tl.tensor,
    dims: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The slots' offsets in the cache, and which of their elements may be read."""
    address = tl.load(pages + slots // PAGE, slots < stop, 0).to(tl.int64) * PAGE + slots % PAGE
    return address[:, None] * (KV_HEADS * DIM), (slots < stop)[:, None] & (dims < DIM)


@jit
def _fold(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    present: tl.tensor,
    visible: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    NODES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds one block of slots to a running softmax, in base 2."""
    scores = tl.dot(query, tl.trans(tl.load(keys, present, 0.0)), input_precision="ieee") * scale
    if cap is not None:
        scores = soft_capped(scores, cap)
    scores = tl.where(visible, scores, NOTHING)
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, decay = (
        tl.where(visible, tl.exp2(scores - new_top[:, None]), 0.0),
        tl.exp2(top - new_top),
    )
    value = tl.load(values, present, 0.0)
    if NODES:
        # A weight of 0 does not hide an infinity, so a wrong draft could fail the rows beside it.
        finite = tl.abs(value.to(tl.float32)) < float("inf")
        spoilt = tl.min(finite.to(tl.int32), 1) == 0
        weights = tl.where(visible & spoilt[None, :], float("nan"), weights)
        value = tl.where(finite, value, tl.zeros_like(value))
    out = tl.dot(weights.to(value.dtype), value, out * decay[:, None], input_precision="ieee")
    return new_top, total * decay + tl.sum(weights, 1), out


@jit
def _merge(
    partials: tl.tensor,
    log_totals: tl.tensor,
    first_partials: tl.tensor,
    splits: tl.tensor,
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
    top = tl.full([BLOCK_HEADS], NOTHING, tl.float32)
    total = tl.zeros([BLOCK_HEADS], tl.float32)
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
