"""The stream to a verifier, redialled whenever it breaks."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from typing import NoReturn

import grpc
import numpy as np

from drafter_svc.engine.engine import Engine
from drafter_svc.engine.session import Session
from drafter_svc.settings import DrafterSettings
from draftwire.errors import ProtocolError
from draftwire.protocol.speculation import DrafterEvent
from draftwire.protocol.wire import speculation as wire
from draftwire.serving.channels import async_channel
from draftwire.serving.model_thread import ModelThread, sender_to
from draftwire.serving.secret import metadata_of
from draftwire.serving.service import first_to_end
from draftwire.v1.speculation_pb2 import SpeculateRequest
from draftwire.v1.speculation_pb2_grpc import SpeculationServiceStub

log = logging.getLogger(__name__)

FIRST_BACKOFF, LONGEST_BACKOFF, AFTER_FAULT, AFTER_REFUSAL = 0.1, 2.0, 5.0, 30.0  # seconds
OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # one batch may open many long sequences
    ("grpc.initial_reconnect_backoff_ms", int(1000 * FIRST_BACKOFF)),
    ("grpc.max_reconnect_backoff_ms", int(1000 * LONGEST_BACKOFF)),
)


class VerifierConnection:
    """`name` is the HOST:PORT that led to `address`, and that a certificate must be for."""

    def __init__(
        self,
        address: str,
        name: str,
        settings: DrafterSettings,
        engine: Engine,
        thread: ModelThread,
        random: np.random.Generator,
    ) -> None:
        self._address, self._random = address, random
        self._options = OPTIONS if name == address else (*OPTIONS, ("grpc.default_authority", name))
        self._tls, self._token = settings.verifier_tls, settings.token
        self._engine, self._thread = engine, thread
        self._backoff, self._told = FIRST_BACKOFF, ""
        self.is_drafting = False
        self.refusal = ""  # why the verifier will not take this drafter, as things stand

    async def run(self, on_change: Callable[[], object]) -> NoReturn:
        log.info("dialling the verifier at %s", self._address)
        async with async_channel(self._address, self._tls, self._options) as channel:
            while True:
                try:
                    await self._speculate(channel, on_change)
                except grpc.aio.AioRpcError as error:
                    self.refusal = self._refusal_in(error)
                    if (cause := str(error.details())) != self._told:
                        log.info("no stream to the verifier at %s: %s", self._address, cause)
                    self._told = cause
                except ProtocolError as error:
                    log.warning("dropped the verifier at %s: %s", self._address, error)
                    self._backoff = AFTER_FAULT
                on_change()
                await asyncio.sleep(AFTER_REFUSAL if self.refusal else self._backoff)
                self._backoff = min(2 * self._backoff, LONGEST_BACKOFF)

    async def _speculate(self, channel: grpc.aio.Channel, on_change: Callable[[], object]) -> None:
        outbox: asyncio.Queue[list[DrafterEvent] | None] = asyncio.Queue()

        async def requests() -> AsyncIterator[SpeculateRequest]:
            yield wire.encode_hello(self._engine.hello)
            while events := await outbox.get():
                yield wire.encode_drafter_events(events)

        # Waiting for the channel to be ready would hide why it is not, such as a wrong certificate.
        call = SpeculationServiceStub(channel).Speculate(
            requests(), metadata=metadata_of(self._token)
        )
        session: Session | None = None
        faults = asyncio.Queue[ProtocolError]()  # that the model thread finds
        drop = sender_to(faults.put_nowait)

        async def fail() -> None:
            raise await faults.get()

        async def read() -> None:
            nonlocal session
            async for message in call:
                if message is None:  # so gRPC could not parse it
                    raise ProtocolError("a message is not a SpeculateResponse")
                if session:
                    events = wire.decode_verifier_events(message)
                    self._thread.call(self._engine.receive, session, events, drop)
                    continue
                welcome = wire.decode_welcome(message)
                session = self._engine.new_session(
                    welcome, sender_to(outbox.put_nowait), self._random, scope=self._address
                )
                self._thread.call(self._engine.attach, session)
                self._backoff, self._told = FIRST_BACKOFF, ""
                self.is_drafting, self.refusal = True, ""
                log.info("drafting for %s at %s", welcome.model, self._address)
                on_change()

        try:
            await first_to_end(read(), fail())
        finally:
            call.cancel()
            outbox.put_nowait(None)
            self.is_drafting = False
            if session:
                self._thread.call(self._engine.detach, session)

    def _refusal_in(self, error: grpc.aio.AioRpcError) -> str:
        if error.code() in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNAUTHENTICATED):
            return f"the verifier refused this drafter: {error.details()}"
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return f"{self._address} is not a verifier's --draft-port"
        return ""
