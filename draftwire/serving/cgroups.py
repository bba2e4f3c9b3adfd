"""The memory and the processors that a container, or any other control group, leaves a process."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from draftwire.serving.hardware import own_cores

# A group's limit and its usage, in version 2 and in version 1.
MEMORY_FILES = ("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")
UNLIMITED = "max", "-1"


def available_memory(root: Path = Path("/")) -> int:
    """The least that the machine and any group above this process have. Cached files are free."""
    rooms = [psutil.virtual_memory().available]
    for group in _groups("memory", root):
        for limit, usage in MEMORY_FILES:
            if (most := _words(group / limit)) and most[0] not in UNLIMITED:
                words = _words(group / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=True))
                names = "active_file", "inactive_file"
                cached = sum(int(stat.get(f"total_{e}", stat.get(e, 0))) for e in names)
                rooms.append(int(most[0]) - int((group / usage).read_text()) + cached)
    return min(rooms)


def usable_cores(root: Path = Path("/")) -> int:
    """Those that it may run on, or the tightest quota rounded up."""
    cores = [len(own_cores()) or os.cpu_count() or 1]
    for group in _groups("cpu", root):
        files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        match [word for each in files for word in _words(group / each)]:
            case [quota, period] if quota not in UNLIMITED:
                cores.append(math.ceil(int(quota) / int(period)))
    return min(cores)


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's, and all above it. A container may see its own at the top, under any path."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            mount, own = root / "sys/fs/cgroup" / (controllers and controller), Path(path[1:])
            yield from (mount / each for each in (own, *own.parents))


def _words(file: Path) -> list[str]:
    return file.read_text().split() if file.exists() else []
