"""Copies KV between a CPU's pages and rows of bf16."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwire.cache.span import PAGE_SIZE, Run, addresses

Floats = NDArray[np.float32]


class CpuKvRows:
    def __init__(self, groups: Iterable[tuple[Floats, Floats]]) -> None:
        """Each group is the keys and the values of some layers, as the executor holds them."""
        # Views, each as [pages, PAGE_SIZE, layers, kv_heads, head_dim].
        self._groups = [
            (keys.transpose(1, 4, 0, 2, 3), values.transpose(1, 3, 0, 2, 4))
            for keys, values in groups
        ]
        self._widths = [2 * keys[0, 0].size for keys, _ in self._groups]
        self.width = sum(self._widths)

    def read(self, runs: Sequence[Run]) -> Tensor:
        at = np.divmod(addresses(runs), PAGE_SIZE)
        groups = (np.stack([keys[at], values[at]], 2) for keys, values in self._groups)
        return torch.cat([torch.from_numpy(each).flatten(1).bfloat16() for each in groups], 1)

    def write(self, run: Run, rows: Tensor) -> None:
        at, parts = np.divmod(addresses([run]), PAGE_SIZE), rows.split_with_sizes(self._widths, 1)
        for (keys, values), part in zip(self._groups, parts, strict=True):
            layers, *heads = keys.shape[2:]
            both = part.float().numpy().reshape(-1, layers, 2, *heads)
            keys[at], values[at] = both[:, :, 0], both[:, :, 1]
