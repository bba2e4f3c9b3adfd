"""Compiles kernels/cuda with NVRTC, and launches it. Both come with torch's CUDA build."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver, nvrtc  # type: ignore[import-untyped]  # it has no types
from torch import Tensor

SOURCES = Path(__file__).with_name("sources") / "cuda"
FORMATS = {torch.float32: "Float32", torch.bfloat16: "BFloat16", torch.float16: "Float16"}


class Program(NamedTuple):
    """A file of kernels. It is compiled with these macros, THREADS, RESIDENT and FORMAT."""

    source: Path
    threads: int  # of a block
    resident: int = 1  # blocks that a multiprocessor should hold at once, which limits registers
    macros: tuple[str, ...] = ()

    def definitions(self, dtype: torch.dtype) -> tuple[str, ...]:
        return (
            f"THREADS={self.threads}",
            f"RESIDENT={self.resident}",
            f"FORMAT={FORMATS[dtype]}",
            *self.macros,
        )


TEAMS = Program(SOURCES / "kernels.cu", 1024)  # kThreads in kernels/cuda/team.h


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str
    log: str  # with each kernel's registers and spills


class Launch:
    """A kernel, and its arguments in order as the `void**` that CUDA takes."""

    def __init__(
        self,
        kernel: str,
        grid: tuple[int, int],
        like: Tensor,
        program: Program = TEAMS,
        /,
        **arguments: Tensor | int | None,
    ) -> None:
        """`grid` is the number of teams, and of blocks in each.

        `like` gives the device, and the format for which the kernel is compiled.
        """
        self.kernel, self.grid, self.arguments = kernel, grid, arguments
        self.device, self.dtype, self.program = like.device, like.dtype, program
        self.values = [
            ctypes.c_int(each)
            if isinstance(each, int)
            else ctypes.c_void_p(None if each is None else each.data_ptr())
            for each in arguments.values()
        ]
        self.pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, self.values))


def start(launch: Launch) -> None:
    """Queues the kernel on the device's current stream."""
    index = launch.device.index
    stream = torch.cuda.current_stream(index).cuda_stream
    with _context(index):
        function = _function(index, launch.program, launch.dtype, launch.kernel)
        shape, arguments = (
            (*launch.grid, 1, launch.program.threads, 1, 1),
            ctypes.addressof(launch.pointers),
        )
        common = function, *shape, 0, driver.CUstream(stream), arguments
        if launch.grid[1] > 1:
            _call(driver.cuLaunchCooperativeKernel, *common)
        else:
            _call(driver.cuLaunchKernel, *common, 0)


@cache
def processors(device: torch.device) -> int:
    """As many blocks as this are sure to run at once."""
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count


@cache
def compile_kernels(kernels: Program, dtype: torch.dtype, capability: tuple[int, int]) -> Compiled:
    source = kernels.source
    program = _call(nvrtc.nvrtcCreateProgram, source.read_bytes(), source.name.encode(), 0, [], [])

    def read(what: str) -> bytes:
        out = bytearray(_call(getattr(nvrtc, f"nvrtcGet{what}Size"), program))
        _call(getattr(nvrtc, f"nvrtcGet{what}"), program, out)
        return bytes(out)

    options = [
        "--std=c++17",
        "--gpu-architecture=sm_{}{}".format(*capability),
        "--ptxas-options=--verbose",
        f"--include-path={SOURCES}",
        *(f"--define-macro={each}" for each in kernels.definitions(dtype)),
    ]
    try:
        [failed] = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        log = read("ProgramLog").decode().rstrip("\0")
        if failed:
            raise RuntimeError(f"NVRTC failed: {log}")
        return Compiled(read("CUBIN"), read("PTX").decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _module(index: int, program: Program, dtype: torch.dtype) -> Any:
    cubin = compile_kernels(program, dtype, torch.cuda.get_device_capability(index)).cubin
    return _call(driver.cuModuleLoadData, cubin)


@cache
def _function(index: int, program: Program, dtype: torch.dtype, kernel: str) -> Any:
    return _call(driver.cuModuleGetFunction, _module(index, program, dtype), kernel.encode())


@cache
def _primary_context(index: int) -> Any:
    return _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, index))


@contextmanager
def _context(index: int) -> Iterator[None]:
    """The context that torch uses, which the calling thread may not have as its current one."""
    _call(driver.cuCtxPushCurrent, _primary_context(index))
    try:
        yield
    finally:
        _call(driver.cuCtxPopCurrent)


def _call(function: Any, *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed: {status.name}")
    return results[0] if results else None
