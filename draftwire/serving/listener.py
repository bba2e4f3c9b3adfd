"""A gRPC server on one port, with health, reflection, and a secret if one is required."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from draftwire.errors import RequestError
from draftwire.serving.channels import SHORTEST_PING_SECONDS, Options
from draftwire.serving.secret import HEADER, Secret
from draftwire.serving.service import IDLE_SECONDS, binding, join_address
from draftwire.serving.tls import Tls, server_credentials

OPTIONS = (
    ("grpc.so_reuseport", 0),  # with gRPC's default, binding a busy port would succeed
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000 * SHORTEST_PING_SECONDS),
)
IDLE_OPTIONS = "grpc.server_handshake_timeout_ms", "grpc.max_connection_idle_ms"


@dataclass
class Guard(grpc.aio.ServerInterceptor):
    """Refuses a call without the secret before its message is parsed. gRPC's own need none."""

    secret: Secret | None
    on_refusal: Callable[[str, str, RequestError], object]  # gets the peer and the method

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        call, secret = handler_call_details, self.secret
        header = str(dict(call.invocation_metadata).get(HEADER, ""))
        if not secret or call.method.startswith("/grpc.") or secret.admits(header):
            return await continuation(call)

        async def refuse(_: object, context: Any) -> None:
            error = RequestError(secret.refusal, grpc.StatusCode.UNAUTHENTICATED)
            self.on_refusal(context.peer(), call.method[:128], error)
            await context.abort(error.code, secret.refusal)

        return grpc.stream_stream_rpc_method_handler(refuse)


class Listener:
    """Its health is NOT_SERVING until `set_serving`, and again from `set_stopping`."""

    def __init__(
        self,
        *services: str,
        options: Options = (),
        guard: Guard | None = None,
        idle_timeout: float = IDLE_SECONDS,
    ) -> None:
        options += tuple((each, int(1000 * idle_timeout)) for each in IDLE_OPTIONS)
        self.server = grpc.aio.server(
            interceptors=[guard] if guard else [], options=OPTIONS + options
        )
        self._services = services
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        names = [*services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.server)

    @asynccontextmanager
    async def listening(
        self, host: str, port: int, option: str, tls: Tls | None, *, linger: float = 0.1
    ) -> AsyncIterator[str]:
        """Serves for the length of the block, and gives the address. Port 0 picks a free one.

        After the block, calls have `linger` seconds to send what they still hold.
        """
        async with binding(host, port, option) as host:
            if tls:
                port = self.server.add_secure_port(
                    join_address(host, port), server_credentials(tls)
                )
            else:
                port = self.server.add_insecure_port(join_address(host, port))
        await self._set_health(health_pb2.HealthCheckResponse.NOT_SERVING)
        await self.server.start()
        try:
            yield join_address(host, port)
        finally:
            await self.set_stopping()
            await self.server.stop(linger)

    async def set_serving(self) -> None:
        await self._set_health(health_pb2.HealthCheckResponse.SERVING)

    async def set_stopping(self) -> None:
        await self._health.enter_graceful_shutdown()

    async def _set_health(self, status: int) -> None:
        for service in ("", *self._services):
            await self._health.set(service, status)
