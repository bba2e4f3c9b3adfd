"""The paged KV on a CPU, and a pass over it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwire.backends.base import Batch, Executor, Forward, Hidden
from draftwire.backends.cpu import native
from draftwire.backends.cpu.layers import as_rows
from draftwire.backends.cpu.layout import Layout
from draftwire.cache.kv import Attention
from draftwire.cache.pages import Move
from draftwire.cache.span import PAGE_SIZE, Span


class Pages(NamedTuple):
    """Of one layer, or with one more axis, of all the layers of one shape."""

    keys: NDArray[np.float32]  # [pages, kv_heads, head_dim, PAGE_SIZE]
    values: NDArray[np.float32]  # [pages, kv_heads, PAGE_SIZE, head_dim]


def shape_of(attention: Attention, heads: int) -> Any:
    visibility = native.kernels.Visibility[attention.visibility.name]
    options = attention.scale, attention.window, attention.cap, visibility
    return native.kernels.AttentionShape(heads, *options)


class CpuBatch(Batch):
    def __init__(self, layout: Layout, layers: Iterator[tuple[Attention, Pages]]) -> None:
        self.layout, self.layers = layout.packed(), layers
        self.positions = torch.from_numpy(layout.positions.astype(np.int64))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        (attention, pages), (rows, heads, head_dim) = next(self.layers), query.shape
        qkv, shape = torch.cat([query, key, value], 1).flatten(1), shape_of(attention, heads)
        out = np.empty((rows, heads * head_dim), np.float32)
        native.kernels.attend(as_rows(qkv), self.layout, *pages, shape, out)
        return torch.from_numpy(out).view(query.shape)


class CpuExecutor(Executor):
    """The KV is fp32. A page takes memory when it is first written."""

    def __init__(self, layers: Sequence[Attention], pages: int) -> None:
        self.caches: list[Pages] = []
        unused = {}
        for kv, count in Counter(each.kv for each in layers).items():
            # Not NumPy's memory, whose huge pages would make a first write cost 2 MB a layer.
            keys = torch.empty(count, pages, kv.heads, kv.head_dim, PAGE_SIZE, dtype=torch.float32)
            values = keys.new_empty(count, pages, kv.heads, PAGE_SIZE, kv.head_dim)
            self.caches.append(cache := Pages(keys.numpy(), values.numpy()))
            unused[kv] = map(Pages, *cache)
        self._layers = [(each, next(unused[each.kv])) for each in layers]

    def run(self, forward: Forward, spans: Sequence[Span], inputs: Tensor | None = None) -> Hidden:
        layout = Layout.of(spans)
        batch = CpuBatch(layout, iter(self._layers))
        batch.tokens = torch.tensor([token for span in spans for token in span.tokens])
        if inputs is not None:
            batch.inputs = inputs
        states, aux = forward(batch)
        starts = zip(spans, layout.row_starts.tolist(), strict=False)
        rows = [start + row for span, start in starts for row in span.rows_with_logits]
        return Hidden(torch.from_numpy(states.numpy()[rows]), aux)

    def move(self, paths: Sequence[Sequence[Move]]) -> None:
        """Every source is read before any slot is written."""
        moves = [move for path in paths for move in path]
        held = [[part.copy() for part in self._slot(source)] for source, _ in moves]
        for (_, address), parts in zip(moves, held, strict=True):
            for place, part in zip(self._slot(address), parts, strict=True):
                place[...] = part

    def _slot(self, address: int) -> Iterator[NDArray[np.float32]]:
        page, slot = divmod(address, PAGE_SIZE)
        for keys, values in self.caches:
            yield from (keys[:, page, :, :, slot], values[:, page, :, slot])
