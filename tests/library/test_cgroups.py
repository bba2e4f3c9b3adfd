import os
from types import SimpleNamespace

import psutil
import pytest

from draftwire.serving.cgroups import available_memory, usable_cores

V2 = {
    "memory.max": "800",
    "memory.current": "300",
    "memory.stat": "active_file 20\ninactive_file 80",
}
V1 = {
    "memory.limit_in_bytes": "800",
    "memory.usage_in_bytes": "300",
    "memory.stat": "inactive_file 1\ntotal_active_file 20\ntotal_inactive_file 80",
}


def quota(microseconds):
    return {"cpu.cfs_quota_us": str(microseconds), "cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("listing", "groups", "expected"),
    [
        (None, {}, 5000),
        ("0::/", {"": V2}, 600),
        ("0::/", {"": V2 | {"memory.max": "max"}}, 5000),
        ("0::/slice/unit", {"slice": V2, "slice/unit": V2 | {"memory.max": "max"}}, 600),
        ("2:cpu,cpuacct:/\n1:memory:/docker/abc\n0::/", {"memory": V1}, 600),
        ("1:memory:/", {"memory": V1 | {"memory.limit_in_bytes": str(2**63 - 4096)}}, 5000),
    ],
    ids=["not-linux", "v2", "v2-unlimited", "v2-limited-above", "v1-in-docker", "v1-unlimited"],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, listing, groups, expected):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    assert available_memory(written(tmp_path, listing, groups)) == expected


@pytest.mark.parametrize(
    ("listing", "groups", "expected"),
    [
        (None, {}, 64),
        ("0::/", {"": {"cpu.max": "max 100000"}}, 64),
        ("0::/", {"": {"cpu.max": "250000 100000"}}, 3),
        ("0::/", {"": {"cpu.max": "10000 100000"}}, 1),
        ("0::/a/b", {"a": {"cpu.max": "400 100"}, "a/b": {"cpu.max": "800 100"}}, 4),
        ("2:cpu,cpuacct:/docker/abc\n1:memory:/", {"cpu": quota(200_000)}, 2),
        ("2:cpu,cpuacct:/\n3:cpuset:/", {"cpu": quota(-1)}, 64),
    ],
    ids=["not-linux", "v2-unlimited", "v2", "v2-a-tenth", "v2-above", "v1", "v1-unlimited"],
)
def test_the_tightest_quota_gives_the_cores(tmp_path, monkeypatch, listing, groups, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert usable_cores(written(tmp_path, listing, groups)) == expected


def written(tmp_path, listing, groups):
    files = {
        f"sys/fs/cgroup/{at}/{name}": text for at in groups for name, text in groups[at].items()
    }
    for name, text in (files | ({"proc/self/cgroup": listing} if listing else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    return tmp_path
