"""Every kernel compiles for real GPUs, by the route that users get."""

import ctypes
import json
import os
import re
import subprocess
import sys
from collections import Counter

import pytest
import torch

from draftwire.backends.cuda import driver, ops
from tests.support.cuda import launch_of

pytestmark = pytest.mark.host_only
OPS = ["probabilities", "verify", "move_kv"]
POINTERS = {torch.int32: {"int", "Settings", "Outcome"}, torch.float32: {"float"}}
SMALLEST_SHARED_MEMORY = 99 * 1024  # for one block, on sm_86 and sm_89
TRITON_KERNELS = ["_rotate_and_store", "_attend_partition", "_merge", "_activate"]
TRITON_KERNELS += ["_add_and_norm"] * 2  # a norm, and a sum with a norm
DENSE_KERNELS = ["_add_and_norm"]  # the sum after a fused MLP
MLP_KERNELS = {"Qwen3-30B-A3B": ["_group", "_multiply", "_multiply"]}


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", driver.FORMATS, ids=str)
def test_nvrtc_compiles_the_kernels_with_no_spills(dtype, capability):
    compiled = driver.compile_kernels(dtype, capability)
    assert compiled.cubin.startswith(b"\x7fELF")
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill", compiled.log)
    assert usage == [("0", "0")] * len(OPS), compiled.log
    assert "warning" not in compiled.log


@pytest.mark.parametrize("op", OPS)
def test_a_launch_has_the_kernels_parameters(gpu, monkeypatch, op):
    launch = launch_of(op, gpu, monkeypatch, torch.bfloat16)
    [declared] = re.findall(rf"KERNEL {launch.kernel}\((.*?)\)", driver.SOURCE.read_text(), re.S)
    parameters = re.findall(r"(\w+)(\*?) (\w+)(?:,|$)", declared)
    assert [name for *_, name in parameters] == list(launch.arguments)
    for kind, star, name in parameters:
        value = launch.arguments[name]
        assert kind in (POINTERS.get(value.dtype, {"FORMAT"}) if star else {type(value).__name__})

    ptx = driver.compile_kernels(torch.bfloat16, (8, 0)).ptx
    [(entry, threads)] = re.findall(
        rf"\.entry {launch.kernel}\((.*?)\)\s*\.maxntid (\d+)", ptx, re.S
    )
    bits = [int(each) for each in re.findall(r"\.param \.[ub](\d+)", entry)]
    assert bits == [8 * ctypes.sizeof(value) for value in launch.values]
    assert int(threads) == driver.THREADS


def test_the_scratch_memory_is_what_the_kernels_expect():
    source = (driver.SOURCE.parents[1] / "portable/distribution.h").read_text()
    assert f"kScratchWords = {ops.SCRATCH_WORDS};" in source


@pytest.mark.parametrize("capability", [80, 90], ids=["sm_80", "sm_90"])
def test_triton_compiles_each_kernel_once_for_all_buckets_with_no_spills(capability, tmp_path):
    command = [sys.executable, "-m", "tests.library.backends.cuda.compile_triton", str(capability)]
    compiler = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    report = json.loads(subprocess.check_output(command, env=compiler))
    assert report
    for model, kernels in report.items():
        found = Counter(each["kernel"] for each in kernels)
        assert found == Counter(TRITON_KERNELS + MLP_KERNELS.get(model, DENSE_KERNELS)), model
        for each in kernels:
            assert each["spilled"] == 0, (model, each)
            assert each["shared"] <= SMALLEST_SHARED_MEMORY, (model, each)
