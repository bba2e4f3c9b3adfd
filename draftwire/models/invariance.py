"""Keeps the stock code between our operations from rounding a row by the rows beside it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# On a CPU, torch computes these in vectors, and the last few elements by other, scalar code.
WITH_SCALAR_TAIL = {
    *(torch.sigmoid, Tensor.sigmoid, functional.silu, functional.gelu, functional.mish),
    *(functional.softplus, functional.elu),
}
VECTOR_ELEMENTS = 64  # a multiple of the step of torch's loops, on any instruction set


class WholeVectors(TorchFunctionMode):
    """Pads the input of those functions, so that no element falls in the tail."""

    was_needed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in WITH_SCALAR_TAIL or not args or kwargs.get("inplace"):
            return func(*args, **kwargs)
        self.was_needed, (x, *others) = True, args
        padded = functional.pad(x.reshape(-1), (0, -x.numel() % VECTOR_ELEMENTS))
        return func(padded, *others, **kwargs)[: x.numel()].view(x.shape)
