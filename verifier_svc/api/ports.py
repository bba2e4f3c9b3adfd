"""The verifier's three ports: what answers on each, and who may connect."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from ipaddress import ip_address

from draftwire.errors import StartupError
from draftwire.serving.channels import Options, keepalive
from draftwire.serving.http import serving
from draftwire.serving.listener import Guard, Listener
from draftwire.serving.service import binding
from draftwire.telemetry.providers import Telemetry
from draftwire.v1.generation_pb2_grpc import add_GenerationServiceServicer_to_server
from verifier_svc.api.http.routes import OpenAiApi
from verifier_svc.api.servicers import (
    GENERATION_SERVICE,
    SPECULATION_SERVICE,
    GenerationServicer,
    SpeculationServicer,
)
from verifier_svc.api.verifier import Verifier
from verifier_svc.settings import VerifierSettings
from verifier_svc.speculation.handshake import EarlyHellos
from verifier_svc.telemetry.calls import Calls

log = logging.getLogger(__name__)

TREES_BYTES = 64 << 20  # a full batch of the largest trees, with their proposals
MESSAGE_LIMIT = "grpc.max_receive_message_length"


class Ports:
    def __init__(
        self,
        settings: VerifierSettings,
        loaded: asyncio.Future[Verifier],
        early: EarlyHellos,
        telemetry: Telemetry,
    ) -> None:
        self._settings, self._telemetry = settings, telemetry
        calls, access = Calls(telemetry, settings), settings.access
        self._clients = Listener(
            GENERATION_SERVICE,
            options=_client_options(settings),
            guard=Guard(access.api_key, lambda _, method, error: calls.turn_away(method, error)),
            idle_timeout=settings.idle_timeout,
        )
        # Pings find a frozen drafter that owes no tree, and would go on being given sequences.
        self._drafters = Listener(
            SPECULATION_SERVICE,
            options=((MESSAGE_LIMIT, TREES_BYTES), *keepalive(max(1, settings.draft_timeout))),
            guard=Guard(access.draft_token, _log_stranger),
            idle_timeout=settings.idle_timeout,
        )
        generation = GenerationServicer(loaded, calls)
        add_GenerationServiceServicer_to_server(generation, self._clients.server)
        SpeculationServicer(loaded, early).add_to(self._drafters.server)
        self._app = OpenAiApi(loaded, calls, settings).application()

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[dict[str, str]]:
        """Gives the addresses by option."""
        own, tls, draft_host = self._settings, self._settings.access.tls, await self._draft_host()
        if own.draft_socket:
            self._drafters.server.add_insecure_port(own.draft_socket)
        async with (
            self._clients.listening(own.host, own.port, "--port", tls, linger=1) as clients,
            self._drafters.listening(
                draft_host, own.draft_port, "--draft-port", own.access.draft_tls
            ) as drafters,
            serving(
                self._app, self._telemetry, own.host, own.http_port, tls, own.idle_timeout
            ) as http,
        ):
            yield {"--port": clients, "--draft-port": drafters, "--http-port": http}

    async def set_serving(self) -> None:
        await self._clients.set_serving()
        await self._drafters.set_serving()

    async def set_stopping(self) -> None:
        await self._clients.set_stopping()
        await self._drafters.set_stopping()

    async def _draft_host(self) -> str:
        own = self._settings
        async with binding(own.draft_host or own.host, own.draft_port, "--draft-port") as host:
            if ip_address(host).is_loopback or own.access.may_expose_prompts:
                return host
        raise StartupError(
            f"drafters see every prompt, and the draft port on {host} would let anyone be one:"
            " give --draft-token-file, --drafter-ca, --draft-host 127.0.0.1 or --trust-network"
        )


def _client_options(settings: VerifierSettings) -> Options:
    options = ((MESSAGE_LIMIT, settings.limits.max_request_bytes), *keepalive(settings.keepalive))
    if age := settings.max_connection_age:
        return (*options, ("grpc.max_connection_age_ms", int(1000 * age)))
    return options


def _log_stranger(peer: str, *_: object) -> None:
    log.warning("refused drafter %s: its token is missing or wrong", peer)
