"""The verifier's options."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import combinations
from pathlib import Path
from typing import Annotated

from draftwire.errors import StartupError
from draftwire.serving.secret import Secret
from draftwire.serving.service import IDLE_SECONDS
from draftwire.serving.tls import Tls
from draftwire.settings import PORTS, Host, ModelSettings, Option, flag, require_ranges
from verifier_svc.limits import Limits

WEEK = 7 * 24 * 3600  # gRPC takes times as 32-bit milliseconds


class Overlap(StrEnum):
    """Whether a drafter works while the target does."""

    AUTO = "auto"  # if they share no core and no GPU
    ON = "on"
    OFF = "off"


OverlapOption = Annotated[
    Overlap, Option("Draft while the target runs. auto does, if they share no core or GPU.")
]


class ToolFormat(StrEnum):
    """How a model writes reasoning and tool calls. Each has a file in chat/formats."""

    JSON = "json"
    XML = "xml"
    LLAMA3 = "llama3"
    MISTRAL = "mistral"
    MISTRAL_LIST = "mistral-list"
    GEMMA4 = "gemma4"
    HARMONY = "harmony"


@dataclass(frozen=True)
class ChatSettings:
    chat_template: Annotated[
        Path | None, Option("A file with a Jinja template, in place of the model's own.")
    ] = None
    tool_format: Annotated[
        ToolFormat | None,
        Option("How the model writes tool calls. By default, as its chat template shows."),
    ] = None
    split_reasoning: Annotated[
        bool, Option("Give reasoning apart from the text in every chat.", is_switch=True)
    ] = False
    sanitize_control_tokens: Annotated[
        bool, Option("Keep a control token that is typed in a message as text.", is_switch=True)
    ] = False

    def __post_init__(self) -> None:
        self.template_source()  # to fail before the model loads

    def template_source(self) -> str | None:
        if not (path := self.chat_template):
            return None
        try:
            source = path.read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise StartupError(f"--chat-template {path} cannot be read as UTF-8: {error}") from None
        if "messages" not in source:
            raise StartupError(f"--chat-template {path} is no template: it never uses messages")
        if re.match(r'\s*\{\s*"', source):
            raise StartupError(f"--chat-template {path} is JSON: save its template alone in a file")
        return source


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
    host: Host = "127.0.0.1"
    port: Annotated[int, Option("For gRPC clients; 0 picks a free one.", *PORTS)] = 50051
    http_port: Annotated[int, Option("For the OpenAI API, /health and /metrics.", *PORTS)] = 8000
    draft_host: Annotated[
        str | None, Option("The draft port's address: --host, or for serve, loopback.")
    ] = None
    draft_port: Annotated[int, Option("For drafters, which see every prompt.", *PORTS)] = 50052
    draft_socket: str = ""  # a further address for drafters, with no TLS: "unix:PATH"
    awaits_drafter: bool = False  # on a GPU, the KV is sized once a drafter has said hello
    draft_timeout: Annotated[
        float, Option("Seconds to wait for a tree before dropping its drafter.", 0.01, 3600)
    ] = 10.0
    draft_patience: Annotated[
        float, Option("Seconds until a greedy or seeded answer goes on without its tree.", 0, 3600)
    ] = 1.0
    overlap: OverlapOption = Overlap.AUTO
    shutdown_grace: Annotated[
        float, Option("Seconds that live requests get to end, after SIGTERM.", 0, WEEK)
    ] = 30.0
    keepalive: Annotated[
        float, Option("Seconds until a silent gRPC client is pinged, and then dropped.", 1, WEEK)
    ] = 60.0
    idle_timeout: Annotated[
        float, Option("Seconds until an idle or half-sent connection is closed.", 1, WEEK)
    ] = IDLE_SECONDS
    max_connection_age: Annotated[
        float | None, Option("Seconds until a gRPC client is told to connect anew.", 1, WEEK)
    ] = None
    max_step_spans: Annotated[
        int, Option("Trace this many steps of a request, and after them only slow ones.", 0)
    ] = 128
    served_model_name: Annotated[
        str | None, Option("The model's name for clients. By default, --model.")
    ] = None
    generation_config: Annotated[
        bool,
        Option("Take sampling defaults from the model's generation_config.json.", is_switch=True),
    ] = False
    allowed_origin: Annotated[
        list[str] | None,
        Option("Let web pages of this origin call the OpenAI API, or with *, all. Repeatable."),
    ] = None
    chat: ChatSettings = field(default_factory=ChatSettings)
    limits: Limits = field(default_factory=Limits)
    access: Access = field(default_factory=Access)

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def served_name(self) -> str:
        return self.served_model_name or self.model.name

    def __post_init__(self) -> None:
        require_ranges(self)
        for origin in self.allowed_origin or ():
            if not re.fullmatch(r"\*|[a-zA-Z][\w+.-]*://[^/\s*,]+/?", origin):
                raise StartupError(
                    f"--allowed-origin {origin} must be like https://example.com:8443, or *"
                )
        ports = {flag(name): getattr(self, name) for name in ("port", "draft_port", "http_port")}
        for one, other in combinations(ports, 2):
            if ports[one] == ports[other] != 0:
                raise StartupError(
                    f"{one} and {other} must differ, but both are {ports[one]}: --port is for"
                    " gRPC, and --http-port for the OpenAI API"
                )
