"""The verifier's options."""

from dataclasses import dataclass
from enum import StrEnum
from itertools import combinations

from draftwire.errors import StartupError
from draftwire.settings import ModelSettings, require_range


class Overlap(StrEnum):
    """Whether a drafter works while the target does."""

    AUTO = "auto"  # if they share no core and no GPU
    ON = "on"
    OFF = "off"


@dataclass(frozen=True)
class VerifierSettings:
    model: ModelSettings
    host: str = "127.0.0.1"
    port: int = 50051
    draft_port: int = 50052
    http_port: int = 8000
    draft_timeout: float = 10.0
    overlap: Overlap = Overlap.AUTO
    max_step_spans: int = 128

    @property
    def name(self) -> str:
        return self.model.name

    def __post_init__(self) -> None:
        require_range("--draft-timeout", self.draft_timeout, 0.01, 3600)
        require_range("--max-step-spans", self.max_step_spans, 0)
        ports = {
            "--port": self.port,
            "--draft-port": self.draft_port,
            "--http-port": self.http_port,
        }
        for option, port in ports.items():
            require_range(option, port, 0, 65535)
        for one, other in combinations(ports, 2):
            if ports[one] == ports[other] != 0:
                raise StartupError(f"{one} and {other} must differ, but both are {ports[one]}")
