"""A transformers model with no weights, and what a device reads off it."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from draftwire.pages import PAGE_SIZE


def skeleton(config: Any, attention: str) -> Any:
    factory: Any = AutoModelForCausalLM
    with torch.device("meta"):
        # With the checkpoint's dtype, this would switch torch's default for every thread.
        options = {"attn_implementation": attention, "dtype": torch.float32}
        return factory.from_config(deepcopy(config), **options).eval()


@dataclass(frozen=True)
class KvShape:
    layers: int
    kv_heads: int
    head_dim: int

    @classmethod
    def of(cls, model: Any) -> "KvShape":
        layers = model.model.layers
        return cls(len(layers), model.config.num_key_value_heads, layers[0].self_attn.head_dim)

    def page_bytes(self, dtype: torch.dtype) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * PAGE_SIZE * dtype.itemsize


def rotary_table(model: Any, positions: int) -> tuple[Tensor, Tensor]:
    """The stock cosines and sines, [positions, head_dim]. Made once, they fit every batch."""
    stock = type(model.model.rotary_emb)(model.config)
    cos, sin = stock(torch.empty(0, dtype=torch.float32), torch.arange(positions)[None])
    if cos.shape[-1] != KvShape.of(model).head_dim:
        raise ValueError("its RoPE turns only a part of each head")
    return cos[0], sin[0]
