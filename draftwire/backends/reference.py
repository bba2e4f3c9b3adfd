"""The specification of the model's kernels, on either device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from draftwire.backends.base import Activation

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: silu,
    Activation.GELU: gelu,
    Activation.GELU_TANH: partial(gelu, approximate="tanh"),
}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x @ weight.to(x.dtype).T + (0 if bias is None else bias.to(x.dtype))


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    return rms_norm(x - x.mean(-1, keepdim=True), weight, epsilon) + bias


def activate(x: Tensor, activation: Activation, *, gated: bool) -> Tensor:
    if not gated:
        return ACTIVATIONS[activation](x)
    gate, up = x.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap)


def mlp(x: Tensor, up: Tensor, down: Tensor, activation: Activation) -> Tensor:
    active = activate(linear(x, up, None), activation, gated=len(up) == 2 * down.shape[1])
    return linear(active, down, None)


def experts(x: Tensor, chosen: Tensor, up: Tensor, down: Tensor, activation: Activation) -> Tensor:
    """The output of each expert that a row has `chosen`: [rows * top_k, width]."""
    pairs = [(row, expert) for row, own in zip(x, chosen, strict=True) for expert in own]
    return torch.stack([mlp(row, up[expert], down[expert], activation) for row, expert in pairs])


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def attention(
    query: Tensor, keys: Tensor, values: Tensor, *, scale: float, window: int, cap: float
) -> Tensor:
    """One row's query [heads, head_dim] over its own context [positions, kv_heads, head_dim]."""
    group = len(query) // keys.shape[1]
    keys, values = (each[-window:].repeat_interleave(group, dim=1) for each in (keys, values))
    scores = torch.einsum("hd,phd->hp", query, keys) * scale
    probs = torch.softmax(soft_cap(scores, cap) if cap else scores, dim=-1)
    return torch.einsum("hp,phd->hd", probs, values)
