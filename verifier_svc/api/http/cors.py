"""Lets web pages of some origins call the API from a browser."""

from collections.abc import Iterable
from http import HTTPStatus

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler


def allow_origins(app: web.Application, origins: Iterable[str], *, exposed: str) -> None:
    """Pages may read the header `exposed`. The API has no cookies, so they may send none."""
    named = {each.lower().removesuffix("/") for each in origins}

    def is_allowed(request: web.Request) -> bool:
        origin = request.headers.get(hdrs.ORIGIN)
        return origin is not None and not named.isdisjoint({origin.lower(), "*"})

    @web.middleware
    async def preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not (request.method == hdrs.METH_OPTIONS and is_allowed(request)):
            return await handler(request)
        asked = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
        headers = {
            hdrs.ACCESS_CONTROL_ALLOW_METHODS: "GET, POST",
            hdrs.ACCESS_CONTROL_ALLOW_HEADERS: asked,
            hdrs.ACCESS_CONTROL_MAX_AGE: "600",
        }
        return web.Response(status=HTTPStatus.NO_CONTENT, headers=headers)

    async def label(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add(hdrs.VARY, hdrs.ORIGIN)
        if is_allowed(request):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = request.headers[hdrs.ORIGIN]
            response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = exposed

    app.middlewares.insert(0, preflight)  # a browser sends no key with it
    app.on_response_prepare.append(label)
