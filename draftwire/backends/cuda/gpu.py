"""All the Python that only a GPU can run, apart from a kernel's launch."""

import gc
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from draftwire.errors import StartupError, first_line
from draftwire.settings import gpu_index

OLDEST = (8, 0)  # compute capability
WIDEST_GDDR = 512  # bits of a memory bus

_claims = Counter[torch.device]()


def require_usable(name: str) -> None:
    if not torch.version.cuda:
        raise StartupError(f"--device {name} needs a CUDA build of torch, and this is not one")
    if gpu_index(name) >= (count := torch.cuda.device_count()):
        raise StartupError(f"--device {name} does not exist: torch finds {count} GPUs")
    try:
        major, minor = torch.cuda.get_device_capability(gpu_index(name))
    except RuntimeError as error:  # torch counts GPUs even if their driver is too old for it
        raise StartupError(f"--device {name} cannot be used: {first_line(error)}") from error
    if (major, minor) < OLDEST:
        raise StartupError(f"--device {name} is sm_{major}{minor}, and sm_80 or later is needed")


class Card:
    """What is known of a GPU before any of its memory is taken."""

    def __init__(self, index: int) -> None:
        self._index, found = index, torch.cuda.get_device_properties(index)
        self.total_memory: int = found.total_memory
        self.has_hbm: bool = found.memory_bus_width > WIDEST_GDDR

    @classmethod
    def named(cls, device: str) -> "Card | None":
        """None where --device means the CPU."""
        if device == "cpu":
            return None
        try:
            require_usable(device)
        except StartupError:
            if device == "auto":
                return None
            raise
        return cls(gpu_index(device))

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self._index)[0]


class Gpu:
    """Becomes the current device of the thread that makes it, which must be the one to use it."""

    def __init__(self, name: str) -> None:
        require_usable(name)
        found = torch.cuda.get_device_properties(index := gpu_index(name))
        self.name: str = found.name
        self.uuid = str(found.uuid)
        self.processors: int = found.multi_processor_count
        self.generation: int = found.major  # of its compute capability
        self.total_memory: int = found.total_memory
        self.device = torch.device("cuda", index)
        torch.cuda.set_device(self.device)
        self._graph_memory = torch.cuda.graph_pool_handle()
        # Their memory cannot be shared once all die, and each reads tensors that its work holds.
        self._graphs: list[tuple[torch.cuda.CUDAGraph, object]] = []
        self._capture_stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]  # torch's stubs

    def require_right(self, what: str, is_right: bool, dtype: torch.dtype) -> None:
        """For the checks of start-up."""
        if not is_right:
            raise StartupError(
                f"{what} gives wrong results in {str(dtype).removeprefix('torch.')} on"
                f" {self.name}: --device cpu avoids the CUDA path"
            )

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def claim(self, size: int) -> None:
        """Has torch keep so many bytes for later, so that no plan counts them as free.

        The models of one process take turns, so the largest claim serves them all.
        """
        _claims[self.device] = size = max(size, _claims[self.device])
        torch.empty(size, dtype=torch.uint8, device=self.device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def event(self) -> torch.cuda.Event:
        """One that the GPU reaches after all the work asked for so far."""
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.device))
        return event

    def upload(self, values: Tensor, into: Tensor) -> Tensor:
        """Does not wait. torch keeps the pinned copy until the GPU has read it."""
        return into.copy_(values.pin_memory(), non_blocking=True)

    def download(self, values: Tensor) -> Callable[[], Tensor]:
        """Starts a copy to pinned memory. What it gives waits for that, and for no later work."""
        pinned = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
        pinned.copy_(values, non_blocking=True)
        copied = self.event()

        def wait() -> Tensor:
            copied.synchronize()
            return pinned

        return wait

    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        """Records `work` as a CUDA graph, and returns its replay.

        Graphs share their memory, so `work` must leave its results in tensors made before.
        """
        torch.cuda.set_device(self.device)  # a draft in this process may have taken another
        self.synchronize()
        with torch.cuda.stream(self._capture_stream):
            work()  # compiles the kernels and sets cuBLAS up, which a capture forbids
        self.synchronize()
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # freeing a dead graph would spoil the capture
        try:
            with torch.cuda.graph(graph, self._graph_memory, self._capture_stream, "thread_local"):
                work()
        finally:
            gc.enable()
        self._graphs.append((graph, work))
        self.claim(0)  # a capture gives back all that torch had kept
        return graph.replay
