"""What both services' --http-port has: a listener, and /metrics."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client.aiohttp import make_aiohttp_handler

from draftwire.serving.service import IDLE_SECONDS, binding, join_address
from draftwire.serving.tls import Tls, ssl_context
from draftwire.telemetry.providers import Telemetry

log = logging.getLogger(__name__)


@asynccontextmanager
async def serving(
    app: web.Application,
    telemetry: Telemetry,
    host: str,
    port: int,
    tls: Tls | None = None,
    idle_timeout: float = IDLE_SECONDS,
) -> AsyncIterator[str]:
    """Serves for the length of the block, and gives the address. Port 0 picks a free one."""
    app.router.add_get("/metrics", make_aiohttp_handler(telemetry.registry))
    log.addFilter(_quotes_no_request)
    # A client that hangs up cancels its handler, which frees its sequences.
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        logger=log,
        access_log=None,
        shutdown_timeout=0.5,
        keepalive_timeout=idle_timeout,
    )
    await runner.setup()
    try:
        async with binding(host, port, "--http-port") as host:
            await web.TCPSite(
                runner, host, port, ssl_context=ssl_context(tls) if tls else None
            ).start()
        yield join_address(host, runner.addresses[0][1])
    finally:
        await runner.cleanup()


def _quotes_no_request(record: logging.LogRecord) -> bool:
    """aiohttp logs malformed HTTP with the bytes at fault, which may be a prompt's."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)
