"""Lays a pass out in one buffer of fixed size, which is all that a CUDA graph reads of it.

A tile is a run of one sequence's rows that attend together. A partition is a tile and a share of
its context: one program's work for each KV head. Long contexts are split into several partitions,
so that even a single request fills the GPU. A prompt's many rows fill it without that, and get
larger tiles that are not split. Every table is padded with zeros.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from draftwire.cache.span import PAGE_SIZE, Span
from draftwire.sampling.tree import MAX_NODES

ROWS_PER_SEQUENCE = 16  # in a full batch; long before that, a GPU gains nothing by more nodes
SPLIT_STEP = 64  # slots; a partition's length is a multiple of it
PREFILL_ROWS = 256  # fewer would leave most of a GPU idle, in tiles that are not split

Integers = NDArray[np.int64]


class Rows(NamedTuple):
    tokens: Tensor
    positions: Tensor
    addresses: Tensor  # of its KV, as page * PAGE_SIZE + offset
    branch_starts: Tensor  # in the heap: a node's slot, and then its ancestors'
    branch_lengths: Tensor
    partials: Tensor  # its first partition * tile_rows + its place in the tile
    splits: Tensor  # how many partitions it is in; 0 in a prefill tile, and for padding
    live: Tensor  # 0 marks padding


class Partitions(NamedTuple):
    first_rows: Tensor
    row_counts: Tensor  # 0 marks padding
    page_starts: Tensor  # in the heap
    indices: Tensor  # among its tile's partitions, which share out what each layer can see
    ends: Tensor  # of its tile's context, in slots
    committed: Tensor  # slots from here on hold nodes


class PrefillTiles(NamedTuple):
    first_rows: Tensor
    row_counts: Tensor  # 0 marks padding
    page_starts: Tensor


class Scans(NamedTuple):
    """One for each span, for recurrent layers."""

    first_rows: Tensor
    row_counts: Tensor  # 0 marks padding
    page_starts: Tensor  # of its window's pages
    starts: Tensor
    committed: Tensor
    sources: Tensor  # this and the rest are the span's `states`
    positions: Tensor
    destinations: Tensor
    saved: Tensor


# Of the tables. Three more give the window's own addresses and pages, and two serve recurrence.
COLUMNS = len(Rows._fields), len(Partitions._fields), len(PrefillTiles._fields)
WINDOW_COLUMNS, SCAN_COLUMNS = (1, 1, 1), (1, len(Scans._fields))


class PaddedBatch(NamedTuple):
    """Views of the buffer, as one bucket reads it."""

    rows: Rows
    partitions: Partitions
    prefill_tiles: PrefillTiles
    heap: Tensor  # the rows that need logits, and then page tables and branches
    tile_rows: int
    prefill_tile: tuple[int, int]  # its rows, and the slots that it reads at once
    generation: int  # of the GPU
    windowed: "PaddedBatch | None" = None  # the same, with the window's pages
    owners: Tensor | None = None  # each row's scan; only the window's view has these two
    scans: Scans | None = None


class Packed(NamedTuple):
    bucket: int
    words: NDArray[np.int32]  # for the start of the buffer
    rows: int
    logit_rows: int


@dataclass(frozen=True)
class Packer:
    max_rows: int
    max_batch: int
    pages: int
    tile_rows: int
    spare_partitions: int  # for splitting, beyond one for each tile
    prefill_tile: tuple[int, int]
    generation: int = 0
    window: int = 0  # the widest of any layer; 0 if one sees all
    prefill_rows: int = PREFILL_ROWS  # so many committed rows of a span go into prefill tiles
    has_window_pages: bool = False
    has_states: bool = False

    @cached_property
    def buckets(self) -> list[int]:
        """Row counts: 1, 2, 4, then in steps of 8 or of a quarter of the last power of two."""
        sizes = [1]
        while (last := sizes[-1]) < self.max_rows:
            step = last if last < 8 else max(8, 1 << last.bit_length() - 3)
            sizes.append(min(self.max_rows, last + step))
        return sizes

    @property
    def buffer_words(self) -> int:
        """Sequences share pages, so each one's table may be as long as the whole pool."""
        tables = (1 + self.has_window_pages) * self.max_batch
        heap = tables * self.pages + self.max_rows * (1 + MAX_NODES)
        return sum(self._table_words(self.max_rows)) + heap

    def view(self, buffer: Tensor, bucket: int) -> PaddedBatch:
        tables = self._table_words(bucket)
        *parts, heap = buffer.split_with_sizes([*tables, len(buffer) - sum(tables)])
        rows, partitions, tiles, *more = (
            part.view(columns, _aligned(length))[:, :length]
            for part, (columns, length) in zip(parts, self._shapes(bucket), strict=True)
        )
        sizes = self.tile_rows, self.prefill_tile, self.generation
        batch = PaddedBatch(
            Rows(*rows), Partitions(*partitions), PrefillTiles(*tiles), heap, *sizes
        )
        if not self.has_window_pages:
            return batch
        windowed = batch._replace(
            rows=batch.rows._replace(addresses=more[0][0]),
            partitions=batch.partitions._replace(page_starts=more[1][0]),
            prefill_tiles=batch.prefill_tiles._replace(page_starts=more[2][0]),
        )
        if self.has_states:
            windowed = windowed._replace(owners=more[3][0], scans=Scans(*more[4]))
        return batch._replace(windowed=windowed)

    def passes(self, spans: Sequence[Span]) -> Iterator[Packed]:
        """One pass, or several if the spans exceed the largest bucket."""
        taken: list[Span] = []
        rows = 0
        for span in chain.from_iterable(_pieces(each, self.max_rows) for each in spans):
            if len(taken) == self.max_batch or rows + len(span.tokens) > self.max_rows:
                yield self._pack(taken)
                taken, rows = [], 0
            taken.append(span)
            rows += len(span.tokens)
        yield self._pack(taken)

    def _pack(self, spans: list[Span]) -> Packed:
        sizes = [
            (len(e.tokens), len(e.branches), e.start, e.logit_rows, len(e.pages)) for e in spans
        ]
        counts, nodes, starts, wanted, page_counts = np.array(sizes).T
        committed, branches = starts + counts - nodes, [b for e in spans for b in e.branches]
        owner, index = _spread(counts)  # each row's span, and its place there
        from_end = counts[owner] - index
        is_node, [logit_rows] = from_end <= nodes[owner], (from_end <= wanted[owner]).nonzero()
        depths = np.zeros_like(index)
        depths[is_node] = np.fromiter(map(len, branches), np.int64)

        heap = np.concatenate([logit_rows, _joined([e.pages for e in spans] + branches)])
        page_starts = (len(logit_rows) + _offsets(page_counts))[owner]
        branch_starts = len(logit_rows) + page_counts.sum() + _offsets(depths)
        slots = starts[owner] + index
        slots[is_node] = heap[branch_starts[is_node]]
        positions = np.where(is_node, committed[owner] + depths - 1, slots)
        addresses = heap[page_starts + slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE

        new = counts - nodes
        prefilled = np.where(new >= self.prefill_rows, new, 0)[owner]
        is_split = index >= prefilled
        [leaders] = (~is_split & (index % self.prefill_tile[0] == 0)).nonzero()
        followers = np.minimum(self.prefill_tile[0], prefilled[leaders] - index[leaders])

        place = (index - prefilled) % self.tile_rows
        [first_rows] = (is_split & (place == 0)).nonzero()
        row_counts = np.minimum(self.tile_rows, from_end[first_rows])
        last = first_rows + row_counts - 1
        # In a block, a node sees the later ones too.
        ends = slots[last] + np.where(is_node[last], from_end[last], 1)
        splits = self._splits(ends)
        partials, row_splits = np.zeros((2, len(index)), np.int64)
        partials[is_split] = _offsets(splits).repeat(row_counts) * self.tile_rows + place[is_split]
        row_splits[is_split] = splits.repeat(row_counts)
        tile, split = _spread(splits)
        first = first_rows[tile]

        tokens, live = _joined(each.tokens for each in spans), np.ones_like(index)
        shares = split, ends[tile], committed[owner[first]]
        columns: list[Sequence[Integers]] = [
            (tokens, positions, addresses, branch_starts, depths, partials, row_splits, live),
            (first, row_counts[tile], page_starts[first], *shares),
            (leaders, followers, page_starts[leaders]),
        ]
        if self.has_window_pages:
            tables = len(heap) + _offsets(np.array([len(e.window_pages) for e in spans]))
            heap, own = (
                np.concatenate([heap, _joined(e.window_pages for e in spans)]),
                tables[owner],
            )
            addresses = heap[own + slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE
            columns += (addresses,), (own[first],), (own[leaders],)
        if self.has_states:
            states = np.array([each.states for each in spans]).T
            columns += (owner,), (_offsets(counts), counts, tables, starts, committed, *states)
        bucket = self.buckets[bisect_left(self.buckets, len(index))]
        lengths = (length for _, length in self._shapes(bucket))
        words = np.concatenate([*map(_padded, columns, lengths), heap], dtype=np.int32)
        return Packed(bucket, words, len(index), len(logit_rows))

    def _splits(self, ends: Integers) -> Integers:
        """Shares the spare partitions among the tiles, by how many slots each has to read."""
        seen = np.minimum(ends, self.window) if self.window else ends
        length = SPLIT_STEP * max(1, -(-int(seen.sum()) // (self.spare_partitions * SPLIT_STEP)))
        return -(-seen // length)

    def _shapes(self, bucket: int) -> list[tuple[int, int]]:
        """The columns and the length of each table. A bucket of few rows has no prefill tiles."""
        tiles, prompts = self.max_batch + bucket // self.tile_rows, bucket // self.prefill_rows
        prefill_tiles = prompts and prompts + bucket // self.prefill_tile[0]
        lengths = bucket, min(bucket, tiles) + self.spare_partitions, prefill_tiles
        shapes = [*zip(COLUMNS, lengths, strict=True)]
        if self.has_window_pages:
            shapes += zip(WINDOW_COLUMNS, lengths, strict=True)
        if self.has_states:
            shapes += zip(SCAN_COLUMNS, (bucket, min(bucket, self.max_batch)), strict=True)
        return shapes

    def _table_words(self, bucket: int) -> list[int]:
        return [columns * _aligned(length) for columns, length in self._shapes(bucket)]


def _aligned(words: int) -> int:
    """Triton compiles a kernel anew for each pattern of pointers that are not 16-byte aligned."""
    return -(-words // 4) * 4


def _pieces(span: Span, most: int) -> Iterator[Span]:
    """A cut is safe at any row, since a row depends only on those before it."""
    if (rows := len(span.tokens)) <= most:
        yield span
        return
    first_node = rows - len(span.branches)
    for first in range(0, rows, most):
        stop = min(rows, first + most)
        yield span._replace(
            tokens=span.tokens[first:stop],
            start=span.start + min(first, first_node),
            branches=span.branches[max(0, first - first_node) : max(0, stop - first_node)],
            logit_rows=max(0, stop - max(first, span.rows_with_logits.start)),
        )


def _joined(parts: Iterable[Iterable[int]]) -> Integers:
    return np.fromiter(chain.from_iterable(parts), np.int64)


def _offsets(counts: Integers) -> Integers:
    """Where each of runs with these lengths starts."""
    starts: Integers = counts.cumsum() - counts
    return starts


def _spread(counts: Integers) -> tuple[Integers, Integers]:
    """For each item of runs with these lengths, its run and its place in that."""
    run = np.arange(len(counts)).repeat(counts)
    return run, np.arange(len(run)) - _offsets(counts)[run]


def _padded(columns: Sequence[Integers], length: int) -> NDArray[np.int32]:
    table = np.zeros((len(columns), _aligned(length)), np.int32)
    table[:, : len(columns[0])] = columns
    return table.reshape(-1)
