"""The options that both services take for their model."""

from dataclasses import dataclass
from enum import StrEnum

from draftwire.errors import StartupError


class Dtype(StrEnum):
    """How weights are held. Arithmetic is fp32 either way."""

    AUTO = "auto"  # with no rounding: bf16 as it is, fp16 and fp32 as fp32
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
    memory_fraction: float = 0.4
    prefill_chunk: int = 96

    def __post_init__(self) -> None:
        if self.device not in ("auto", "cpu"):
            raise StartupError(f"--device {self.device} is not supported: use cpu")
        if not 0 < self.memory_fraction <= 1:
            raise StartupError(
                f"--memory-fraction must be above 0 and at most 1, not {self.memory_fraction}"
            )
        require_range("--max-context", self.max_context, 2)
        require_range("--max-batch", self.max_batch, 1)
        require_range("--prefill-chunk", self.prefill_chunk, 1)


def require_range(option: str, value: float | None, low: float, high: float = 2**31 - 1) -> None:
    if value is not None and not low <= value <= high:
        bound = f"at most {high}" if value > high else f"at least {low}"
        raise StartupError(f"{option} must be {bound}, not {value}")
