"""The settings that shape the target's distribution."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from draftwire.errors import require

GREEDY_BELOW = 1e-5


class _UnsetFloat(float):
    """A default, which acts as its number and yet shows that the caller gave none."""


class _UnsetInt(int):
    """The same for an integer."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Applied in this order: bias, penalties, temperature, top-k, top-p, min-p."""

    temperature: float = _UnsetFloat(1)
    top_k: int = _UnsetInt(0)
    top_p: float = _UnsetFloat(1)
    min_p: float = _UnsetFloat(0)
    seed: int | None = None
    repetition_penalty: float = _UnsetFloat(1)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name, valid, expected in (
            ("temperature", 0 <= self.temperature <= 1e6, "from 0 to 1e6"),
            ("top_k", 0 <= self.top_k < 2**31, "from 0 to 2**31 - 1"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("seed", self.seed is None or 0 <= self.seed < 2**64, "from 0 to 2**64 - 1"),
            ("repetition_penalty", 0.01 <= self.repetition_penalty <= 100, "from 0.01 to 100"),
            ("presence_penalty", -2 <= self.presence_penalty <= 2, "from -2 to 2"),
            ("frequency_penalty", -2 <= self.frequency_penalty <= 2, "from -2 to 2"),
        ):
            require(name, getattr(self, name), valid, expected)
        object.__setattr__(self, "logit_bias", dict(self.logit_bias or {}))
        for token, bias in self.logit_bias.items():
            require(f"logit_bias for token {token}", bias, -100 <= bias <= 100, "from -100 to 100")

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW or self.top_k == 1

    @property
    def repeatable(self) -> bool:
        """Whether the answer is fixed by the request, and so is verified by shared noise."""
        return self.greedy or self.seed is not None


def given_settings(sampling: Sampling) -> dict[str, Any]:
    """All but those that were left for a server's defaults to fill."""
    return {n: v for n, v in vars(sampling).items() if not isinstance(v, _UnsetFloat | _UnsetInt)}


def with_defaults(sampling: Sampling, defaults: Sampling) -> Sampling:
    return replace(defaults, **given_settings(sampling))
