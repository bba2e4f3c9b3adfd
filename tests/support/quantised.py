"""Random quantised matrices, in a layout for each path through the kernels."""

from dataclasses import replace

import torch
from torch.nn.functional import pad

from draftwire.weights.quantised import FP4, FP8, Coding, Factor, Quantised, centred

HALF, BYTE, POWER = torch.float16, torch.int8, torch.float8_e8m0fnu
K_FACTORS = (HALF, 256), (BYTE, 32)
# A coding, and the type and width of each factor of its scales and of its offsets.
LAYOUTS = {
    "4": (centred(4), [(torch.bfloat16, 96)], []),
    "4-offsets": (Coding(4), K_FACTORS, K_FACTORS),
    "4-sorted": (centred(4), [(HALF, 128)], [(HALF, 128), (BYTE, 128)]),
    "4-table": (FP4, [(POWER, 32)], []),
    "5": (centred(5), [(HALF, 32)], []),
    "5-offsets": (Coding(5), [(HALF, 32)], [(HALF, 32)]),
    "6": (centred(6), [(HALF, 256), (BYTE, 16)], []),
    "8": (centred(8), [(torch.float32, 10**6)], []),
    "8-offsets": (centred(8), [(HALF, 64)], [(HALF, 64), (HALF, 64)]),
    "fp8": (FP8, [(torch.float32, 128)], []),
}


def random_quantised(layout, *shape):
    """Its weights are at most about 1."""
    coding, *parts = LAYOUTS[layout]

    def factor(dtype, width):
        values = 2 * torch.rand(*shape[:-1], -(-shape[-1] // width)) - 1
        if dtype == POWER:
            return Factor((122 + 3 * values).to(torch.uint8).view(POWER), width)
        return Factor((values * (8 if dtype == BYTE else 2.0**-coding.bits)).to(dtype), width)

    codes = torch.randint(2**coding.bits, shape, dtype=torch.uint8)
    if coding.is_float:
        codes = codes.masked_fill(codes & 127 == 127, 0)  # those are NaN
    weight = Quantised(coding, codes, *(tuple(factor(*each) for each in part) for part in parts))
    return replace(weight, order=torch.randperm(shape[-1])) if "sorted" in layout else weight


def stored_bytes(weight):
    if isinstance(weight, torch.Tensor):
        return weight.nbytes
    factors = sum(each.values.nbytes for each in (*weight.scales, *weight.offsets))
    return weight.codes.numel() * weight.coding.bits // 8 + factors


def rounded(x, weight):
    """What a CPU's kernels make of their inputs: 8 bits, with a scale for each 32."""
    if weight.coding.is_float:
        return x
    order = torch.arange(x.shape[1]) if weight.order is None else weight.order
    groups = pad(x[:, order], (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    most = groups.abs().amax(2, keepdim=True)
    whole = (groups * (torch.tensor(127.0) / most)).round()
    return (whole * most / 127).flatten(1)[:, order.argsort()]
