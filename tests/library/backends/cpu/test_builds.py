import importlib.util
import platform
from pathlib import Path

import pytest

from draftwire.backends.cpu import native


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="reads x86 CPU flags"
)
def test_every_build_is_installed_and_the_best_that_runs_is_chosen():
    for name in ("baseline", "avx2", "avx512"):
        assert importlib.util.find_spec(f"draftwire.backends.cpu._cpu_{name}")
    flags = set(Path("/proc/cpuinfo").read_text().split())
    best = "avx2" if flags >= {"avx2", "fma"} else "baseline"
    best = "avx512" if flags >= {"avx512f", "avx512vl", "avx512dq", "avx512bw"} else best
    assert native.kernels.__name__ == f"draftwire.backends.cpu._cpu_{best}"
