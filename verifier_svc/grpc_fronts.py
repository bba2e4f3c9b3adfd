"""The verifier's two gRPC services. Both listen before the model has loaded."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import TYPE_CHECKING

import grpc

from draftwire.errors import ProtocolError, RequestError
from draftwire.service import sender_to
from draftwire.speculation import (
    MAX_FEATURE_LAYERS,
    PROTOCOL_VERSION,
    Hello,
    VerifierEvent,
    Welcome,
)
from draftwire.tree import MAX_NODES, MAX_PROPOSAL_TOKENS
from draftwire.v1.generation_pb2 import (
    GenerateRequest,
    GenerateResponse,
    GetModelInfoRequest,
    GetModelInfoResponse,
)
from draftwire.v1.generation_pb2_grpc import GenerationServiceServicer
from draftwire.v1.speculation_pb2 import SpeculateRequest, SpeculateResponse
from draftwire.v1.speculation_pb2_grpc import SpeculationServiceServicer
from draftwire.wire import speculation as wire
from draftwire.wire.generation import decode_request, encode_chunk, encode_model_info
from verifier_svc.drafters import Dismissal, Link
from verifier_svc.verifier import Verifier, require_loaded

if TYPE_CHECKING:
    from draftwire.model.runner import ModelRunner

log = logging.getLogger(__name__)


class GenerationFront(GenerationServiceServicer):
    def __init__(self, loaded: asyncio.Future[Verifier]) -> None:
        self._loaded = loaded

    async def Generate(
        self,
        request: GenerateRequest,
        context: grpc.aio.ServicerContext[GenerateRequest, GenerateResponse],
    ) -> AsyncIterator[GenerateResponse]:
        try:
            verifier = require_loaded(self._loaded)
            async with aclosing(verifier.generate(decode_request(request))) as chunks:
                async for chunk in chunks:
                    yield encode_chunk(chunk)
        except RequestError as error:
            await context.abort(error.code, str(error))

    async def GetModelInfo(
        self,
        request: GetModelInfoRequest,
        context: grpc.aio.ServicerContext[GetModelInfoRequest, GetModelInfoResponse],
    ) -> GetModelInfoResponse:
        try:
            return encode_model_info(require_loaded(self._loaded).info)
        except RequestError as error:
            await context.abort(error.code, str(error))


class SpeculationFront(SpeculationServiceServicer):
    def __init__(self, loaded: asyncio.Future[Verifier]) -> None:
        self._loaded = loaded

    async def Speculate(
        self,
        request_iterator: AsyncIterator[SpeculateRequest],
        context: grpc.aio.ServicerContext[SpeculateRequest, SpeculateResponse],
    ) -> AsyncIterator[SpeculateResponse]:
        messages = aiter(request_iterator)
        try:
            hello = wire.decode_hello(await anext(messages, SpeculateRequest()))
        except ProtocolError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        verifier = await asyncio.shield(self._loaded)
        target, pool = verifier.engine.target, verifier.engine.drafters
        name = target.checkpoint.name
        if reason := _mismatch(hello, target):
            log.warning("refused drafter %s: %s", context.peer(), reason)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, reason)

        outbox: asyncio.Queue[list[VerifierEvent] | Dismissal] = asyncio.Queue()
        link = Link(context.peer(), hello, sender_to(outbox))
        verifier.thread.call(pool.attach, link)
        reader = asyncio.create_task(_read(messages, verifier, link))
        try:
            welcome = Welcome(name, target.vocab_size, MAX_NODES, MAX_PROPOSAL_TOKENS)
            yield wire.encode_welcome(welcome)
            while not isinstance(news := await outbox.get(), Dismissal):
                yield wire.encode_verifier_events(news)
            context.set_code(news.code)
            context.set_details(news.reason)
        finally:
            reader.cancel()
            verifier.thread.call(pool.detach, link)


async def _read(messages: AsyncIterator[SpeculateRequest], verifier: Verifier, link: Link) -> None:
    pool = verifier.engine.drafters
    try:
        async for message in messages:
            verifier.thread.call(pool.receive, link, wire.decode_drafter_events(message))
    except ProtocolError as error:
        dismissal = Dismissal(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        verifier.thread.call(pool.detach, link, dismissal)
    else:
        link.send(Dismissal(grpc.StatusCode.OK, ""))


def _mismatch(hello: Hello, target: "ModelRunner") -> str | None:
    model, layers, width = (
        target.checkpoint.name,
        target.blueprint.kv.layers,
        target.blueprint.width,
    )
    if hello.protocol_version != PROTOCOL_VERSION:
        return f"the drafter speaks protocol {hello.protocol_version}, not {PROTOCOL_VERSION}"
    if hello.tokenizer_fingerprint not in ("", target.checkpoint.tokenizer_fingerprint):
        return f"the draft model's tokenizer differs from that of the target, {model}"
    if not hello.max_nodes:
        return "the drafter's hello allows no nodes"
    if not (needs := hello.features):
        return None
    if (needs.target_layers, needs.width) != (layers, width):
        return (
            f"the draft is for a target of {needs.target_layers} layers of width {needs.width},"
            f" and {model} has {layers} of width {width}"
        )
    if not 0 < len(needs.layers) <= MAX_FEATURE_LAYERS or max(needs.layers) > layers + 1:
        return f"the drafter must ask for 1 to {MAX_FEATURE_LAYERS} of layers 0 to {layers + 1}"
    return None
