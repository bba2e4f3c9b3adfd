"""Lays a pass out in one buffer of fixed size, which is all that a CUDA graph reads of it.

A tile is a run of one sequence's rows that attend together. A partition is a tile and a range of
its context: one program's work for each KV head. Long contexts are split into several partitions,
so that even a single request fills the GPU. Rows and partitions are padded with zeros.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from draftwire.cache.span import PAGE_SIZE, Span
from draftwire.sampling.tree import MAX_NODES

SPLIT_STEP = 64  # slots; a partition's length is a multiple of it


class Rows(NamedTuple):
    tokens: Tensor
    positions: Tensor
    addresses: Tensor  # of its KV, as page * PAGE_SIZE + offset
    branch_starts: Tensor  # in the heap: a node's slot, and then its ancestors'
    branch_lengths: Tensor
    partials: Tensor  # its first partition * tile_rows + its place in the tile
    splits: Tensor  # how many partitions it is in; 0 marks padding


class Partitions(NamedTuple):
    first_rows: Tensor
    row_counts: Tensor  # 0 marks padding
    page_starts: Tensor  # in the heap
    starts: Tensor  # its range, in slots
    ends: Tensor
    committed: Tensor  # slots from here on hold nodes


class PaddedBatch(NamedTuple):
    """Views of the buffer, as one bucket reads it."""

    rows: Rows
    partitions: Partitions
    heap: Tensor  # the rows that need logits, and then page tables and branches
    tile_rows: int


class Tile(NamedTuple):
    span: Span
    rows: range  # of the span

    @property
    def end(self) -> int:
        """The slot after the last that it may see. In a block, a node sees later ones too."""
        last = self.rows[-1]
        return self.span.slots.stop if self.span.branch(last) else self.span.slot(last) + 1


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
        return sum(self._table_words(self.max_rows)) + self.pages + self.max_rows * (1 + MAX_NODES)

    def view(self, buffer: Tensor, bucket: int) -> PaddedBatch:
        tables = self._table_words(bucket)
        rows, partitions, heap = buffer.split_with_sizes([*tables, len(buffer) - sum(tables)])
        return PaddedBatch(
            Rows(*rows.view(len(Rows._fields), -1)[:, :bucket]),
            Partitions(
                *partitions.view(len(Partitions._fields), -1)[:, : self._most_partitions(bucket)]
            ),
            heap,
            self.tile_rows,
        )

    def passes(self, spans: Sequence[Span]) -> Iterator[Packed]:
        """One pass, or several if the spans exceed the largest bucket.

        That is safe at any row, since a row depends only on those before it.
        """
        tiles: list[Tile] = []
        rows, step = 0, min(self.tile_rows, self.max_rows)
        for span in spans:
            for first in range(0, len(span.tokens), step):
                tile = Tile(span, range(first, min(first + step, len(span.tokens))))
                if not self._holds(self.max_rows, rows + len(tile.rows), len(tiles) + 1):
                    yield self._pack(tiles)
                    tiles, rows = [], 0
                tiles.append(tile)
                rows += len(tile.rows)
        yield self._pack(tiles)

    def _pack(self, tiles: list[Tile]) -> Packed:
        order = [(tile.span, index) for tile in tiles for index in tile.rows]
        heap = [row for row, (span, index) in enumerate(order) if index in span.rows_with_logits]
        logit_rows, ends = len(heap), [tile.end for tile in tiles]
        length = SPLIT_STEP * -(-sum(ends) // (self.spare_partitions * SPLIT_STEP))
        rows: list[tuple[int, ...]] = []
        partitions: list[tuple[int, ...]] = []
        last_span = None
        for (span, indices), end in zip(tiles, ends, strict=True):
            if span is not last_span:
                last_span, page_start = span, len(heap)
                heap += span.pages
            starts, partial = range(0, end, length), len(partitions) * self.tile_rows - indices[0]
            shared, committed = (len(rows), len(indices), page_start), span.committed
            partitions += [
                (*shared, start, min(end, start + length), committed) for start in starts
            ]
            for index in indices:
                slot, position, branch = span.slot(index), span.positions[index], span.branch(index)
                address = span.pages[slot // PAGE_SIZE] * PAGE_SIZE + slot % PAGE_SIZE
                where = (position, address, len(heap), len(branch), partial + index, len(starts))
                rows.append((span.tokens[index], *where))
                heap += branch

        bucket = next(each for each in self.buckets if self._holds(each, len(rows), len(tiles)))
        tables = _columns(rows, bucket), _columns(partitions, self._most_partitions(bucket))
        return Packed(
            bucket, np.concatenate([*tables, np.array(heap, np.int32)]), len(rows), logit_rows
        )

    def _most_partitions(self, bucket: int) -> int:
        return min(bucket, self.max_batch + bucket // self.tile_rows) + self.spare_partitions

    def _holds(self, bucket: int, rows: int, tiles: int) -> bool:
        return rows <= bucket and tiles + self.spare_partitions <= self._most_partitions(bucket)

    def _table_words(self, bucket: int) -> tuple[int, int]:
        partitions = self._most_partitions(bucket)
        return len(Rows._fields) * _aligned(bucket), len(Partitions._fields) * _aligned(partitions)


def _aligned(words: int) -> int:
    """Triton compiles a kernel anew for each pattern of pointers that are not 16-byte aligned."""
    return -(-words // 4) * 4


def _columns(records: list[tuple[int, ...]], length: int) -> NDArray[np.int32]:
    table = np.zeros((len(records[0]), _aligned(length)), np.int32)
    table.T[: len(records)] = records
    return table.reshape(-1)
