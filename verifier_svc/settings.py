"""The verifier's options."""

from dataclasses import dataclass, field
from enum import StrEnum
from itertools import combinations

from draftwire.errors import StartupError
from draftwire.serving.secret import Secret
from draftwire.serving.tls import Tls
from draftwire.settings import ModelSettings, require_range
from verifier_svc.limits import Limits

WEEK = 7 * 24 * 3600  # gRPC takes times as 32-bit milliseconds


class Overlap(StrEnum):
    """Whether a drafter works while the target does."""

    AUTO = "auto"  # if they share no core and no GPU
    ON = "on"
    OFF = "off"


@dataclass(frozen=True)
class Access:
    """Clients and drafters have their own secrets and authorities, so neither can be the other."""

    tls: Tls | None = None
    draft_tls: Tls | None = None
    api_key: Secret | None = None
    draft_token: Secret | None = None
    trust_network: bool = False

    def __post_init__(self) -> None:
        if self.api_key and self.draft_token and self.api_key.text == self.draft_token.text:
            raise StartupError("the API key and the draft token must differ")

    @property
    def may_expose_prompts(self) -> bool:
        """Whether the draft port may be open beyond loopback."""
        is_mutual = self.draft_tls and self.draft_tls.ca
        return bool(self.draft_token or is_mutual or self.trust_network)


@dataclass(frozen=True)
class VerifierSettings:
    model: ModelSettings
    host: str = "127.0.0.1"
    port: int = 50051
    draft_host: str | None = None  # by default, `host`
    draft_port: int = 50052
    draft_socket: str = ""  # a further address for drafters, with no TLS: "unix:PATH"
    http_port: int = 8000
    draft_timeout: float = 10.0
    overlap: Overlap = Overlap.AUTO
    max_step_spans: int = 128
    shutdown_grace: float = 30.0
    keepalive: float = 60.0
    max_connection_age: float | None = None
    limits: Limits = field(default_factory=Limits)
    access: Access = field(default_factory=Access)

    @property
    def name(self) -> str:
        return self.model.name

    def __post_init__(self) -> None:
        require_range("--draft-timeout", self.draft_timeout, 0.01, 3600)
        require_range("--max-step-spans", self.max_step_spans, 0)
        require_range("--shutdown-grace", self.shutdown_grace, 0, WEEK)
        require_range("--keepalive", self.keepalive, 1, WEEK)
        require_range("--max-connection-age", self.max_connection_age, 1, WEEK)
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
