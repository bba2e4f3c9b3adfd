"""Times a product with quantised weights, against cuBLAS with the same weights in 16 bits."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.gpu.figures import Figure, microseconds, ratios
from benchmarks.gpu.setup import Setup
from draftwire.backends.cuda import gpu as hardware
from draftwire.backends.cuda.backend import CudaBackend
from draftwire.weights.formats import Format
from draftwire.weights.quantised import FP8, Factor, Quantised, centred


def measure(setup: Setup) -> Iterator[Figure]:
    """The matrix is the gate and up projections of Llama-3.1-8B, which no GPU's cache holds."""
    gpu, scale = hardware.Gpu("cuda"), setup.scale
    backend, held = CudaBackend(gpu), Format(getattr(torch, scale.dtype))
    outputs, inputs = (8, 128) if setup.on_host else (28672, 4096)
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    scales = (Factor(torch.rand(outputs, inputs // 128).half(), 128),)
    for name, coding in {"4-bit": centred(4), "FP8": FP8}.items():
        weight = Quantised(coding, codes, scales)
        kernels = [backend.linear(each, None, held) for each in (weight, weight.dequantise())]
        for rows in (1, 16, scale.context):
            x = torch.randn(rows, inputs, device=gpu.device).to(held.dtype)
            graphs = (gpu.capture(partial(each, x)) for each in kernels)
            ours, peer = microseconds(gpu, scale.repeats, *graphs)
            yield Figure(f"a {name} product of {rows} rows", ours, "us")
            yield Figure("  over cuBLAS's, unquantised", ratios(ours, peer), "x")
