"""Names for what a service computes on, by which two services can tell that they share it."""

import os
from pathlib import Path

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # the same in all of a machine's containers


def own_cores() -> tuple[str, ...]:
    """None where the system is not Linux."""
    if not BOOT_ID.exists():
        return ()
    machine = BOOT_ID.read_text().strip()
    return tuple(f"{machine}/{core}" for core in sorted(os.sched_getaffinity(0)))


def are_apart(one: tuple[str, ...], other: tuple[str, ...]) -> bool:
    """Whether both are known, and neither's work can slow the other's."""
    return bool(one and other) and set(one).isdisjoint(other)
