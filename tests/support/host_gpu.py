"""A stand-in for a GPU, on which all the rest of the CUDA path runs unchanged.

The CUDA source runs as host threads, and the Triton kernels in Triton's interpreter, for which
TRITON_INTERPRET=1 must be set before triton is imported.
"""

import ctypes
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from draftwire.backends.cuda import driver, gpu, ops

SOURCE = Path(__file__).with_name("host_gpu.cpp")


class HostEvent:
    def __init__(self) -> None:
        self.reached = time.perf_counter()

    def query(self) -> bool:
        return self.reached <= time.perf_counter()

    def elapsed_time(self, end: "HostEvent") -> float:
        return 1000 * (end.reached - self.reached)


class HostGpu(gpu.Gpu):
    name, processors, total_memory = "a host stand-in for a GPU", 4, 2**31
    uuid, generation, device = "host", 9, torch.device("cpu")

    def __init__(self, name: str) -> None:
        torch.set_num_threads(1)

    def free_memory(self) -> int:
        return self.total_memory

    def synchronize(self) -> None:
        pass

    def event(self) -> Any:
        return HostEvent()

    def upload(self, values: Tensor, into: Tensor) -> Tensor:
        return into.copy_(values)

    def download(self, values: Tensor) -> Callable[[], Tensor]:
        copy = values.clone()
        return lambda: copy

    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        def replay() -> None:
            with _NoReadBack():  # type: ignore[no-untyped-call]  # torch has no types here
                work()

        return replay


class _NoReadBack(TorchDispatchMode):  # type: ignore[no-untyped-call]  # as above
    """Refuses what a capture would: a tensor's value, or a shape that depends on values."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        # Under inference_mode these two arrive whole, and have no tags.
        if waits or func in (torch.ops.aten.is_nonzero.default, torch.ops.aten.item.default):
            raise RuntimeError(f"{func} would wait for the GPU inside a graph")
        return func(*args, **kwargs or {})


@cache
def install() -> None:
    """Makes `--device cuda` mean the stand-in, in this process."""
    vars(gpu)["Gpu"], vars(driver)["start"] = HostGpu, start
    vars(driver)["processors"] = lambda _: HostGpu.processors
    for op in (ops.likeliest, ops.verify, ops.move_kv):
        torch.library.impl(f"draftwire::{op.__name__}", "cpu", op)
    _spare_the_interpreter()


def _spare_the_interpreter() -> None:
    """Halves its time, by leaving out work that changes nothing.

    It computes a test for overflow after each integer operation, and discards it unless it is
    debugging. And each call within a kernel patches the whole language again.
    """
    interpreter: Any = import_module("triton.runtime.interpreter")
    builder, patched = interpreter.interpreter_builder, set[str]()
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function: Any) -> Any:
        is_new = function.__module__ not in patched
        patched.add(function.__module__)
        return patch(function) if is_new else None

    def launch_afresh(*arguments: Any, **options: Any) -> None:
        patched.clear()  # the last launch has undone its patches
        launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def start(launch: driver.Launch) -> None:
    library = _library(launch.program, launch.dtype)
    library.launch(launch.kernel.encode(), *launch.grid, launch.pointers)


def build(
    source: Path,
    out: Path,
    dtype: torch.dtype,
    *flags: str,
    lanes: int = 2,
    program: driver.Program = driver.TEAMS,
) -> Path:
    """A team's block shrinks to so many warps of so many `lanes`. Tensor cores need all 32."""
    if program == driver.TEAMS:
        program = program._replace(threads=lanes**2)
    else:
        lanes, flags = 32, ("-O1", "-fno-strict-aliasing", *flags)
    defines = (f"-D{each}" for each in (*program.definitions(dtype), f"LANES={lanes}"))
    command = ["c++", "-std=c++17", "-O2", "-pthread", *defines, *flags]
    subprocess.run([*command, source, "-o", out], check=True)
    return out


@cache
def _library(program: driver.Program, dtype: torch.dtype) -> ctypes.CDLL:
    with TemporaryDirectory() as folder:
        out = build(SOURCE, Path(folder) / "host.so", dtype, "-shared", "-fPIC", program=program)
        return ctypes.CDLL(str(out))
