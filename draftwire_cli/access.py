"""The options for TLS and secrets, at both ends of a connection."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from typer import Option

from draftwire.errors import StartupError
from draftwire.serving.secret import Secret
from draftwire.serving.tls import Tls
from verifier_svc.settings import Access

Cert = Annotated[Path | None, Option(help="This end's certificate chain, in PEM.")]
Key = Annotated[Path | None, Option(help="The private key of --tls-cert.")]
ClientCa = Annotated[
    Path | None, Option(help="Take only clients whose certificates this authority signed.")
]
FromFile = Annotated[Path | None, Option(help="The same, from a file, where ps does not show it.")]


@dataclass(frozen=True)
class ApiKeyOptions:
    api_key: Annotated[str | None, Option(help="The secret that clients send.")] = None
    api_key_file: FromFile = None

    def secret(self) -> Secret | None:
        return _secret("the API key", self.api_key, self.api_key_file)


@dataclass(frozen=True)
class DraftTokenOptions:
    draft_token: Annotated[str | None, Option(help="The secret that drafters send.")] = None
    draft_token_file: FromFile = None

    def secret(self) -> Secret | None:
        return _secret("the draft token", self.draft_token, self.draft_token_file)


@dataclass(frozen=True)
class AccessOptions:
    """A verifier's."""

    api_key: ApiKeyOptions = field(default_factory=ApiKeyOptions)
    draft_token: DraftTokenOptions = field(default_factory=DraftTokenOptions)
    tls_cert: Cert = None
    tls_key: Key = None
    client_ca: ClientCa = None
    drafter_ca: Annotated[Path | None, Option(help="The same for drafters.")] = None
    trust_network: Annotated[
        bool, Option("--trust-network", help="Let whoever reaches the draft port see all prompts.")
    ] = False

    def settings(self) -> Access:
        return Access(
            tls=serving_tls(self.tls_cert, self.tls_key, self.client_ca),
            draft_tls=serving_tls(self.tls_cert, self.tls_key, self.drafter_ca),
            api_key=self.api_key.secret(),
            draft_token=self.draft_token.secret(),
            trust_network=self.trust_network,
        )


@dataclass(frozen=True)
class DiallingOptions:
    tls: Annotated[
        bool, Option("--tls", help="Dial the verifier with TLS, as the next options also do.")
    ] = False
    tls_ca: Annotated[
        Path | None, Option(help="Who signed the verifier's certificate, if no public authority.")
    ] = None
    tls_cert: Cert = None
    tls_key: Key = None

    def settings(self) -> Tls | None:
        files = Tls(ca=self.tls_ca, cert=self.tls_cert, key=self.tls_key)
        return files if self.tls or files != Tls() else None


def serving_tls(cert: Path | None, key: Path | None, ca: Path | None) -> Tls | None:
    if (ca or key) and not cert:
        raise StartupError(f"{ca or key} is of no use without --tls-cert")
    return Tls(ca=ca, cert=cert, key=key) if cert else None


def _secret(name: str, text: str | None, file: Path | None) -> Secret | None:
    if file is None:
        return None if text is None else Secret(name, text)
    if text is not None:
        raise StartupError(f"{name} is given both as text and as a file")
    try:
        return Secret(name, file.read_text("utf-8-sig", "replace").strip())
    except OSError as error:
        raise StartupError(f"cannot read {name} from {file}: {error.strerror}") from None
