"""Attention for a prompt's rows, in large tiles that are not split and need no merge."""

import torch
from torch import Tensor

from draftwire.backends.cuda.jit import jit, tl
from draftwire.backends.cuda.packing import PaddedBatch
from draftwire.backends.cuda.softmax import (
    Heads,
    block_for,
    fold,
    head_cache,
    is_light,
    load_queries,
    start_softmax,
)

HOPPER = 9  # the generation that has been timed, and whose shared memory holds more


def prefill_blocks(head_dim: int, dtype: torch.dtype, generation: int) -> tuple[int, int]:
    """The most queries and slots that compile with no spills, and in 99 KB of shared memory."""
    if dtype.itemsize > 2 or head_dim > 256:
        return 16, 16
    if head_dim > 128:
        return 64, 32
    return 128, 64 if head_dim <= 64 else {8: 32, HOPPER: 64, 10: 32}.get(generation, 16)


def attend_prefill(
    qkv: Tensor,
    batch: PaddedBatch,
    cache: Tensor,
    heads: Heads,
    scores: tuple[float, float | None, int],
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    """Writes those rows of `out`. `scores` is the scale and the cap in base 2, and the window."""
    tile_rows, block_slots = batch.prefill_tile
    # Looking a page up takes stages of its own, so with fewer the keys are not loaded ahead.
    stages = 5 if batch.generation == HOPPER and is_light(heads.dim, qkv.dtype) else 2
    _attend_prefill[len(batch.prefill_tiles.first_rows), heads.programs](
        qkv,
        cache[0],
        cache[-1],
        batch.rows.positions,
        *batch.prefill_tiles,
        batch.heap,
        sinks,
        out,
        *scores,
        HEADS=heads.constants(),
        BLOCK_QUERIES=block_for(tile_rows * heads.group),
        BLOCK_SLOTS=block_slots,
        num_warps=8,
        num_stages=stages if qkv.dtype.itemsize == 2 else 1,
        maxnreg=255,
    )


@jit
def _attend_prefill(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    first_rows: tl.tensor,
    row_counts: tl.tensor,
    page_starts: tl.tensor,
    heap: tl.tensor,
    sinks: tl.tensor,
    results: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    row_count = tl.load(row_counts + tile)
    if row_count == 0:
        return
    first_row, dims = tl.load(first_rows + tile), tl.arange(0, HEADS.block_width)[None, :]
    place, head, query = load_queries(qkv, first_row, row_count, HEADS, BLOCK_QUERIES)
    pages, first = heap + tl.load(page_starts + tile), tl.load(positions + first_row)
    top, total = start_softmax(sinks, head, place < row_count)
    out = tl.zeros([BLOCK_QUERIES, HEADS.block_width], tl.float32)
    cache = head_cache(keys, values, pages, HEADS)

    # Most blocks are seen whole by every row, and need no mask.
    start, stop = tl.maximum(0, first - window + 1), first + row_count
    whole = start + tl.cdiv(tl.maximum(0, stop - window - start), BLOCK_SLOTS) * BLOCK_SLOTS
    skipped = tl.maximum(0, first + 1 - whole) // BLOCK_SLOTS * BLOCK_SLOTS
    for block in range(whole, whole + skipped, BLOCK_SLOTS):
        slots = block + tl.arange(0, BLOCK_SLOTS)
        top, total, out = fold(
            query, cache, slots, None, None, scale, cap, top, total, out, HEADS, False
        )
    for block in tl.range(start, stop - skipped, BLOCK_SLOTS, num_stages=1):  # these are few
        slots = block + tl.where(block >= whole, skipped, 0) + tl.arange(0, BLOCK_SLOTS)
        back = first + place[:, None] - slots[None, :]
        visible = (back >= 0) & (back < window)
        top, total, out = fold(
            query, cache, slots, stop, visible, scale, cap, top, total, out, HEADS, False
        )

    to = results + (((first_row + place).to(tl.int64) * HEADS.total + head) * HEADS.width)[:, None]
    writable = (place < row_count)[:, None] & (dims < HEADS.width)
    tl.store(to + dims, out / tl.maximum(total, 1e-30)[:, None], writable)
