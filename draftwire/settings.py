"""The options that both services take for their model."""

import re
from dataclasses import dataclass
from enum import StrEnum

from draftwire.errors import StartupError

MEMORY_FRACTION = 0.4  # the default


class Dtype(StrEnum):
    """How weights are held."""

    AUTO = "auto"  # with no rounding
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"


@dataclass(frozen=True)
class ModelSettings:
    name: str
    revision: str | None = None
    device: str = "auto"
    dtype: Dtype = Dtype.AUTO
    max_context: int | None = None
    max_batch: int = 64
    memory_fraction: float | None = None
    prefill_chunk: int | None = None
    prefix_cache: bool = True
    step_timeout: float = 300.0
    int8: bool = False  # for a draft only: a CPU then rounds its matrices to 8 bits

    def __post_init__(self) -> None:
        if not re.fullmatch("auto|cpu|cuda(:[0-9]+)?", self.device):
            raise StartupError(f"--device {self.device} is not one of auto, cpu, cuda and cuda:N")
        if self.memory_fraction is not None and not 0 < self.memory_fraction <= 1:
            raise StartupError(
                f"--memory-fraction must be above 0 and at most 1, not {self.memory_fraction}"
            )
        require_range("--max-context", self.max_context, 2)
        require_range("--max-batch", self.max_batch, 1)
        require_range("--prefill-chunk", self.prefill_chunk, 1)
        require_range("--step-timeout", self.step_timeout, 0.1)


def require_range(option: str, value: float | None, low: float, high: float = 2**31 - 1) -> None:
    if value is not None and not low <= value <= high:
        bound = f"at most {high}" if value > high else f"at least {low}"
        raise StartupError(f"{option} must be {bound}, not {value}")
