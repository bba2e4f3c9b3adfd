"""Decoder layers for heads. Products run on the device's kernels, and all else in fp32 torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeRotaryEmbedding

from drafter_svc.methods.heads.attention import Rows
from drafter_svc.methods.heads.tensors import Tensors
from draftwire.backends.base import Backend

Part = Callable[[Tensor], Tensor]


class Parts:
    """Makes a head's parts from its tensors, whose names it is given without `.weight`."""

    def __init__(self, tensors: Tensors, config: Any, device: Backend) -> None:
        if config.hidden_act != "silu":
            raise ValueError(f"its activation is {config.hidden_act}, not silu")
        self.tensors, self.config, self.device = tensors, config, device
        self.width: int = config.hidden_size
        self.head_dim = (
            getattr(config, "head_dim", None) or self.width // config.num_attention_heads
        )
        # Of transformers' rotary classes, this one also honours a partial_rotary_factor.
        self.rotary = Glm4MoeRotaryEmbedding(config).to(device.where)

    def linear(self, inputs: int, outputs: dict[str, int], *, bias: bool = False) -> Part:
        """One product that gives the outputs of several stored ones, side by side."""
        take = self.tensors.take
        weight = torch.cat([take(f"{name}.weight", size, inputs) for name, size in outputs.items()])
        biases = [take(f"{name}.bias", size) for name, size in outputs.items() if bias]
        return self.device.linear(weight, torch.cat(biases) if bias else None)

    def vector(self, name: str, size: int) -> Tensor:
        return self.tensors.take(name, size).to(self.device.where, torch.float32, copy=True)

    def norm(self, name: str, size: int | None = None) -> Part:
        weight = self.vector(f"{name}.weight", size or self.width)
        return lambda x: rms_norm(x, weight.shape, weight, self.config.rms_norm_eps)

    def mlp(self, name: str, inner: int) -> Part:
        bias = getattr(self.config, "mlp_bias", False)
        both = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        up = self.linear(self.width, both, bias=bias)
        down = self.linear(inner, {f"{name}.down_proj": self.width}, bias=bias)

        def run(x: Tensor) -> Tensor:
            gate, value = up(x).chunk(2, -1)
            return down(silu(gate) * value)

        return run


class Layer:
    """A pre-norm decoder layer. `cache` is given once the head knows how many pages fit."""

    cache: Tensor  # [2, slots, kv_heads, head_dim]

    def __init__(
        self,
        parts: Parts,
        name: str,
        *,
        inputs: int | None = None,
        mlp: Part | None = None,
        window: int = 0,
        causal: bool = True,
        norms_heads: bool = False,
    ) -> None:
        config, size, own = parts.config, parts.head_dim, f"{name}.self_attn"
        queries, keys = size * config.num_attention_heads, size * config.num_key_value_heads
        inputs, bias = inputs or parts.width, config.attention_bias
        self.kv_shape = config.num_key_value_heads, size
        self._window, self._causal = window, causal
        self.input_norm = parts.norm(f"{name}.input_layernorm")
        self._query = parts.linear(inputs, {f"{own}.q_proj": queries}, bias=bias)
        self._kv = parts.linear(inputs, {f"{own}.k_proj": keys, f"{own}.v_proj": keys}, bias=bias)
        is_normed = (
            norms_heads or config.model_type == "qwen3" or getattr(config, "use_qk_norm", False)
        )
        self._query_norm = parts.norm(f"{own}.q_norm", size) if is_normed else None
        self._key_norm = parts.norm(f"{own}.k_norm", size) if is_normed else None
        output_bias = bias and config.model_type != "glm4_moe"
        self._output = parts.linear(queries, {f"{own}.o_proj": parts.width}, bias=output_bias)
        self._mlp_norm = parts.norm(f"{name}.post_attention_layernorm")
        self._mlp = mlp or parts.mlp(f"{name}.mlp", config.intermediate_size)

    def __call__(self, hidden: Tensor, rows: Rows, inputs: Tensor | None = None) -> Tensor:
        """`inputs` go to attention, in place of the normed `hidden`."""
        inputs = self.input_norm(hidden) if inputs is None else inputs
        self.store(inputs, rows)
        queries = self._turn(self._query(inputs), self._query_norm, rows)
        mixed = rows.attend(self.cache, queries, window=self._window, causal=self._causal)
        hidden = hidden + self._output(mixed)
        return hidden + self._mlp(self._mlp_norm(hidden))

    def store(self, inputs: Tensor, rows: Rows) -> None:
        keys, values = self._kv(inputs).chunk(2, -1)
        keys = self._turn(keys, self._key_norm, rows)
        rows.store(self.cache, keys, values.reshape(keys.shape))

    def _turn(self, x: Tensor, norm: Part | None, rows: Rows) -> Tensor:
        x = x.reshape(len(x), -1, self.kv_shape[1])
        return rows.turn(norm(x) if norm else x)


def windows(config: Any) -> list[int]:
    """For each layer, how many positions it sees, or 0 for all."""
    kinds = getattr(config, "layer_types", None) or [""] * config.num_hidden_layers
    return [(config.sliding_window or 0) * (kind == "sliding_attention") for kind in kinds]


class LmHead:
    """Gives logits over the target's vocabulary, -inf where the head's own has no such token."""

    def __init__(self, product: Part, ids: Tensor | None, vocab_size: int) -> None:
        self._product, self._ids, self._vocab_size = product, ids, vocab_size

    def __call__(self, states: Tensor) -> Tensor:
        logits = self._product(states)
        if self._ids is None:
            return logits
        self._ids = self._ids.to(logits.device)
        spread = logits.new_full((len(logits), self._vocab_size), -torch.inf)
        return spread.index_copy_(1, self._ids, logits)
