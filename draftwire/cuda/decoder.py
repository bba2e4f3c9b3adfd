"""The pass of all four model families, in ten launches a layer.

Stock layers take several times as many, and even in a graph each one costs microseconds.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from draftwire.cuda.attention import attend
from draftwire.cuda.batch import PaddedBatch
from draftwire.cuda.layers import Norm, add_rms_norm, gated_silu, rotate_and_store
from draftwire.model.skeleton import rotary_table
from draftwire.model.weights import Weights


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    head_norms: tuple[Norm, Norm] | None
    scale: float
    window: int  # 0 for none
    output: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear


class Decoder:
    def __init__(
        self,
        skeleton: Any,
        weights: Weights,
        dtype: torch.dtype,
        device: torch.device,
        context: int,
    ) -> None:
        self._weights, self._dtype, self._device = weights, dtype, device
        self._embedding = self._linear(skeleton.model.embed_tokens).weight
        self.head = self._embedding if weights.tied else self._linear(skeleton.lm_head).weight
        self._layers = [self._layer(each) for each in skeleton.model.layers]
        self._final_norm = self._norm(skeleton.model.norm)
        cos, sin = rotary_table(skeleton, context)
        self._rotary = cos.to(device).contiguous(), sin.to(device).contiguous()

    def run(self, batch: PaddedBatch, cache: Tensor, out: Tensor) -> None:
        """Writes each row's last hidden state. `cache` is [layers, 2, slots, kv_heads, head_dim].

        The launches depend on shapes alone, so a graph of them serves every batch of its bucket.
        """
        delta = embedding(batch.rows.tokens, self._embedding)
        residual = torch.zeros_like(delta, dtype=torch.float32)
        for layer, kv in zip(self._layers, cache, strict=True):
            qkv = linear(add_rms_norm(residual, delta, layer.attention_norm), *layer.qkv)
            qkv = qkv.view(len(qkv), -1, kv.shape[-1])
            rotate_and_store(qkv, batch.rows, kv, self._rotary, layer.head_norms)
            mixed = attend(qkv, batch, kv, scale=layer.scale, window=layer.window)
            delta = linear(mixed, *layer.output)
            gate_up = linear(add_rms_norm(residual, delta, layer.mlp_norm), *layer.gate_up)
            delta = linear(gated_silu(gate_up), *layer.down)
        out.copy_(add_rms_norm(residual, delta, self._final_norm))

    def _layer(self, stock: Any) -> Layer:
        attention, mlp, config = stock.self_attn, stock.mlp, stock.self_attn.config
        # Mistral has one window for the model, Qwen one for each layer, and Llama none.
        windowed = config if config.model_type == "mistral" else attention
        has_norms = hasattr(attention, "q_norm")
        return Layer(
            self._norm(stock.input_layernorm),
            self._linear(attention.q_proj, attention.k_proj, attention.v_proj),
            (self._norm(attention.q_norm), self._norm(attention.k_norm)) if has_norms else None,
            attention.scaling,
            getattr(windowed, "sliding_window", None) or 0,
            self._linear(attention.o_proj),
            self._norm(stock.post_attention_layernorm),
            self._linear(mlp.gate_proj, mlp.up_proj),
            self._linear(mlp.down_proj),
        )

    def _linear(self, *stock: Any) -> Linear:
        weight, bias = self._weights.weight(*stock), self._weights.bias(*stock)
        return Linear(self._place(weight), None if bias is None else self._place(bias))

    def _norm(self, stock: Any) -> Norm:
        return Norm(self._place(self._weights.weight(stock)), stock.variance_epsilon)

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._dtype, copy=True)
