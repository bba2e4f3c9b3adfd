"""The verifier's two gRPC services. Both listen before the model has loaded."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from draftwire.errors import ProtocolError, RequestError
from draftwire.protocol.generation import Request
from draftwire.protocol.speculation import VerifierEvent
from draftwire.protocol.wire import speculation as wire
from draftwire.protocol.wire.generation import decode_request, encode_chunk, encode_model_info
from draftwire.serving.model_thread import sender_to
from draftwire.v1.generation_pb2 import (
    DetokenizeRequest,
    DetokenizeResponse,
    GenerateRequest,
    GenerateResponse,
    GetModelInfoRequest,
    GetModelInfoResponse,
    TokenizeRequest,
    TokenizeResponse,
)
from draftwire.v1.generation_pb2_grpc import GenerationServiceServicer
from draftwire.v1.speculation_pb2 import SpeculateRequest
from verifier_svc.api.verifier import Verifier, require_loaded
from verifier_svc.speculation.connection import Dismissal, DrafterConnection
from verifier_svc.speculation.handshake import EarlyHellos, mismatch, welcome_of
from verifier_svc.telemetry.calls import ID_HEADER, Calls, log_refusal

log = logging.getLogger(__name__)

GENERATION_SERVICE = "draftwire.v1.GenerationService"
SPECULATION_SERVICE = "draftwire.v1.SpeculationService"
GENERATE = f"/{GENERATION_SERVICE}/Generate"


class GenerationServicer(GenerationServiceServicer):
    def __init__(self, loaded: asyncio.Future[Verifier], calls: Calls) -> None:
        self._loaded, self._calls = loaded, calls

    async def Generate(
        self,
        request: GenerateRequest,
        context: grpc.aio.ServicerContext[GenerateRequest, GenerateResponse],
    ) -> AsyncIterator[GenerateResponse]:
        headers = dict(context.invocation_metadata() or ())
        try:
            with self._calls.answering(GENERATE, headers, chat=bool(request.messages)) as call:
                context.set_trailing_metadata([(ID_HEADER, call.id)])
                verifier = require_loaded(self._loaded)
                asked = await _decoded(request, verifier)
                fingerprint = verifier.info.fingerprint
                async with aclosing(verifier.generate(call, asked)) as chunks:
                    async for chunk in chunks:
                        if chunk.prompt_logprobs:  # these may take seconds
                            response = await asyncio.to_thread(encode_chunk, chunk)
                        else:
                            response = encode_chunk(chunk)
                        if fingerprint:
                            response.model_fingerprint, fingerprint = fingerprint, ""
                        yield response
        except RequestError as error:
            await context.abort(error.code, str(error))

    async def GetModelInfo(
        self,
        request: GetModelInfoRequest,
        context: grpc.aio.ServicerContext[GetModelInfoRequest, GetModelInfoResponse],
    ) -> GetModelInfoResponse:
        async with _refusing("GetModelInfo", context):
            return encode_model_info(require_loaded(self._loaded).current_info())

    async def Tokenize(
        self,
        request: TokenizeRequest,
        context: grpc.aio.ServicerContext[TokenizeRequest, TokenizeResponse],
    ) -> TokenizeResponse:
        async with _refusing("Tokenize", context):
            verifier = require_loaded(self._loaded)
            tokens = await verifier.preparer.tokenize(
                await _decoded(request.request, verifier),
                add_special_tokens=request.add_special_tokens
                or not request.HasField("add_special_tokens"),
            )
            return TokenizeResponse(token_ids=tokens)

    async def Detokenize(
        self,
        request: DetokenizeRequest,
        context: grpc.aio.ServicerContext[DetokenizeRequest, DetokenizeResponse],
    ) -> DetokenizeResponse:
        async with _refusing("Detokenize", context):
            preparer = require_loaded(self._loaded).preparer
            return DetokenizeResponse(text=await preparer.detokenize(request.token_ids))


@asynccontextmanager
async def _refusing(
    method: str, context: grpc.aio.ServicerContext[Any, Any]
) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        log_refusal(f"/{GENERATION_SERVICE}/{method}", error)
        await context.abort(error.code, str(error))


async def _decoded(request: GenerateRequest, verifier: Verifier) -> Request:
    """Its lists are counted first, since a long one is slow to convert."""
    verifier.limits.require("messages", len(request.messages), "max_messages")
    calls = sum(len(each.tool_calls) for each in request.messages)
    verifier.limits.require("messages", len(request.messages) + calls, "max_messages")
    verifier.limits.require("the number of tools", len(request.tools), "max_tools")
    return await asyncio.to_thread(decode_request, request)


class SpeculationServicer:
    """Its responses are serialised already, so it does without the generated base class."""

    def __init__(self, loaded: asyncio.Future[Verifier], early: EarlyHellos) -> None:
        self._loaded, self._early = loaded, early

    def add_to(self, server: grpc.aio.Server) -> None:
        method: Any = grpc.stream_stream_rpc_method_handler(
            self.Speculate, SpeculateRequest.FromString
        )
        handler = grpc.method_handlers_generic_handler(SPECULATION_SERVICE, {"Speculate": method})
        server.add_generic_rpc_handlers([handler])

    async def Speculate(
        self,
        request_iterator: AsyncIterator[SpeculateRequest],
        context: grpc.aio.ServicerContext[SpeculateRequest, bytes],
    ) -> AsyncIterator[bytes]:
        messages = aiter(request_iterator)
        try:
            hello = wire.decode_hello(await anext(messages, SpeculateRequest()))
        except (ProtocolError, DecodeError) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        if not self._loaded.done():
            self._early.add(hello)
        verifier = await asyncio.shield(self._loaded)
        target, pool = verifier.engine.target, verifier.drafters
        if reason := mismatch(hello, target):
            log.warning("refused drafter %s: %s", context.peer(), reason)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, reason)

        outbox: asyncio.Queue[list[VerifierEvent] | Dismissal] = asyncio.Queue()
        send, scheduler = sender_to(outbox.put_nowait), verifier.engine.scheduler
        connection = DrafterConnection(context.peer(), hello, send, scheduler)
        verifier.thread.call(pool.attach, connection)
        reader = asyncio.create_task(_read(messages, verifier, connection))
        try:
            yield wire.encode_welcome(welcome_of(target))
            while not isinstance(events := await outbox.get(), Dismissal):
                yield wire.encode_verifier_events(events)
            context.set_code(events.code)
            context.set_details(events.reason)
        finally:
            reader.cancel()
            verifier.thread.call(pool.detach, connection)


async def _read(
    messages: AsyncIterator[SpeculateRequest], verifier: Verifier, connection: DrafterConnection
) -> None:
    pool = verifier.drafters
    try:
        async for message in messages:
            events = wire.decode_drafter_events(message)
            verifier.thread.call(pool.receive, connection, events, time.monotonic())
    except (ProtocolError, DecodeError) as error:
        dismissal = Dismissal(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        verifier.thread.call(pool.detach, connection, dismissal)
    else:
        connection.send(Dismissal(grpc.StatusCode.OK, ""))
