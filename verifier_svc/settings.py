"""The verifier's options."""

from dataclasses import dataclass

from draftwire.errors import StartupError
from draftwire.settings import ModelSettings, require_range


@dataclass(frozen=True)
class VerifierSettings:
    model: ModelSettings
    host: str = "127.0.0.1"
    port: int = 50051
    draft_port: int = 50052
    draft_timeout: float = 10.0

    def __post_init__(self) -> None:
        require_range("--port", self.port, 0, 65535)
        require_range("--draft-port", self.draft_port, 0, 65535)
        require_range("--draft-timeout", self.draft_timeout, 0.01, 3600)
        if self.port == self.draft_port != 0:
            raise StartupError(f"--port and --draft-port must differ, but both are {self.port}")
