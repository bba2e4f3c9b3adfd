"""The routes on --http-port. It listens before the model has loaded."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from http import HTTPStatus

import grpc
from aiohttp import web
from aiohttp.typedefs import Handler

from draftwire.errors import RequestError
from draftwire.protocol.generation import Chunk, Completion
from draftwire.serving.secret import HEADER
from verifier_svc.api.http.bodies import Body, ChatBody, CompletionBody, FieldError
from verifier_svc.api.http.replies import ChatReply, CompletionReply, Json, Reply
from verifier_svc.api.verifier import Verifier, require_loaded
from verifier_svc.settings import VerifierSettings
from verifier_svc.telemetry.calls import ID_HEADER, Call, Calls

CALL_ID = web.RequestKey("call_id", str)
STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    grpc.StatusCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    grpc.StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    grpc.StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    grpc.StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
}
CODES = {HTTPStatus.UNAUTHORIZED: "invalid_api_key", HTTPStatus.NOT_FOUND: "model_not_found"}
OPEN_PATHS = ("/health", "/metrics")


class OpenAiApi:
    def __init__(
        self, loaded: asyncio.Future[Verifier], calls: Calls, settings: VerifierSettings
    ) -> None:
        self._loaded, self._calls, self._started = loaded, calls, int(time.time())
        self._limits, self._api_key = settings.limits, settings.access.api_key

    def application(self) -> web.Application:
        app = web.Application(
            middlewares=[_errors, self._guard], client_max_size=self._limits.max_request_bytes
        )
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._model)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/completions", self._complete)
        app.on_response_prepare.append(_name_request)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        key, code = self._api_key, grpc.StatusCode.UNAUTHENTICATED
        if (
            key
            and request.path not in OPEN_PATHS
            and not key.admits(request.headers.get(HEADER, ""))
        ):
            self._calls.count(code)
            raise RequestError(key.refusal, code)
        return await handler(request)

    async def _health(self, _: web.Request) -> web.Response:
        require_loaded(self._loaded).admission.require_open()
        return web.json_response({"status": "ok"})

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._describe(None)]})

    async def _model(self, request: web.Request) -> web.Response:
        return web.json_response(self._describe(request.match_info["name"]))

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, ChatBody, ChatReply)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, CompletionBody, CompletionReply)

    def _serving(self, name: str | None) -> Verifier:
        verifier = require_loaded(self._loaded)
        if name not in (None, verifier.info.name):
            message = f"the model {name!r} is not served here, only {verifier.info.name!r}"
            raise RequestError(message, grpc.StatusCode.NOT_FOUND)
        return verifier

    def _describe(self, name: str | None) -> Json:
        info = self._serving(name).info
        return {
            "id": info.name,
            "object": "model",
            "created": self._started,
            "owned_by": "draftwire",
            "max_model_len": info.max_context,
        }

    async def _answer(
        self, request: web.Request, body_type: type[Body], reply_type: type[Reply]
    ) -> web.StreamResponse:
        with self._calls.answering(request.headers, chat=body_type is ChatBody) as call:
            request[CALL_ID] = call.id
            body = await asyncio.to_thread(
                body_type.parse, await _read(request, call), self._limits
            )
            verifier = self._serving(body.model)
            asked = await asyncio.to_thread(body.requests, self._limits)
            logprobs = asked[0].logprobs is not None
            reply = reply_type(call.id, verifier.info.name, samples=body.n, logprobs=logprobs)
            async with aclosing(verifier.generate(call, *asked)) as chunks:
                if body.stream:
                    usage = body.stream_options.include_usage
                    return await _stream(request, chunks, reply, usage=usage)
                answers = Completion.join_all([chunk async for chunk in chunks])
            # With logprobs this can be large, and `dumps` would hold every thread up meanwhile.
            encode = json.JSONEncoder().iterencode
            text = await asyncio.to_thread(lambda: "".join(encode(reply.whole(answers))))
            return web.json_response(text=text)


async def _read(request: web.Request, call: Call) -> bytes:
    try:
        return await request.read()
    except web.RequestPayloadError as error:
        raise RequestError(f"the body cannot be read: {' '.join(str(error).split())}") from None
    except web.HTTPRequestEntityTooLarge as error:
        call.fail(grpc.StatusCode.RESOURCE_EXHAUSTED)
        error.text = (
            f"the body must have at most {request.client_max_size} bytes (--max-request-bytes)"
        )
        raise
    except ConnectionError:
        call.fail(grpc.StatusCode.CANCELLED)
        raise


async def _name_request(request: web.Request, response: web.StreamResponse) -> None:
    if CALL_ID in request:
        response.headers[ID_HEADER] = request[CALL_ID]


async def _stream(
    request: web.Request, chunks: AsyncIterator[Chunk], reply: Reply, *, usage: bool
) -> web.StreamResponse:
    """Server-sent events. The headers wait for the first chunk, so a refusal gets its status."""
    chunk: Chunk | None = await anext(chunks)
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    response = web.StreamResponse(headers=headers)

    async def send(data: str) -> None:
        await response.write(f"data: {data}\n\n".encode())

    with suppress(ConnectionError):  # the client has gone
        await response.prepare(request)
        try:
            while chunk:
                for part in reply.parts(chunk):
                    await send(json.dumps(part | {"usage": None} if usage else part))
                chunk = await anext(chunks, None)
            if usage:
                await send(json.dumps(reply.last_part()))
        except RequestError as error:
            await send(json.dumps(_refusal(error)[1]))
        await send("[DONE]")
    return response


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        status, body = _refusal(error)
    except web.HTTPError as error:
        status = error.status
        body = _error(status, f"{request.method} {request.path}: {error.text}")
    headers = {"WWW-Authenticate": "Bearer"} if status == HTTPStatus.UNAUTHORIZED else None
    return web.json_response(body, status=status, headers=headers)


def _refusal(error: RequestError) -> tuple[int, Json]:
    status = STATUSES.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR)
    # A refusal of one field starts with its name.
    first = re.split("[ :]", str(error))[0]
    is_field = isinstance(error, FieldError) or first in Body.model_fields
    return status, _error(status, str(error), first if is_field else None, CODES.get(status))


def _error(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < HTTPStatus.INTERNAL_SERVER_ERROR else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
