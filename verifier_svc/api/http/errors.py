"""Failures, in OpenAI's shape and with the words by which its clients know them."""

import re
from http import HTTPStatus

import grpc
from aiohttp import web
from aiohttp.typedefs import Handler

from draftwire.errors import PromptTooLongError, RequestError
from verifier_svc.api.http.bodies import Body
from verifier_svc.api.http.fields import FieldError
from verifier_svc.api.http.replies import Json

STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    grpc.StatusCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    grpc.StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    grpc.StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    grpc.StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
}
CODES = {HTTPStatus.UNAUTHORIZED: "invalid_api_key", HTTPStatus.NOT_FOUND: "model_not_found"}
FIELDS = {*Body.model_fields, "tools", "tool_choice", "chat_template_kwargs"}


@web.middleware
async def as_json_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        status, body = refusal(error)
    except web.HTTPError as error:
        status = error.status
        body = _error(status, f"{request.method} {request.path[:128]}: {error.text}")
    headers = {"WWW-Authenticate": "Bearer"} if status == HTTPStatus.UNAUTHORIZED else None
    return web.json_response(body, status=status, headers=headers)


def as_request_error(error: RequestError | web.HTTPError) -> RequestError:
    """For the log and the metrics, which go by gRPC's codes."""
    if isinstance(error, RequestError):
        return error
    codes: dict[int, grpc.StatusCode] = {
        HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
        HTTPStatus.REQUEST_TIMEOUT: grpc.StatusCode.CANCELLED,
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    }
    return RequestError(error.reason, codes.get(error.status, grpc.StatusCode.INVALID_ARGUMENT))


def refusal(error: RequestError) -> tuple[int, Json]:
    status = STATUSES.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR)
    message, code = str(error), CODES.get(status)
    # A refusal of one field starts with its name.
    first = re.split("[ :]", message)[0]
    param = first if isinstance(error, FieldError) or first in FIELDS else None
    if isinstance(error, PromptTooLongError):
        code = "context_length_exceeded"
    if status == HTTPStatus.UNAUTHORIZED:
        message = f"Incorrect API key provided: {message}"  # LiteLLM looks for these words
    return status, _error(status, message, param, code)


def _error(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < HTTPStatus.INTERNAL_SERVER_ERROR else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
