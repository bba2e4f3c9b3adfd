"""Swaps our layers, with their weights, into a transformers model that has none."""

from typing import Any

from torch import nn

from draftwire.cpu.layers import Embedding, Linear, RmsNorm
from draftwire.cpu.modules import FusedLayer, GatedMlp, RotaryTable
from draftwire.model.skeleton import rotary_table
from draftwire.model.weights import Weights


def assemble(model: Any, weights: Weights, *, positions: int) -> None:
    """Turns a skeleton into a model that runs, for positions below `positions`."""
    parts, body = _Parts(weights), model.model
    table = parts.linear(body.embed_tokens)
    model.lm_head = table if weights.tied else parts.linear(model.lm_head)
    body.embed_tokens = Embedding(table)
    body.norm = parts.norm(body.norm)
    body.rotary_emb = RotaryTable(*rotary_table(model, positions))
    build = parts.fused_layer if model.config.model_type == "llama" else parts.layer
    body.layers = nn.ModuleList(build(layer) for layer in body.layers)


class _Parts:
    """Makes our layers from stock ones."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def linear(self, *stock: Any) -> Linear:
        """One layer that gives the outputs of several, side by side."""
        return Linear(self._weights.weight(*stock), self._weights.bias(*stock))

    def norm(self, stock: Any) -> RmsNorm:
        return RmsNorm(self._weights.weight(stock), stock.variance_epsilon)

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
