import importlib.util
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from draftwire.ops import native


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="reads x86 CPU flags"
)
def test_every_build_is_installed_and_the_best_that_runs_is_chosen():
    for name in ("baseline", "avx2", "avx512"):
        assert importlib.util.find_spec(f"draftwire.ops._cpu_{name}")
    flags = set(Path("/proc/cpuinfo").read_text().split())
    best = "avx2" if flags >= {"avx2", "fma"} else "baseline"
    best = "avx512" if flags >= {"avx512f", "avx512vl", "avx512dq", "avx512bw"} else best
    assert native.kernels.__name__ == f"draftwire.ops._cpu_{best}"


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_sampling_source_compiles_as_cuda(tmp_path):
    source = Path(__file__).with_name("portable_on_cuda.cu")
    flags = ["-std=c++17", "-arch=sm_80", "-cubin", "-Werror=all-warnings"]
    command = ["nvcc", *flags, "-o", tmp_path / "out.cubin", source]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
