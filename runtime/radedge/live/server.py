"""The page and its requests over HTTP."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from importlib.resources import files

from aiohttp import web

from radedge.live.viewers import GoneError, Message, Viewers
from radedge.web import Access, HttpError, HttpServer, guard, read

CONNECTIONS, BODY = 32, 1024

_ASSETS = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}


class Server(HttpServer):
    def __init__(self, access: Access, port: int) -> None:
        super().__init__(access, port, CONNECTIONS)

    @contextmanager
    def serving(self, viewers: Viewers) -> Iterator[None]:
        remedy = "Open this page with #token= and the token after its address."
        app = web.Application(middlewares=[guard(self.access, _ASSETS, remedy)])
        app.add_routes(web.get(path, _asset) for path in _ASSETS)
        # POST even for a frame, since a browser then always says where the request comes from.
        actions = (viewers.next, viewers.freeze, viewers.save, viewers.screen)
        app.add_routes(web.post(f"/{action.__name__}", partial(_act, action)) for action in actions)
        try:
            with self.running(app, idle=10, grace=0.1):
                yield
        finally:
            viewers.finish()


async def _asset(request: web.Request) -> web.Response:
    name, kind = _ASSETS[request.path]
    return web.Response(text=files("radedge.live").joinpath(name).read_text("utf-8"), content_type=kind)


async def _act(action: Callable[[str, str], Message], request: web.Request) -> web.Response:
    arguments = _arguments(await read(request, BODY))
    if not arguments or request.content_type != "application/json":
        raise HttpError(HTTPStatus.BAD_REQUEST, "Send a JSON object with the strings tab and id.")
    try:
        return web.json_response(await asyncio.to_thread(action, *arguments))
    except GoneError as error:
        raise HttpError(HTTPStatus.GONE, str(error)) from None
    except OSError as error:
        reason = f"{error.strerror}. Check the output folder."
        raise HttpError(HTTPStatus.INSUFFICIENT_STORAGE, reason) from None


def _arguments(body: bytes) -> tuple[str, str] | None:
    try:
        request = json.loads(body)
        tab, id = request["tab"], request["id"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return (tab, id) if isinstance(tab, str) and isinstance(id, str) else None
