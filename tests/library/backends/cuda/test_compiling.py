"""Every CUDA C++ kernel compiles for real GPUs, by the route that users get."""

import ctypes
import re
from itertools import cycle

import pytest
import torch

from draftwire.backends.cuda import driver, ops
from draftwire.backends.cuda.quantised import BLOCKS, Packed
from tests.support.cuda import CAPABILITIES, launch_of
from tests.support.quantised import LAYOUTS, random_quantised

pytestmark = pytest.mark.host_only
OPS = ["likeliest", "verify", "move_kv"]
MOST_SPILLED = 128  # bytes of a product's thread; fewer blocks at once would lose more than these
POINTERS = {
    torch.int32: {"int", "u32", "Settings", "Outcome", "Weighted"},
    torch.float32: {"float"},
}


@pytest.mark.parametrize("capability", CAPABILITIES, ids="sm_{}".format)
@pytest.mark.parametrize("dtype", driver.FORMATS, ids=str)
def test_nvrtc_compiles_the_kernels_with_no_spills(dtype, capability):
    compiled = driver.compile_kernels(driver.TEAMS, dtype, divmod(capability, 10))
    assert compiled.cubin.startswith(b"\x7fELF")
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill", compiled.log)
    assert usage == [("0", "0")] * len(OPS), compiled.log
    assert "warning" not in compiled.log


@pytest.mark.parametrize("op", OPS)
def test_a_launch_has_the_kernels_parameters(gpu, monkeypatch, op):
    launch = launch_of(op, gpu, monkeypatch, torch.bfloat16)
    [declared] = re.findall(
        rf"KERNEL {launch.kernel}\((.*?)\)", driver.TEAMS.source.read_text(), re.S
    )
    parameters = re.findall(r"(\w+)(\*?) (\w+)(?:,|$)", declared)
    assert [name for *_, name in parameters] == list(launch.arguments)
    for kind, star, name in parameters:
        value = launch.arguments[name]
        assert kind in (POINTERS.get(value.dtype, {"FORMAT"}) if star else {type(value).__name__})

    ptx = driver.compile_kernels(driver.TEAMS, torch.bfloat16, (8, 0)).ptx
    [(entry, threads)] = re.findall(
        rf"\.entry {launch.kernel}\((.*?)\)\s*\.maxntid (\d+)", ptx, re.S
    )
    bits = [int(each) for each in re.findall(r"\.param \.[ub](\d+)", entry)]
    assert bits == [8 * ctypes.sizeof(value) for value in launch.values]
    assert int(threads) == driver.TEAMS.threads


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_product_compiles_for_each_layout_and_has_its_parameters(monkeypatch, layout):
    """Every layout meets every size of block and every GPU, though not in all combinations."""
    launches, weight = [], Packed.of(random_quantised(layout, 8, 512), torch.device("cpu"))
    monkeypatch.setattr(driver, "start", launches.append)
    dtypes = cycle([torch.bfloat16, torch.float16])
    for capability, rows, dtype in zip(CAPABILITIES, cycle(BLOCKS), dtypes):
        weight.multiply(torch.ones(rows, 512, dtype=dtype), None)
        compiled = driver.compile_kernels(launches[-1].program, dtype, divmod(capability, 10))
        [spilled] = re.findall(r"(\d+) bytes spill stores", compiled.log)
        assert int(spilled) <= MOST_SPILLED, compiled.log
        assert "warning" not in compiled.log
    launch = launches[-1]
    [declared] = re.findall(
        r"KERNEL product_kernel\((.*?)\)", launch.program.source.read_text(), re.S
    )
    assert [(name, not star) for star, name in re.findall(r"(\*?) (\w+)(?:,|$)", declared)] == [
        (name, isinstance(value, int)) for name, value in launch.arguments.items()
    ]


def test_the_scratch_memory_is_what_the_kernels_expect():
    source = (driver.TEAMS.source.parents[1] / "portable/distribution.h").read_text()
    assert f"kScratchWords = {ops.SCRATCH_WORDS};" in source
    assert f"kRoom = {ops.ROOM};" in source
    assert f"kArrivalWords = {ops.ARRIVAL_WORDS};" in driver.TEAMS.source.read_text()
