"""The linear layer, the norm and the activation. All take and give fp32 [..., width]."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from draftwire.cpu import native


def as_rows(x: Tensor) -> NDArray[np.float32]:
    """A [rows, width] array, which shares the memory of a contiguous tensor."""
    return x.contiguous().numpy().reshape(-1, x.shape[-1])


class Linear(nn.Module):
    """Holds its own packed copy of a bf16 or fp32 weight [outputs, inputs]."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.outputs, self.inputs = weight.shape
        stored = weight.view(torch.uint16) if weight.dtype == torch.bfloat16 else weight
        self.packed = native.kernels.Linear(
            stored.contiguous().numpy(), None if bias is None else bias.float().numpy()
        )

    def forward(self, x: Tensor) -> Tensor:
        out = x.new_empty((*x.shape[:-1], self.outputs))
        self.packed.apply(as_rows(x), as_rows(out))
        return out


class Embedding(nn.Module):
    """Looks rows up in a Linear's weight, so that a tied table is held once."""

    def __init__(self, table: Linear) -> None:
        super().__init__()
        self.table = table

    def forward(self, tokens: Tensor) -> Tensor:
        out = torch.empty((*tokens.shape, self.table.inputs), dtype=torch.float32)
        self.table.packed.read_rows(tokens.flatten().numpy(), as_rows(out))
        return out


class RmsNorm(nn.Module):
    def __init__(self, weight: Tensor, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon = weight.float().numpy().copy(), epsilon

    def forward(self, x: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        native.kernels.rms_norm(as_rows(x), self.weight, self.epsilon, as_rows(out))
        return out


def gated_silu(gate_up: Tensor) -> Tensor:
    out = gate_up.new_empty((*gate_up.shape[:-1], gate_up.shape[-1] // 2))
    native.kernels.gated_silu(as_rows(gate_up), as_rows(out))
    return out
