"""Times a product with quantised weights, against cuBLAS with the same weights in 16 bits."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.gpu.figures import Figure, microseconds, ratios
from benchmarks.gpu.setup import Setup
from draftwire.backends.base import LinearKernel
from draftwire.backends.cuda import gpu as hardware
from draftwire.backends.cuda.backend import CudaBackend
from draftwire.weights.formats import Format
from draftwire.weights.quantised import FP8, Factor, Quantised, centred


def measure(setup: Setup) -> Iterator[Figure]:
    """The matrix is the gate and up projections of Llama-3.1-8B, in copies that no cache holds."""
    gpu, scale = hardware.Gpu("cuda"), setup.scale
    backend, held = CudaBackend(gpu), Format(getattr(torch, scale.dtype))
    outputs, inputs, copies = (8, 128, 1) if setup.on_host else (28672, 4096, 4)
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    scales = (Factor(torch.rand(outputs, inputs // 128).half(), 128),)
    for name, coding in {"4-bit": centred(4), "FP8": FP8}.items():
        weight = Quantised(coding, codes, scales)
        kinds = weight, weight.dequantise().to(held.dtype)
        kernels = [[backend.linear(each, None, held) for _ in range(copies)] for each in kinds]
        for rows in (1, 16, scale.context):
            x = torch.randn(rows, inputs, device=gpu.device).to(held.dtype)
            graphs = (gpu.capture(partial(_run_all, each, x)) for each in kernels)
            ours, peer = microseconds(gpu, scale.repeats, *graphs)
            yield Figure(f"a {name} product of {rows} rows", [each / copies for each in ours], "us")
            yield Figure("  over cuBLAS's, unquantised", ratios(ours, peer), "x")


def _run_all(kernels: list[LinearKernel], x: torch.Tensor) -> None:
    for each in kernels:
        each(x)
