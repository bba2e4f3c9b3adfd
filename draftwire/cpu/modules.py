"""Our stand-ins for parts of a transformers model."""

from typing import Any

from torch import Tensor, nn

from draftwire.cpu import native
from draftwire.cpu.attention import PagedBatch
from draftwire.cpu.layers import Linear, RmsNorm, as_rows, gated_silu


def paged_attention(
    module: Any,
    query: Tensor,  # [1, heads, rows, head_dim], as are key and value
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    paged: PagedBatch,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The attention function that we register with transformers."""
    if softcap is not None or s_aux is not None:
        raise NotImplementedError("attention with soft-capping or sinks")
    rows = (each[0].transpose(0, 1) for each in (query, key, value))
    out = paged.attend(module.layer_idx, *rows, scale=scaling, window=sliding_window or 0)
    return out[None], None


class RotaryTable(nn.Module):
    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        super().__init__()
        self.cos, self.sin = cos, sin

    def forward(self, _: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        return self.cos[position_ids], self.sin[position_ids]


class GatedMlp(nn.Module):
    def __init__(self, gate_up: Linear, down: Linear) -> None:
        super().__init__()
        self.gate_up, self.down = gate_up, down

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(gated_silu(self.gate_up(x)))
        return out


class FusedLayer(nn.Module):
    """A Llama decoder layer as one kernel call. It updates the hidden states in place."""

    def __init__(
        self,
        stock_attention: Any,
        norms: tuple[RmsNorm, RmsNorm],
        qkv: Linear,
        output: Linear,
        mlp: GatedMlp,
    ) -> None:
        super().__init__()
        self.index = stock_attention.layer_idx
        self.packed = native.kernels.DecoderLayer(
            *(norm.weight for norm in norms),
            norms[0].epsilon,
            *(linear.packed for linear in (qkv, output, mlp.gate_up, mlp.down)),
            stock_attention.config.num_attention_heads,
            stock_attention.scaling,
        )

    def forward(
        self,
        hidden: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        paged: PagedBatch,
        **_: Any,
    ) -> Tensor:
        cos, sin = map(as_rows, position_embeddings)
        self.packed.apply(as_rows(hidden), cos, sin, paged.layout, *paged.cache.layers[self.index])
        return hidden
