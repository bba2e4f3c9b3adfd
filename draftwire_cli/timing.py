"""Times answers, with prefill and decode apart."""

import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """Decoding is all that follows the first tokens. Add timings up to get a run's rate."""

    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    decode_tokens: int = 0

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(**{name: value + vars(other)[name] for name, value in vars(self).items()})

    @property
    def decode_rate(self) -> float | None:
        return self.decode_tokens / self.decode_seconds if self.decode_tokens else None


class Stopwatch:
    """Runs from when it is made."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._arrivals: list[tuple[float, int]] = []

    def arrived(self, tokens: int) -> None:
        self._arrivals.append((time.perf_counter(), tokens))

    def timing(self) -> Timing:
        first, last = self._arrivals[0][0], self._arrivals[-1][0]
        later = sum(tokens for _, tokens in self._arrivals[1:])
        return Timing(first - self._start, last - first, later)
