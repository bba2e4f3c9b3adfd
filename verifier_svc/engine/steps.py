"""The record of a step: what its pass held, and when each phase ended."""

from dataclasses import dataclass


@dataclass
class Step:
    """Times are by `time.perf_counter`."""

    sequences: int = 0
    rows: int = 0
    prefill_rows: int = 0
    context: float = 0.0  # the sequences' mean length
    idle_since: float = 0.0  # the end of the step before
    start: float = 0.0
    forwarded: float = 0.0
    verified: float = 0.0
    end: float = 0.0
