"""Opens the backend that --device asks for."""

import logging
from pathlib import Path

from draftwire.backends.base import Backend
from draftwire.backends.cuda import gpu
from draftwire.errors import StartupError
from draftwire.settings import ModelSettings, gpu_index

log = logging.getLogger(__name__)

# One of these exists wherever NVIDIA's driver is in reach. The second is WSL's.
DRIVER_FILES = Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so.1")


def open_backend(settings: ModelSettings, skip: int = 0) -> Backend:
    """Imports only the chosen one: the other's libraries may be absent.

    `skip` passes over the GPUs of a machine's earlier ranks.
    """
    if found := _find_gpu(settings.device, skip):
        from draftwire.backends.cuda.backend import CudaBackend

        return CudaBackend(found, settings.bits)
    from draftwire.backends.cpu.backend import CpuBackend

    return CpuBackend(settings.bits)


def _find_gpu(device: str, skip: int) -> gpu.Gpu | None:
    if device == "cpu":
        return None
    if device == "auto":
        try:
            gpu.require_usable(device := "cuda")
        except StartupError as error:
            if any(each.exists() for each in DRIVER_FILES):
                log.warning("--device auto takes the CPU, because %s", error)
            return None
    return gpu.Gpu(f"cuda:{gpu_index(device) + skip}" if skip else device)
