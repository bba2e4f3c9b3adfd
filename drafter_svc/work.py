"""The record of a piece of a drafter's work, and who is told of it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Work:
    """Times are by `time.perf_counter`."""

    phase: Literal["prefill", "draft", "ahead"]
    start: float
    end: float
    sequences: int = 1


class Observer:
    """This one ignores it all."""

    def worked(self, work: Work) -> None:
        """Once for each piece, however many sequences it served."""

    def trace(self, work: Work, traceparent: str) -> None:
        """Once for each span of the verifier's that the work served."""
