"""The routes on the drafter's --http-port."""

from collections.abc import Callable
from http import HTTPStatus

from aiohttp import web


def application(is_loaded: Callable[[], bool]) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        if is_loaded():
            return web.json_response({"status": "ok"})
        return web.json_response({"status": "loading"}, status=HTTPStatus.SERVICE_UNAVAILABLE)

    app = web.Application()
    app.router.add_get("/health", health)
    return app
