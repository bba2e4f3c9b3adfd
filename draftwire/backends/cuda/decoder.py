"""The pass of every model family, in ten launches a layer, and four more for experts.

Stock layers take several times as many, and even in a graph each one costs microseconds.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from draftwire.backends.cuda.attention import attend
from draftwire.backends.cuda.batch import PaddedBatch, Rows
from draftwire.backends.cuda.experts import Mixture
from draftwire.backends.cuda.layers import Norm, activate, add_and_norm, rotate_and_store, soft_cap
from draftwire.distributed.group import Group
from draftwire.distributed.tables import embed, join_logits
from draftwire.models import blueprint as plans
from draftwire.weights.loader import Weights


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Mlp:
    up: Linear
    down: Linear
    activation: plans.Activation

    def __call__(self, x: Tensor) -> Tensor:
        gated = len(self.up.weight) != self.down.weight.shape[1]
        return linear(activate(linear(x, *self.up), self.activation, gated=gated), *self.down)


@dataclass(frozen=True)
class Layer:
    attention: plans.Attention
    attention_norm: Norm
    qkv: Linear
    head_norms: tuple[Norm, Norm] | None
    rotary: plans.Rotary | None
    output: Linear
    attention_out_norm: Norm | None
    mlp_norm: Norm
    mlp: Mlp | Mixture
    mlp_out_norm: Norm | None


class Decoder:
    def __init__(
        self,
        blueprint: plans.Blueprint,
        weights: Weights,
        dtype: torch.dtype,
        device: torch.device,
        context: int,
        group: Group | None,
    ) -> None:
        self._group = group
        self._plan, self._weights, self._dtype, self._device = blueprint, weights, dtype, device
        self._embedding = self._linear(blueprint.embedding).weight
        tied, learned = weights.is_tied(blueprint), blueprint.position_embedding
        self.head = self._embedding if tied else self._linear(blueprint.head).weight
        self._position_embedding = self._linear(learned).weight if learned else None
        tables = blueprint.rotary(context).items()
        self._rotary = {key: (cos.to(device), sin.to(device)) for key, (cos, sin) in tables}
        self._layers = [self._layer(each) for each in blueprint.layers]
        self._final_norm = self._norm(blueprint.final_norm)

    def run(self, batch: PaddedBatch, cache: Tensor, out: Tensor, taps: dict[int, Tensor]) -> None:
        """Writes each row's last hidden state to `out`, and those of the taps.

        `cache` is [layers, 2, slots, kv_heads, head_dim]. The launches depend on shapes alone, so
        a graph of them serves every batch of its bucket.
        """
        residual, depth = self._embed(batch.rows), len(self._layers)
        # What a half of a layer gives joins the residual in the launch of the next norm.
        delta, delta_norm = torch.zeros_like(residual, dtype=self._dtype), None
        for index, (layer, kv) in enumerate(zip(self._layers, cache, strict=True)):
            x = add_and_norm(residual, delta, delta_norm, layer.attention_norm)
            if index in taps:
                taps[index].copy_(residual)
            plan, qkv = layer.attention, linear(x, *layer.qkv).view(len(x), -1, kv.shape[-1])
            rotate_and_store(qkv, batch.rows, kv, layer.rotary, layer.head_norms)
            mixed = attend(qkv, batch, kv, scale=plan.scale, window=plan.window, cap=plan.cap)
            delta = self._whole(linear(mixed, *layer.output))
            x = add_and_norm(residual, delta, layer.attention_out_norm, layer.mlp_norm)
            delta, delta_norm = self._whole(layer.mlp(x)), layer.mlp_out_norm
        out.copy_(add_and_norm(residual, delta, delta_norm, self._final_norm))
        for index, state in ((depth, residual), (depth + 1, out)):
            if index in taps:
                taps[index].copy_(state)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = linear(hidden, self.head)
        if self._plan.logit_cap and len(logits):
            soft_cap(logits, self._plan.logit_cap)
        return join_logits(self._group, self._plan.vocab_size, logits) if self._group else logits

    def _whole(self, share: Tensor) -> Tensor:
        if self._group:
            self._group.all_reduce(share)
        return share

    def _embed(self, rows: Rows) -> Tensor:
        read, group = partial(embedding, weight=self._embedding), self._group
        found = (
            embed(group, self._plan.vocab_size, rows.tokens, read) if group else read(rows.tokens)
        )
        hidden = found.float()
        if self._plan.embedding_scale != 1:
            hidden *= self._plan.embedding_scale
        if self._position_embedding is not None:
            hidden += embedding(rows.positions, self._position_embedding)
        return hidden

    def _layer(self, plan: plans.Layer) -> Layer:
        attention, mlp, norms = plan.attention, plan.mlp, plan.attention.head_norms
        return Layer(
            attention,
            self._norm(plan.attention_norm),
            self._linear(attention.qkv),
            (self._norm(norms[0]), self._norm(norms[1])) if norms else None,
            self._rotary[attention.rope] if attention.rope else None,
            self._linear(attention.output),
            self._norm(plan.attention_out_norm) if plan.attention_out_norm else None,
            self._norm(plan.mlp_norm),
            self._mixture(mlp) if isinstance(mlp, plans.Mixture) else self._mlp(mlp),
            self._norm(plan.mlp_out_norm) if plan.mlp_out_norm else None,
        )

    def _mlp(self, plan: plans.Mlp) -> Mlp:
        return Mlp(self._linear(plan.up), self._linear(plan.down), plan.activation)

    def _mixture(self, plan: plans.Mixture) -> Mixture:
        router, rule = self._linear(plan.router).weight, plan.grouping
        return Mixture(
            router.float() if rule else router,
            self._stack([each.up for each in plan.experts]),
            self._stack([each.down for each in plan.experts]),
            plan.experts[0].activation,
            plan.top_k,
            plan.renormalise,
            (self._place(self._weights.vector(rule.bias)), rule) if rule else None,
            self._mlp(plan.shared) if plan.shared else None,
        )

    def _stack(self, parts: list[plans.Projection]) -> Tensor:
        """Stacks them on the host, so that the GPU never holds them twice."""
        weights = [self._weights.projection(each, self._dtype)[0] for each in parts]
        return torch.stack(weights).to(self._device)

    def _linear(self, plan: plans.Projection) -> Linear:
        weight, bias = self._weights.projection(plan, self._dtype)
        return Linear(self._place(weight), None if bias is None else self._place(bias))

    def _norm(self, plan: plans.Norm) -> Norm:
        weight, bias = self._weights.norm(plan)
        return Norm(self._place(weight), plan.epsilon, None if bias is None else self._place(bias))

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, copy=True, memory_format=torch.contiguous_format)
