"""The CUDA source as sixteen host threads, watched for races and for stray addresses."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from draftwire.backends.cuda import ops
from tests.support import host_gpu as host
from tests.support.cuda import launch_of

pytestmark = pytest.mark.host_only
ROOT = Path(__file__).parents[4]


def build(root, folder, sanitizer):
    source, flag = root / "tests/library/backends/cuda/replay.cpp", f"-fsanitize={sanitizer}"
    flags = (flag, "-fno-sanitize-recover=all", "-O1")
    return host.build(source, folder / "replay", torch.float32, *flags, lanes=4)


def replay(program, launch):
    words = []
    for name, value in launch.arguments.items():
        if isinstance(value, torch.Tensor):
            value.numpy().tofile(value := program.with_name(name))
        words.append(str(value))
    # Older sanitizers cannot place their shadow memory among randomised addresses.
    command = ["setarch", "-R", program, launch.kernel, str(launch.blocks), *words]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_the_sanitizers_find_nothing(gpu, monkeypatch, tmp_path, sanitizer):
    monkeypatch.setattr(ops, "MOST_BLOCKS", 2)  # so that a block takes one tree after another
    program = build(ROOT, tmp_path, sanitizer)
    for op in ("probabilities", "verify", "move_kv"):
        result = replay(program, launch_of(op, gpu, monkeypatch))
        assert (result.returncode, result.stderr) == (0, "")


def test_a_missing_barrier_is_found(gpu, monkeypatch, tmp_path):
    for folder in ("kernels", "tests/support", "tests/library/backends/cuda"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    rule = tmp_path / "kernels/portable/verify.h"
    rule.write_text(rule.read_text().replace("block.sync();", ""))
    result = replay(build(tmp_path, tmp_path, "thread"), launch_of("verify", gpu, monkeypatch))
    assert "ThreadSanitizer: data race" in result.stderr
