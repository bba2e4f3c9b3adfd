"""Paged KV, and attention over it with a tree mask."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftwire.cpu import native
from draftwire.cpu.layers import as_rows
from draftwire.cpu.layout import Layout
from draftwire.model.skeleton import KvShape
from draftwire.pages import PAGE_SIZE, Move


class KvCache:
    """Every layer's keys and values, in fp32. A page takes memory when it is first written."""

    def __init__(self, shape: KvShape, pages: int) -> None:
        layers, kv_heads, head_dim = shape.layers, shape.kv_heads, shape.head_dim
        self.keys = torch.empty(layers, pages, kv_heads, head_dim, PAGE_SIZE, dtype=torch.float32)
        self.values = self.keys.new_empty(layers, pages, kv_heads, PAGE_SIZE, head_dim)
        self.layers = list(zip(self.keys.numpy(), self.values.numpy(), strict=True))

    def move(self, moves: Sequence[Move]) -> None:
        """Copies slots in all layers. Every source is read before any slot is written."""
        if moves:
            addresses = torch.tensor(moves).T
            (page, to_page), (slot, to_slot) = addresses // PAGE_SIZE, addresses % PAGE_SIZE
            self.keys[:, to_page, :, :, to_slot] = self.keys[:, page, :, :, slot]
            self.values[:, to_page, :, to_slot] = self.values[:, page, :, slot]


class PagedBatch:
    """What one forward pass hands to every attention layer."""

    def __init__(self, cache: KvCache, layout: Layout) -> None:
        self.cache = cache
        self.layout = native.kernels.Layout(
            layout.row_starts, layout.page_tables, layout.positions, layout.tails
        )

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, *, scale: float, window: int
    ) -> Tensor:
        """Stores the rows' keys and values, and attends. Tensors are [rows, heads, head_dim]."""
        qkv, out = torch.cat([query, key, value], dim=1), query.new_empty(query.shape)
        keys, values = self.cache.layers[layer]
        heads, rows_in, rows_out = query.shape[1], as_rows(qkv.flatten(1)), as_rows(out.flatten(1))
        native.kernels.attend(rows_in, self.layout, keys, values, heads, scale, window, rows_out)
        return out
