"""Builds a transformers model with no weights, and swaps our layers in with theirs."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM

from draftwire.model.layers import FusedLayer, GatedMlp, RotaryTable, paged_attention
from draftwire.model.weights import Weights
from draftwire.ops.layers import Embedding, Linear, RmsNorm


def skeleton(config: Any) -> Any:
    AttentionInterface.register("draftwire", paged_attention)
    factory: Any = AutoModelForCausalLM
    with torch.device("meta"):
        return factory.from_config(config, attn_implementation="draftwire").eval()


def assemble(model: Any, weights: Weights, *, positions: int) -> None:
    """Turns a skeleton into a model that runs, for positions below `positions`."""
    parts, body = _Parts(model, weights), model.model
    table = parts.linear(body.embed_tokens)
    tied = model.config.tie_word_embeddings and "lm_head.weight" not in weights.unread
    model.lm_head = table if tied else parts.linear(model.lm_head)
    body.embed_tokens = Embedding(table)
    body.norm = parts.norm(body.norm)
    body.rotary_emb = RotaryTable(type(body.rotary_emb)(model.config), positions)
    build = parts.fused_layer if model.config.model_type == "llama" else parts.layer
    body.layers = nn.ModuleList(build(layer) for layer in body.layers)
    if weights.unread:
        raise ValueError(f"its tensor {min(weights.unread)} has no place in the model")


class _Parts:
    """Makes our layers from stock ones, finding their weights by the stock names."""

    def __init__(self, model: nn.Module, weights: Weights) -> None:
        self._names = {module: name for name, module in model.named_modules()}
        self._weights = weights

    def linear(self, *stock: Any) -> Linear:
        """One layer that gives the outputs of several, side by side."""
        has_bias = getattr(stock[0], "bias", None) is not None
        return Linear(self._take(stock, "weight"), self._take(stock, "bias") if has_bias else None)

    def norm(self, stock: Any) -> RmsNorm:
        return RmsNorm(self._take((stock,), "weight"), stock.variance_epsilon)

    def mlp(self, stock: Any) -> GatedMlp:
        return GatedMlp(self.linear(stock.gate_proj, stock.up_proj), self.linear(stock.down_proj))

    def layer(self, stock: Any) -> nn.Module:
        """Keeps the stock layer's own wiring, around our parts."""
        stock.mlp = self.mlp(stock.mlp)
        for name, part in list(stock.named_modules()):
            if isinstance(part, nn.Linear):
                stock.set_submodule(name, self.linear(part))
            elif hasattr(part, "variance_epsilon"):
                stock.set_submodule(name, self.norm(part))
        layer: nn.Module = stock
        return layer

    def fused_layer(self, stock: Any) -> nn.Module:
        attention = stock.self_attn
        return FusedLayer(
            attention,
            (self.norm(stock.input_layernorm), self.norm(stock.post_attention_layernorm)),
            self.linear(attention.q_proj, attention.k_proj, attention.v_proj),
            self.linear(attention.o_proj),
            self.mlp(stock.mlp),
        )

    def _take(self, modules: tuple[Any, ...], kind: str) -> Tensor:
        tensors = [
            self._weights.take(f"{self._names[module]}.{kind}", getattr(module, kind).shape)
            for module in modules
        ]
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
