"""The settings that shape the target's distribution."""

from dataclasses import dataclass

from draftwire.errors import RequestError

GREEDY_BELOW = 1e-5


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Applied in this order: temperature, top-k, top-p, min-p. The defaults filter nothing."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, valid, expected in (
            ("temperature", 0 <= self.temperature <= 1e6, "from 0 to 1e6"),
            ("top_k", 0 <= self.top_k < 2**31, "from 0 to 2**31 - 1"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("seed", self.seed is None or 0 <= self.seed < 2**64, "from 0 to 2**64 - 1"),
        ):
            if not valid:
                raise RequestError(f"{name} must be {expected}, not {getattr(self, name)}")

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW or self.top_k == 1

    @property
    def repeatable(self) -> bool:
        """Whether the answer is fixed by the request, and so is verified by shared noise."""
        return self.greedy or self.seed is not None
