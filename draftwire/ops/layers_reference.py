"""The specification of the model's kernels, on either device."""

import torch
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x @ weight.to(x.dtype).T + (0 if bias is None else bias.to(x.dtype))


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)


def gated_silu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return gate * torch.sigmoid(gate) * up


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def attention(query: Tensor, keys: Tensor, values: Tensor, *, scale: float, window: int) -> Tensor:
    """One row's query [heads, head_dim] over its own context [positions, kv_heads, head_dim]."""
    group = len(query) // keys.shape[1]
    keys, values = (each[-window:].repeat_interleave(group, dim=1) for each in (keys, values))
    probs = torch.softmax(torch.einsum("hd,phd->hp", query, keys) * scale, dim=-1)
    return torch.einsum("hp,phd->hd", probs, values)
