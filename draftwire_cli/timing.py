"""Times answers, with prefill and decode apart."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import pairwise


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


@dataclass
class Stopwatch:
    """Runs from when it is made."""

    start: float = field(default_factory=lambda: time.perf_counter())
    arrivals: list[tuple[float, int]] = field(default_factory=list)  # when, and how many tokens

    def arrived(self, tokens: int) -> None:
        self.arrivals.append((time.perf_counter(), tokens))

    @property
    def tokens(self) -> int:
        return sum(tokens for _, tokens in self.arrivals)

    def gaps(self) -> list[float]:
        """The seconds before each token after the first. Tokens that came together have none."""
        times = [when for when, tokens in self.arrivals for _ in range(tokens)]
        return [later - earlier for earlier, later in pairwise(times)]

    def timing(self) -> Timing:
        return together([self])


def together(watches: Collection[Stopwatch]) -> Timing:
    """Of answers that ran at once. Decoding starts when the last of them has been prefilled."""
    prefilled = max(each.arrivals[0][0] for each in watches)
    last = max(each.arrivals[-1][0] for each in watches)
    later = sum(tokens for each in watches for when, tokens in each.arrivals if when > prefilled)
    return Timing(prefilled - min(each.start for each in watches), last - prefilled, later)
