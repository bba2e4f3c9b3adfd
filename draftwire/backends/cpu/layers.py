"""Makes the kernels' parts from tensors. All take and give fp32 [rows, width]."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwire.backends.cpu import native
from draftwire.models.blueprint import Activation

Indices = NDArray[np.integer[Any]]


def as_rows(x: Tensor) -> NDArray[np.float32]:
    """A [rows, width] array, which shares the memory of a contiguous tensor."""
    return x.contiguous().numpy().reshape(-1, x.shape[-1])


class Linear:
    """Holds its own packed copy of a bf16 or fp32 weight [outputs, inputs]."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, *, int8: bool = False) -> None:
        self.outputs, self.inputs = weight.shape
        weight, scales = rounded_to_int8(weight) if int8 else (weight, None)
        stored = weight.view(torch.uint16) if weight.dtype == torch.bfloat16 else weight
        self.packed = native.kernels.Linear(
            stored.contiguous().numpy(), _floats(bias), _floats(scales)
        )

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty((len(x), self.outputs))
        self.packed.apply(as_rows(x), as_rows(out))
        return out

    def rows(self, indices: Indices) -> Tensor:
        """Uses the weight as an embedding, so that a tied table is held once."""
        out = torch.empty((len(indices), self.inputs), dtype=torch.float32)
        self.packed.read_rows(indices.astype(np.int64), as_rows(out))
        return out


def rounded_to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers, and one scale for each output. It works in pieces, to need little memory."""
    scales = torch.maximum(weight.amax(1), -weight.amin(1)).float().clamp(min=1e-30) / 127
    pieces = zip(torch.split(weight, 1024), torch.split(scales[:, None], 1024), strict=True)
    return torch.cat([(rows / own).round().to(torch.int8) for rows, own in pieces]), scales


def norm(weight: Tensor, bias: Tensor | None, epsilon: float) -> Any:
    """An RMS norm or, with a bias, a layer norm."""
    return native.kernels.Norm(_floats(weight), _floats(bias), epsilon)


def mlp(up: Linear, down: Linear, activation: Activation) -> Any:
    return native.kernels.Mlp(up.packed, down.packed, native.kernels.Activation[activation.name])


def apply(part: Any, x: Tensor) -> Tensor:
    """Runs a norm, an MLP or a mixture on its own."""
    out = x.new_empty(x.shape)
    part.apply(as_rows(x), as_rows(out))
    return out


def soft_cap(x: Tensor, cap: float) -> None:
    """Works in place."""
    native.kernels.soft_cap(x.numpy(), cap)


def _floats(tensor: Tensor | None) -> NDArray[np.float32] | None:
    return None if tensor is None else tensor.float().numpy()
