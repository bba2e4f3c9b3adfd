"""Opens the backend that --device asks for."""

import torch

from draftwire.backends.base import Backend
from draftwire.backends.cuda import gpu
from draftwire.settings import ModelSettings


def open_backend(settings: ModelSettings, skip: int = 0) -> Backend:
    """Imports only the chosen one: the other's libraries may be absent.

    `skip` passes over the GPUs of a machine's earlier ranks.
    """
    name = settings.device
    if name == "auto":
        usable = torch.cuda.is_available() and torch.cuda.get_device_capability() >= gpu.OLDEST
        name = "cuda" if usable else "cpu"
    if name == "cpu":
        from draftwire.backends.cpu.backend import CpuBackend

        return CpuBackend(int8=settings.int8)
    found = gpu.Gpu(f"cuda:{int(name.partition(':')[2] or 0) + skip}" if skip else name)
    from draftwire.backends.cuda.backend import CudaBackend

    return CudaBackend(found)
