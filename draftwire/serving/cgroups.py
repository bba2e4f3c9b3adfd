"""The memory that a container, or any other control group, leaves this process."""

from collections.abc import Iterator
from pathlib import Path

import psutil

# By controller, which is unnamed in version 2: where its groups lie, and their limit and usage.
FILES = {
    "": ("", "memory.max", "memory.current"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
}


def available_memory(root: Path = Path("/")) -> int:
    """The least that the machine and any group above this process have. Cached files are free."""
    return min([psutil.virtual_memory().available, *_rooms(root)])


def _rooms(root: Path) -> Iterator[int]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in FILES:
            continue
        mount, limit, usage = FILES[controller]
        # A container may see its own group at the top, whatever its path.
        for group in (own := Path(path.lstrip("/")), *own.parents):
            folder = root / "sys/fs/cgroup" / mount / group
            if (folder / limit).exists() and (
                most := (folder / limit).read_text().strip()
            ) != "max":
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                names = "active_file", "inactive_file"
                cached = sum(int(stat.get(f"total_{e}", stat.get(e, 0))) for e in names)
                yield int(most) - int((folder / usage).read_text()) + cached
