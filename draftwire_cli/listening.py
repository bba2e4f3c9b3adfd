"""The options of a verifier that others call: its ports, timeouts and limits."""

from dataclasses import dataclass, field
from typing import Annotated

from typer import Option

from draftwire.settings import ModelSettings
from draftwire_cli.access import AccessOptions
from verifier_svc.limits import Limits
from verifier_svc.settings import Overlap, VerifierSettings

Host = Annotated[str, Option(help="The address to listen on.")]


@dataclass(frozen=True)
class LimitOptions:
    max_queue: Annotated[int, Option(help="The most samples that wait beyond --max-batch.")] = (
        Limits.max_queue
    )
    max_request_bytes: Annotated[int, Option(help="The largest gRPC message or HTTP body.")] = (
        Limits.max_request_bytes
    )
    max_prompt_tokens: Annotated[
        int | None, Option(help="The longest prompt. By default, what the context holds.")
    ] = Limits.max_prompt_tokens
    max_messages: Annotated[int, Option(help="The most messages in a conversation.")] = (
        Limits.max_messages
    )
    max_samples: Annotated[int, Option(help="The most answers to a request.")] = Limits.max_samples
    max_logprobs: Annotated[int, Option(help="The most alternatives beside a token.")] = (
        Limits.max_logprobs
    )
    max_stops: Annotated[int, Option(help="The most stop strings.")] = Limits.max_stops
    max_stop_length: Annotated[int, Option(help="The most characters in a stop string.")] = (
        Limits.max_stop_length
    )
    max_listed_tokens: Annotated[
        int, Option(help="The most tokens in logit_bias, and in stop_token_ids.")
    ] = Limits.max_listed_tokens
    max_guide_length: Annotated[
        int, Option(help="The most characters in a schema, a regex or all choices.")
    ] = Limits.max_guide_length
    max_schema_depth: Annotated[
        int, Option(help="The deepest nesting of a schema's objects and arrays.")
    ] = Limits.max_schema_depth


@dataclass(frozen=True)
class ListeningOptions:
    host: Host = VerifierSettings.host
    port: Annotated[int, Option(help="For clients; 0 picks a free one.")] = VerifierSettings.port
    http_port: Annotated[int, Option(help="For the OpenAI API, /health and /metrics.")] = (
        VerifierSettings.http_port
    )
    draft_host: Annotated[
        str | None, Option(help="The draft port's address: --host, or for serve, loopback.")
    ] = VerifierSettings.draft_host
    draft_port: Annotated[int, Option(help="For drafters, which see every prompt.")] = (
        VerifierSettings.draft_port
    )
    draft_timeout: Annotated[
        float, Option(help="Seconds to wait for a tree before dropping its drafter.")
    ] = VerifierSettings.draft_timeout
    shutdown_grace: Annotated[
        float, Option(help="Seconds that live requests get to end, after SIGTERM.")
    ] = VerifierSettings.shutdown_grace
    keepalive: Annotated[
        float, Option(help="Seconds until a silent gRPC client is pinged, and then dropped.")
    ] = VerifierSettings.keepalive
    max_connection_age: Annotated[
        float | None, Option(help="Seconds until a gRPC client is told to connect anew.")
    ] = VerifierSettings.max_connection_age
    max_step_spans: Annotated[
        int, Option(help="Trace this many steps of a request, and after them only slow ones.")
    ] = VerifierSettings.max_step_spans
    limits: LimitOptions = field(default_factory=LimitOptions)
    access: AccessOptions = field(default_factory=AccessOptions)

    def settings(self, model: ModelSettings, overlap: Overlap) -> VerifierSettings:
        own = vars(self).copy()
        own.update(limits=Limits(**vars(self.limits)), access=self.access.settings())
        return VerifierSettings(model, **own, overlap=overlap)


PRIVATE_PORTS = ListeningOptions(port=0, draft_port=0, http_port=0)
