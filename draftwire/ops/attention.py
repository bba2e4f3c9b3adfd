"""Paged KV, and attention over it with a tree mask."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftwire.batch import Layout
from draftwire.ops import native
from draftwire.ops.layers import as_rows
from draftwire.pages import PAGE_SIZE, Move


class KvCache:
    """Every layer's keys and values, in fp32. A page takes memory when it is first written."""

    def __init__(self, *, layers: int, pages: int, kv_heads: int, head_dim: int) -> None:
        self.keys = torch.empty(layers, pages, kv_heads, head_dim, PAGE_SIZE, dtype=torch.float32)
        self.values = self.keys.new_empty(layers, pages, kv_heads, PAGE_SIZE, head_dim)
        self.layers = list(zip(self.keys.numpy(), self.values.numpy(), strict=True))

    @staticmethod
    def page_bytes(*, layers: int, kv_heads: int, head_dim: int) -> int:
        return 2 * layers * kv_heads * head_dim * PAGE_SIZE * torch.float32.itemsize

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


def attention_reference(
    query: Tensor, keys: Tensor, values: Tensor, *, scale: float, window: int
) -> Tensor:
    """One row's query [heads, head_dim] over its own context [positions, kv_heads, head_dim]."""
    group = len(query) // keys.shape[1]
    keys, values = (each[-window:].repeat_interleave(group, dim=1) for each in (keys, values))
    probs = torch.softmax(torch.einsum("hd,phd->hp", query, keys) * scale, dim=-1)
    return torch.einsum("hp,phd->hd", probs, values)
