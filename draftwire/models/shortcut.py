"""A small draft's pass on a CPU, without transformers' code, which would take a fifth of it."""

from typing import Any

import torch
from torch import Tensor

from draftwire.backends.base import Angles, Batch, Hidden
from draftwire.models.causal import CausalModel
from draftwire.models.fusion import AttentionLayer


class Shortcut:
    """An embedding, fused layers, a norm and the LM head. A trial must show that this is all."""

    def __init__(self, model: CausalModel) -> None:
        self._layers, self._trunk = [each.forward for each in model.layers], model.trunk
        self._embed, self.logits = model.embedding.kernel.rows, model.lm_head.kernel
        self._norm, self._angles = model.trunk.norm.forward, torch.empty(2, 0, 0)

    @staticmethod
    def may_suit(model: CausalModel) -> bool:
        rotary: Any = getattr(model.trunk, "rotary_emb", None)
        is_fused = all(isinstance(each, AttentionLayer) for each in model.layers)
        return is_fused and hasattr(rotary, "inv_freq") and hasattr(model.trunk, "norm")

    def forward(self, batch: Batch) -> Hidden:
        hidden, angles = self._embed(batch.tokens)[None], self._angles_at(batch.positions)
        for layer in self._layers:
            layer(hidden, batch=batch, position_embeddings=angles)
        return Hidden(self._norm(hidden[0]))

    def _angles_at(self, positions: Tensor) -> Angles:
        """From a table that doubles when it must."""
        if (last := max(positions.tolist())) >= self._angles.shape[1]:
            every = torch.arange(1 << last.bit_length())[None]
            self._angles = torch.cat(self._trunk.rotary_emb(self._angles, every))
        cos, sin = self._angles.index_select(1, positions).chunk(2)
        return cos, sin
