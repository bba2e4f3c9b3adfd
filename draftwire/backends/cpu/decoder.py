"""The pass of every model family, in one call into C++ for each layer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from draftwire.backends.cpu import layers, native
from draftwire.backends.cpu.cache import KvCache
from draftwire.backends.cpu.layout import Layout
from draftwire.cache.span import Span
from draftwire.distributed.group import Group
from draftwire.distributed.tables import embed, join_logits
from draftwire.models.blueprint import Blueprint, Layer, Mixture, Mlp, Norm, Projection
from draftwire.weights.loader import Weights


class Decoder:
    def __init__(
        self,
        blueprint: Blueprint,
        weights: Weights,
        dtype: torch.dtype,
        context: int,
        group: Group | None,
        *,
        int8: bool,
    ) -> None:
        self._plan, self._weights, self._dtype, self._int8 = blueprint, weights, dtype, int8
        self._group = group
        self._embedding = self._linear(blueprint.embedding)
        self._head = self._embedding if weights.is_tied(blueprint) else self._linear(blueprint.head)
        learned = blueprint.position_embedding
        self._position_embedding = self._linear(learned) if learned else None
        self._layers = [self._layer(each) for each in blueprint.layers]
        self._final_norm = self._norm(blueprint.final_norm)
        tables = blueprint.rotary(context).items()
        self._rotary = {key: (cos.numpy(), sin.numpy()) for key, (cos, sin) in tables}

    def run(self, spans: Sequence[Span], cache: KvCache, taps: dict[int, Tensor]) -> Tensor:
        """Returns [sum of the spans' logit_rows, vocab], and fills each tap's [rows, width]."""
        layout = Layout.of(spans)
        at, packed = layout.positions, layout.packed()
        hidden = layers.as_rows(self._embed([token for span in spans for token in span.tokens], at))
        rotary: dict[str | None, Any] = {
            key: (cos[at], sin[at]) for key, (cos, sin) in self._rotary.items()
        }
        states, depth = torch.from_numpy(hidden), len(self._layers)
        exchange = self._exchange(states)
        for index, (plan, layer) in enumerate(zip(self._plan.layers, self._layers, strict=True)):
            if index in taps:
                taps[index].copy_(states)
            angles = rotary.get(plan.attention.rope)
            layer.apply(hidden, angles, packed, *cache.layers[index], exchange)
        if depth in taps:
            taps[depth].copy_(states)
        if depth + 1 in taps:
            taps[depth + 1].copy_(layers.apply(self._final_norm, states))

        starts = zip(spans, layout.row_starts.tolist(), strict=False)
        rows = [start + row for span, start in starts for row in span.rows_with_logits]
        logits = self._head(layers.apply(self._final_norm, torch.from_numpy(hidden[rows])))
        if self._plan.logit_cap:
            layers.soft_cap(logits, self._plan.logit_cap)
        return join_logits(self._group, self._plan.vocab_size, logits) if self._group else logits

    def _exchange(self, states: Tensor) -> tuple[object, object] | None:
        """Where a layer puts its share of an output, and what it calls to have the whole there."""
        if not self._group:
            return None
        share = torch.empty_like(states)
        return share.numpy(), partial(self._group.all_reduce, share)

    def _embed(self, tokens: list[int], positions: layers.Indices) -> Tensor:
        def read(rows: Tensor) -> Tensor:
            return self._embedding.rows(rows.numpy())

        ids, group = torch.tensor(tokens), self._group
        hidden = embed(group, self._plan.vocab_size, ids, read) if group else read(ids)
        hidden *= self._plan.embedding_scale
        if self._position_embedding:
            hidden += self._position_embedding.rows(positions)
        return hidden

    def _layer(self, plan: Layer) -> Any:
        attention, mlp = plan.attention, plan.mlp
        query_norm, key_norm = attention.head_norms or (None, None)
        return native.kernels.DecoderLayer(
            attention_norm=self._norm(plan.attention_norm),
            qkv=self._linear(attention.qkv).packed,
            query_norm=self._norm(query_norm),
            key_norm=self._norm(key_norm),
            shape=native.kernels.AttentionShape(
                self._plan.heads, attention.scale, attention.window, attention.cap
            ),
            output=self._linear(attention.output).packed,
            attention_out_norm=self._norm(plan.attention_out_norm),
            mlp_norm=self._norm(plan.mlp_norm),
            mlp=self._mixture(mlp) if isinstance(mlp, Mixture) else self._mlp(mlp),
            mlp_out_norm=self._norm(plan.mlp_out_norm),
        )

    def _mixture(self, plan: Mixture) -> Any:
        router, experts = self._linear(plan.router), [self._mlp(each) for each in plan.experts]
        grouping, shared = None, self._mlp(plan.shared) if plan.shared else None
        if rule := plan.grouping:
            bias = self._weights.vector(rule.bias).tolist()
            grouping = native.kernels.Grouping(bias, rule.groups, rule.kept, rule.scale)
        return native.kernels.Mixture(
            router.packed, experts, plan.top_k, plan.renormalise, grouping, shared
        )

    def _mlp(self, plan: Mlp) -> Any:
        return layers.mlp(self._linear(plan.up), self._linear(plan.down), plan.activation)

    def _linear(self, plan: Projection) -> layers.Linear:
        return layers.Linear(*self._weights.projection(plan, self._dtype), int8=self._int8)

    def _norm(self, plan: Norm | None) -> Any:
        return layers.norm(*self._weights.norm(plan), plan.epsilon) if plan else None
