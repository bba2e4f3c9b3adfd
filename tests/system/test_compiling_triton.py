"""Every Triton kernel compiles for real GPUs, by the route that users get."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.cuda import CAPABILITIES

# For one block. Code for sm_80 also runs on sm_86, which has as little as sm_89.
SHARED_MEMORY = dict.fromkeys(CAPABILITIES, 99 * 1024) | {90: 227 * 1024}
TRITON_KERNELS = [
    "_rotate_and_store",
    "_attend_partition",
    "_attend_prefill",
    "_merge",
    "_activate",
]
TRITON_KERNELS += ["_add_and_norm"] * 2  # a norm, and a sum with a norm
DENSE_KERNELS = ["_add_and_norm"]  # the sum after a fused MLP
MLP_KERNELS = {"Qwen3-30B-A3B": ["_group", "_multiply", "_multiply"]}


def compiled_kernels(folder, *arguments):
    """How many of each name there are for each model. None may spill, or need too much memory."""
    command = [sys.executable, "-m", "tests.system.compile_triton", *map(str, arguments)]
    compiler = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    report = json.loads(subprocess.check_output(command, env=compiler))
    assert report
    for model, kernels in report.items():
        for each in kernels:
            assert each["spilled"] == 0, (model, each)
            assert each["shared"] <= SHARED_MEMORY[arguments[0]], (model, each)
    return {model: Counter(each["kernel"] for each in own) for model, own in report.items()}


@pytest.mark.parametrize("capability", CAPABILITIES, ids="sm_{}".format)
def test_triton_compiles_each_kernel_once_for_all_buckets_with_no_spills(capability, tmp_path):
    for model, found in compiled_kernels(tmp_path, capability).items():
        assert found == Counter(TRITON_KERNELS + MLP_KERNELS.get(model, DENSE_KERNELS)), model


@pytest.mark.parametrize("capability", [90], ids="sm_{}".format)
def test_recurrence_sinks_latents_and_heads_of_512_compile(capability, tmp_path):
    found = compiled_kernels(tmp_path, capability, "families")
    assert all(
        found["qwen3_5_text"][each] == 1 for each in ("_convolve", "_scan", "_norm_and_gate")
    )
    assert [each["_attend_partition"] for each in found.values()] == [1, 2, 1, 1]


@pytest.mark.parametrize("capability", [80, 90], ids="sm_{}".format)
def test_each_quantised_layout_compiles_for_many_rows_and_for_an_embedding(capability, tmp_path):
    for layout, found in compiled_kernels(tmp_path, capability, "layouts").items():
        in_fp32 = {"_group": 1, "_multiply": 2} if layout == "fp32" else {}
        assert found == {"_widen": 2, **in_fp32}
