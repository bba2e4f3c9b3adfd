"""Paged KV, as the CPU's attention reads it."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from draftwire.cache.pages import Move
from draftwire.cache.span import PAGE_SIZE
from draftwire.models.blueprint import KvShape


class KvCache:
    """Every layer's keys and values, in fp32. A page takes memory when it is first written."""

    def __init__(self, shape: KvShape, pages: int) -> None:
        layers, kv_heads, head_dim = shape.layers, shape.kv_heads, shape.head_dim
        self.keys = torch.empty(layers, pages, kv_heads, head_dim, PAGE_SIZE, dtype=torch.float32)
        self.values = self.keys.new_empty(layers, pages, kv_heads, PAGE_SIZE, head_dim)
        self.layers = list(zip(self.keys.numpy(), self.values.numpy(), strict=True))

    def move(self, moves: Sequence[Move]) -> None:
        """Copies slots in all layers. Every source is read before any slot is written."""
        held = [[part.copy() for part in self._slot(source)] for source, _ in moves]
        for (_, address), parts in zip(moves, held, strict=True):
            for place, part in zip(self._slot(address), parts, strict=True):
                place[...] = part

    def _slot(self, address: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        page, slot = divmod(address, PAGE_SIZE)
        return self.keys.numpy()[:, page, :, :, slot], self.values.numpy()[:, page, :, slot]
