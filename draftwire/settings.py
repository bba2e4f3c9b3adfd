"""How an option is declared, and the options that both services take for their model."""

import re
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Annotated, Any

from draftwire.errors import StartupError

MEMORY_FRACTION = 0.4  # the default on a CPU
PORTS = 0, 65535


class Dtype(StrEnum):
    """How weights are held."""

    AUTO = "auto"  # with no rounding
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"


@dataclass(frozen=True)
class Option:
    """Marks a field of a settings class as the option of the same name, and gives its range."""

    help: str
    low: float | None = None
    high: float = 2**31 - 1
    is_switch: bool = False  # a bool that has no --no- form


Host = Annotated[str, Option("The address to listen on.")]


@dataclass(frozen=True)
class ModelSettings:
    name: str = ""
    revision: Annotated[str | None, Option("A branch, tag or commit on the hub.")] = None
    device: Annotated[str, Option("auto, cpu, cuda or cuda:N.")] = "auto"
    dtype: Annotated[Dtype, Option("How weights are held; auto rounds nothing.")] = Dtype.AUTO
    max_context: Annotated[
        int | None, Option("The most tokens in a sequence. By default, the model's limit.", 2)
    ] = None
    max_batch: Annotated[int, Option("The most sequences at once.", 1)] = 64
    memory_fraction: Annotated[
        float | None,
        Option(
            "The share of the memory left free by the weights that KV may take: 0.4, or for a"
            " target on a GPU, what a draft does not need."
        ),
    ] = None
    prefill_chunk: Annotated[
        int | None, Option("Prompt tokens in one pass: 96 on a CPU, and 1024 on a GPU.", 1)
    ] = None
    prefix_cache: Annotated[bool, Option("Reuse the KV of earlier prompts and answers.")] = True
    step_timeout: Annotated[
        float, Option("Seconds until a step is taken to hang, which ends the service.", 0.1)
    ] = 300.0
    bits: int | None = (
        None  # for a draft only: its matrices are rounded to 4, or on a CPU to 5 or 8
    )
    is_beside_target: bool = False  # for a draft only: on a GPU, the fraction is then the target's

    def __post_init__(self) -> None:
        if not re.fullmatch("auto|cpu|cuda(:[0-9]+)?", self.device):
            raise StartupError(f"--device {self.device} is not one of auto, cpu, cuda and cuda:N")
        if self.memory_fraction is not None and not 0 < self.memory_fraction <= 1:
            raise StartupError(
                f"--memory-fraction must be above 0 and at most 1, not {self.memory_fraction}"
            )
        require_ranges(self)


def gpu_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def option_in(annotation: Any) -> Option | None:
    marks = getattr(annotation, "__metadata__", ())
    return next((each for each in marks if isinstance(each, Option)), None)


def require_ranges(settings: Any) -> None:
    for field in fields(settings):
        if (option := option_in(field.type)) and option.low is not None:
            require_range(flag(field.name), getattr(settings, field.name), option.low, option.high)


def require_range(option: str, value: float | None, low: float, high: float = 2**31 - 1) -> None:
    if value is not None and not low <= value <= high:
        bound = f"at most {high}" if value > high else f"at least {low}"
        raise StartupError(f"{option} must be {bound}, not {value}")
