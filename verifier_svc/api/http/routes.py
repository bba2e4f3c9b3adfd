"""The routes on --http-port. It listens before the model has loaded."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import grpc
from aiohttp import web
from aiohttp.typedefs import Handler

from draftwire.errors import RequestError
from draftwire.protocol.generation import Chunk, Request
from draftwire.serving.secret import HEADER
from verifier_svc.api.http.bodies import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from verifier_svc.api.http.cors import allow_origins
from verifier_svc.api.http.errors import as_json_errors, as_request_error, refusal
from verifier_svc.api.http.fields import Document
from verifier_svc.api.http.replies import ChatReply, CompletionReply, EchoReply, Json, Reply
from verifier_svc.api.http.whole import WholeBody
from verifier_svc.api.verifier import Verifier, require_loaded
from verifier_svc.settings import VerifierSettings
from verifier_svc.telemetry.calls import ID_HEADER, Call, Calls, log_refusal

CALL_ID = web.RequestKey("call_id", str)
OPEN_PATHS = ("/health", "/metrics")
D = TypeVar("D", bound=Document)


class OpenAiApi:
    def __init__(
        self, loaded: asyncio.Future[Verifier], calls: Calls, settings: VerifierSettings
    ) -> None:
        self._loaded, self._calls, self._started = loaded, calls, int(time.time())
        self._limits, self._api_key = settings.limits, settings.access.api_key
        self._origins, self._idle_timeout = settings.allowed_origin, settings.idle_timeout

    def application(self) -> web.Application:
        app = web.Application(
            middlewares=[as_json_errors, self._guard],
            client_max_size=self._limits.max_request_bytes,
        )
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._model)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/detokenize", self._detokenize)
        app.router.add_get("/tokenizer_info", self._tokenizer_info)
        app.on_response_prepare.append(_name_request)
        if self._origins:
            allow_origins(app, self._origins, exposed=ID_HEADER)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in OPEN_PATHS:
            return await handler(request)
        if (key := self._api_key) and not key.admits(request.headers.get(HEADER, "")):
            stranger = RequestError(key.refusal, grpc.StatusCode.UNAUTHENTICATED)
            self._calls.turn_away(_route(request), stranger)
            raise stranger
        try:
            return await handler(request)
        except (RequestError, web.HTTPError) as error:
            if CALL_ID not in request:  # a call has its own line
                log_refusal(_route(request), as_request_error(error))
            raise

    async def _health(self, _: web.Request) -> web.Response:
        (verifier := require_loaded(self._loaded)).admission.require_open()
        return web.json_response({"status": "ok", "drafters": verifier.current_info().drafters})

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._describe(None)]})

    async def _model(self, request: web.Request) -> web.Response:
        return web.json_response(self._describe(request.match_info["name"]))

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, ChatBody)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, CompletionBody)

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = await self._parse(request, TokenizeBody)
        verifier, asked = self._serving(body.model), await asyncio.to_thread(body.request)
        tokens = await verifier.preparer.tokenize(asked, add_special_tokens=body.add_special_tokens)
        context = verifier.info.max_context
        return web.json_response({"tokens": tokens, "count": len(tokens), "max_model_len": context})

    async def _detokenize(self, request: web.Request) -> web.Response:
        body = await self._parse(request, DetokenizeBody)
        text = await self._serving(body.model).preparer.detokenize(body.tokens)
        return web.json_response({"prompt": text})

    async def _tokenizer_info(self, _: web.Request) -> web.Response:
        verifier = self._serving(None)
        names = {e: getattr(verifier.tokenizer, e) for e in ("bos_token", "eos_token", "pad_token")}
        return web.json_response(names | {"chat_template": verifier.preparer.chat.template.default})

    async def _parse(self, request: web.Request, kind: type[D], call: Call | None = None) -> D:
        return await asyncio.to_thread(kind.parse, await self._read(request, call), self._limits)

    async def _read(self, request: web.Request, call: Call | None) -> bytes:
        try:
            return await _body(request, self._idle_timeout)
        except web.HTTPError as error:
            if call:
                call.fail(as_request_error(error).code, error.text or "")
            raise
        except ConnectionError:
            if call:
                call.fail(grpc.StatusCode.CANCELLED)
            raise

    def _serving(self, name: str | None) -> Verifier:
        verifier = require_loaded(self._loaded)
        if name not in (None, verifier.info.name):
            message = f"the model {name[:140]!r} is not served here, only {verifier.info.name!r}"
            raise RequestError(message, grpc.StatusCode.NOT_FOUND)
        return verifier

    def _describe(self, name: str | None) -> Json:
        info = self._serving(name).current_info()
        return {
            "id": info.name,
            "object": "model",
            "created": self._started,
            "owned_by": "draftwire",
            "max_model_len": info.max_context,
            "drafters": info.drafters,
        }

    async def _answer(self, request: web.Request, body_type: type[Body]) -> web.StreamResponse:
        is_chat = body_type is ChatBody
        with self._calls.answering(_route(request), request.headers, chat=is_chat) as call:
            request[CALL_ID] = call.id
            body = await self._parse(request, body_type, call)
            verifier = self._serving(body.model)
            asked = await asyncio.to_thread(body.requests, self._limits)
            reply = await _reply(call, verifier, body, asked)
            async with aclosing(verifier.generate(call, *asked)) as chunks:
                if body.stream:
                    usage = body.stream_options.include_usage
                    return await _stream(request, chunks, reply, usage=usage)
                whole = WholeBody(reply, self._limits.max_response_bytes)
                with call.noting_failure():  # or closing the chunks would count as cancelling
                    async for chunk in chunks:
                        await whole.add(chunk)
            return await whole.send(request)


async def _reply(call: Call, verifier: Verifier, body: Body, asked: list[Request]) -> Reply:
    about = call.id, verifier.info.name, asked[0]
    if not isinstance(body, CompletionBody):
        return ChatReply(*about)
    if not body.echo:
        return CompletionReply(*about)
    prompts: list[Any] = [each.prompt for each in asked]
    texts = [e if isinstance(e, str) else await verifier.preparer.detokenize(e) for e in prompts]
    return EchoReply(*about, texts, alone=body.max_tokens == 0)


def _route(request: web.Request) -> str:
    return f"{request.method} {request.path}"[:128]


async def _body(request: web.Request, seconds: float) -> bytes:
    try:
        async with asyncio.timeout(seconds):
            return await request.read()
    except TimeoutError:
        cause = f"the body did not come within {seconds:g} s (--idle-timeout)"
        raise web.HTTPRequestTimeout(text=cause) from None
    except web.RequestPayloadError as error:
        raise RequestError(f"the body cannot be read: {' '.join(str(error).split())}") from None
    except web.HTTPRequestEntityTooLarge as error:
        error.text = (
            f"the body must have at most {request.client_max_size} bytes (--max-request-bytes)"
        )
        raise


async def _name_request(request: web.Request, response: web.StreamResponse) -> None:
    if CALL_ID in request:
        response.headers[ID_HEADER] = request[CALL_ID]


def _long_json(value: object) -> str:
    """With logprobs it can be large, and `dumps` would hold every thread up meanwhile."""
    return "".join(json.JSONEncoder().iterencode(value))


async def _stream(
    request: web.Request, chunks: AsyncIterator[Chunk], reply: Reply, *, usage: bool
) -> web.StreamResponse:
    """Server-sent events. The headers wait for the first chunk, so a refusal gets its status."""
    chunk: Chunk | None = await anext(chunks)
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    response = web.StreamResponse(headers=headers)

    async def send(data: str) -> None:
        await response.write(f"data: {data}\n\n".encode())

    def events(chunk: Chunk) -> list[str]:
        parts = (each | {"usage": None} if usage else each for each in reply.parts(chunk))
        return [_long_json(e) if chunk.prompt_logprobs else json.dumps(e) for e in parts]

    with suppress(ConnectionError):  # the client has gone
        await response.prepare(request)
        try:
            while chunk:
                is_long = bool(chunk.prompt_logprobs)
                for event in await asyncio.to_thread(events, chunk) if is_long else events(chunk):
                    await send(event)
                chunk = await anext(chunks, None)
            if usage:
                await send(json.dumps(reply.last_part()))
        except RequestError as error:
            await send(json.dumps(refusal(error)[1]))
        await send("[DONE]")
    return response
