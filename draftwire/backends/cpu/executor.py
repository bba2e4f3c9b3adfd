"""The paged cache on a CPU, and a pass over it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwire.backends.base import Angles, Batch, DeltaWeights, Executor, Forward, Hidden
from draftwire.backends.cpu import native
from draftwire.backends.cpu.kv_rows import CpuKvRows, Floats
from draftwire.backends.cpu.layers import as_rows
from draftwire.backends.cpu.layout import Layout
from draftwire.cache.kv import Attention, Recurrence
from draftwire.cache.pages import Move
from draftwire.cache.plan import CachePlan, Group, Sizes
from draftwire.cache.span import PAGE_SIZE, Span


class Pages(NamedTuple):
    """Of one layer, or with one more axis, of all the layers of one group."""

    keys: Floats  # [pages, kv_heads, head_dim, PAGE_SIZE], or empty if they are latent
    values: Floats  # [pages, kv_heads, PAGE_SIZE, head_dim], which are then the keys too


class AttentionLayer(NamedTuple):
    attention: Attention
    pages: Pages
    is_windowed: bool


class RecurrentLayer(NamedTuple):
    shape: Any  # the kernels' own
    slots: Floats  # [pages, PAGE_SIZE, slot_width]
    states: Floats  # [states, state_width]


def shape_of(attention: Attention, heads: int) -> Any:
    visibility = native.kernels.Visibility[attention.visibility.name]
    options = attention.scale, attention.window, attention.cap, visibility, attention.kv.latent
    return native.kernels.AttentionShape(heads, *options)


class CpuBatch(Batch):
    def __init__(
        self,
        spans: Sequence[Span],
        layers: Iterable[AttentionLayer],
        recurrent: Iterable[RecurrentLayer] = (),
    ) -> None:
        self._spans, self._layers, self._recurrent = spans, iter(layers), iter(recurrent)
        self.layout = layout = Layout.of(spans)
        self._packed = layout.packed()
        self.positions = torch.from_numpy(layout.positions.astype(np.int64))
        self.tokens = torch.from_numpy(
            np.array([e for span in spans for e in span.tokens], np.int64)
        )
        self._last_given: tuple[object, object] = None, None

    def arrays_of(self, hidden: Tensor, angles: Angles | None) -> tuple[object, object]:
        """For a fused layer. Most get the tensors that the one before has had."""
        if hidden is not self._last_given[0] or angles is not self._last_given[1]:
            rotary = angles and (angles[0].numpy()[0], angles[1].numpy()[0])
            self._last_given, self._arrays = (hidden, angles), (hidden.numpy()[0], rotary)
        return self._arrays

    def next_attention(self) -> tuple[Attention, tuple[Any, ...]]:
        """The next layer, with the kernels' arguments that say where its KV lies."""
        attention, pages, is_windowed = next(self._layers)
        return attention, (self._windowed if is_windowed else self._packed, *pages)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        (attention, cache), (rows, heads, _) = self.next_attention(), query.shape
        qkv = torch.cat([query, key, value][: 1 + attention.kv.planes], 1).flatten(1)
        sinks = options["s_aux"].numpy() if attention.has_sinks else None
        out = np.empty((rows, heads * attention.kv.value_dim), np.float32)
        native.kernels.attend(as_rows(qkv), *cache, shape_of(attention, heads), sinks, out)
        return torch.from_numpy(out).view(rows, heads, attention.kv.value_dim)

    def recur(self, rows: Tensor, shape: Recurrence, weights: DeltaWeights) -> Tensor:
        layer, out = next(self._recurrent), np.empty((len(rows), shape.values), np.float32)
        cache = self._windowed, self._states, layer.slots, layer.states, layer.shape
        vectors = (each.numpy() for each in weights[:4])
        native.kernels.recur(as_rows(rows), *cache, *vectors, weights.epsilon, out)
        return torch.from_numpy(out)

    @cached_property
    def _windowed(self) -> Any:
        return Layout.of(self._spans, windowed=True).packed()

    @cached_property
    def _states(self) -> NDArray[np.int32]:
        return np.array([span.states for span in self._spans], np.int32)


class CpuExecutor(Executor):
    """The cache is fp32. A page takes memory when it is first written."""

    def __init__(self, plan: CachePlan, sizes: Sizes) -> None:
        self.caches = {
            group: _allocate(group, count, sizes) for group, count in Counter(plan.groups()).items()
        }
        own = plan.assign({group: map(Pages, *cache) for group, cache in self.caches.items()})
        self.layers = [
            AttentionLayer(each, pages, plan.group_of(each).is_windowed)
            for each, pages in zip(plan.attention, own, strict=True)
        ]
        if not (plan.window or plan.recurrence or any(each.kv.latent for each in self.caches)):
            self.kv_rows = CpuKvRows(self.caches.values())
        self.recurrent: list[RecurrentLayer] = []
        self.slots: Floats | None = None
        if shape := plan.recurrence:
            count, packed = plan.recurrent_layers, native.kernels.RecurrenceShape(*astuple(shape))
            self.slots = _empty(count, sizes.window_pages, PAGE_SIZE, shape.slot_width)
            states = _empty(count, sizes.states, shape.state_width)
            self.recurrent = [
                RecurrentLayer(packed, *e) for e in zip(self.slots, states, strict=True)
            ]

    def run(self, forward: Forward, spans: Sequence[Span], inputs: Tensor | None = None) -> Hidden:
        batch = CpuBatch(spans, self.layers, self.recurrent)
        if inputs is not None:
            batch.inputs = inputs
        states, aux = forward(batch)
        starts = zip(spans, batch.layout.row_starts.tolist(), strict=False)
        rows = [start + row for span, start in starts for row in span.rows_with_logits]
        return Hidden(torch.from_numpy(states.numpy()[rows]), aux)

    def move(self, paths: Sequence[Sequence[Move]]) -> None:
        """A path's moves go in order, since each writes below all the sources that follow it."""
        for move in (move for path in paths for move in path):
            for source, to in zip(self._slot(*move[::2]), self._slot(*move[1::2]), strict=True):
                to[...] = source

    def _slot(self, address: int, window_address: int = 0) -> Iterator[Floats]:
        for group, (keys, values) in self.caches.items():
            page, slot = divmod(window_address if group.is_windowed else address, PAGE_SIZE)
            yield from (keys[:, page, :, :, slot], values[:, page, :, slot])
        if self.slots is not None:
            yield self.slots[:, window_address // PAGE_SIZE, window_address % PAGE_SIZE]


def _allocate(group: Group, layers: int, sizes: Sizes) -> Pages:
    kv, pages = group.kv, sizes.of(group)
    return Pages(
        _empty(layers, pages, kv.heads, 0 if kv.latent else kv.head_dim, PAGE_SIZE),
        _empty(layers, pages, kv.heads, PAGE_SIZE, kv.head_dim),
    )


def _empty(*shape: int) -> Floats:
    """Not NumPy's memory, whose huge pages would make a first write cost 2 MB a layer."""
    return torch.empty(shape, dtype=torch.float32).numpy()
