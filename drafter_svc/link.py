"""The stream to a verifier, redialled whenever it breaks."""

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import NoReturn

import grpc
import numpy as np

from drafter_svc.engine import Engine
from drafter_svc.settings import DrafterSettings
from draftwire.channels import async_channel
from draftwire.errors import StartupError
from draftwire.model_thread import ModelThread, sender_to
from draftwire.secret import metadata_of
from draftwire.service import Report, Status
from draftwire.speculation import DrafterEvent
from draftwire.v1.speculation_pb2 import SpeculateRequest
from draftwire.v1.speculation_pb2_grpc import SpeculationServiceStub
from draftwire.wire import speculation as wire

log = logging.getLogger(__name__)

FIRST_BACKOFF, LONGEST_BACKOFF = 0.1, 2.0  # seconds
OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # one batch may open many long sequences
    ("grpc.initial_reconnect_backoff_ms", int(1000 * FIRST_BACKOFF)),
    ("grpc.max_reconnect_backoff_ms", int(1000 * LONGEST_BACKOFF)),
)


class VerifierLink:
    def __init__(
        self,
        settings: DrafterSettings,
        engine: Engine,
        thread: ModelThread,
        random: np.random.Generator,
    ) -> None:
        self._address, self._random = settings.verifier, random
        self._tls, self._token = settings.verifier_tls, settings.token
        self._engine, self._thread = engine, thread
        self._backoff, self._told = FIRST_BACKOFF, ""

    async def run(self, report: Report) -> NoReturn:
        """Raises StartupError if the verifier will never take this drafter."""
        log.info("dialling the verifier at %s", self._address)
        async with async_channel(self._address, self._tls, OPTIONS) as channel:
            while True:
                report(Status("waiting for the verifier"))
                try:
                    await self._speculate(channel, report)
                except grpc.aio.AioRpcError as error:
                    self._check_retryable(error)
                    if (cause := str(error.details())) != self._told:
                        log.info("no stream to the verifier: %s", cause)
                    self._told = cause
                await asyncio.sleep(self._backoff)
                self._backoff = min(2 * self._backoff, LONGEST_BACKOFF)

    async def _speculate(self, channel: grpc.aio.Channel, report: Report) -> None:
        outbox: asyncio.Queue[list[DrafterEvent] | None] = asyncio.Queue()

        async def requests() -> AsyncIterator[SpeculateRequest]:
            yield wire.encode_hello(self._engine.hello)
            while events := await outbox.get():
                yield wire.encode_drafter_events(events)

        # Waiting for the channel to be ready would hide why it is not, such as a wrong certificate.
        call = SpeculationServiceStub(channel).Speculate(
            requests(), metadata=metadata_of(self._token)
        )
        session = None
        try:
            async for message in call:
                if session:
                    self._thread.call(session.receive, wire.decode_verifier_events(message))
                    continue
                welcome = wire.decode_welcome(message)
                session = self._engine.new_session(
                    welcome, sender_to(outbox.put_nowait), self._random
                )
                self._thread.call(self._engine.switch_to, session)
                self._backoff, self._told = FIRST_BACKOFF, ""
                log.info("drafting for %s", welcome.model)
                report(Status("ready", ready=True))
        finally:
            call.cancel()
            outbox.put_nowait(None)
            self._thread.call(self._engine.switch_to, None)

    def _check_retryable(self, error: grpc.aio.AioRpcError) -> None:
        if error.code() in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNAUTHENTICATED):
            raise StartupError(f"the verifier refused this drafter: {error.details()}") from None
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            raise StartupError(f"{self._address} is not a verifier's --draft-port") from None
