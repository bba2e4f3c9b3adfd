"""Picks the build of the CPU kernels that suits this processor."""

import importlib
from typing import Any

import torch

from draftwire.serving.cgroups import usable_cores


def load(instruction_set: str) -> Any:
    return importlib.import_module(f"draftwire.backends.cpu._cpu_{instruction_set}")


INSTRUCTION_SETS: list[str] = load("baseline").instruction_sets()  # those that run here, best first
kernels = load(INSTRUCTION_SETS[0])

# torch counts the physical cores that this process may use, and heeds OMP_NUM_THREADS.
THREADS = min(torch.get_num_threads(), usable_cores())
kernels.set_thread_count(THREADS)
