"""gpu-check's own script, at tiny sizes on the host."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def gpu_check(root):
    environment = {name: value for name, value in os.environ.items() if "TRITON" not in name}
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", "OPTIONS=--host"]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


def test_it_passes_and_gives_every_figure():
    result = gpu_check(ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "On a host stand-in for a GPU, with random weights" in result.stdout
    for target in (
        "under 150:",
        "under 500:",
        "over 10:",
        "under 1.4:",
        "under 1.15:",
        "under 1000:",
    ):
        assert target in result.stdout
    assert "NOT MEASURED" not in result.stdout
    assert "under 1: met" in result.stdout


def test_a_wrong_kernel_fails_it(tmp_path):
    for folder in ("kernels", "benchmarks", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for file in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / file, tmp_path)
    kernel = tmp_path / "kernels/portable/distribution.h"
    kernel.write_text(kernel.read_text().replace("(logits[i] >= cut) &", "(logits[i] > cut) &"))
    result = gpu_check(tmp_path)
    assert (
        "FAILED tests/library/backends/cuda/test_ops.py::test_each_format_matches" in result.stdout
    )
    assert "gpu-check FAILED: the tests" in result.stderr
    assert result.returncode
