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

from radedge.core.geometry import Box
from radedge.errors import InputError, UsageError
from radedge.live.messages import Message
from radedge.live.viewers import GoneError, Request, Viewers
from radedge.web import Access, HttpError, HttpServer, guard, read

CONNECTIONS, BODY = 32, 1024

_ASSETS = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("page", "panel", "picture", "picker")},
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
        actions = (viewers.next, viewers.freeze, viewers.save, viewers.screen, viewers.area)
        app.add_routes(web.post(f"/{action.__name__}", partial(_act, action)) for action in actions)
        try:
            with self.running(app, idle=10, grace=0.1):
                yield
        finally:
            viewers.finish()


async def _asset(request: web.Request) -> web.Response:
    name, kind = _ASSETS[request.path]
    return web.Response(text=files("radedge.live").joinpath(name).read_text("utf-8"), content_type=kind)


async def _act(action: Callable[[Request], Message], request: web.Request) -> web.Response:
    asked = _parse(await read(request, BODY))
    if not asked or request.content_type != "application/json":
        raise HttpError(HTTPStatus.BAD_REQUEST, "Send a JSON object with the strings tab and id.")
    try:
        return web.json_response(await asyncio.to_thread(action, asked))
    except GoneError as error:
        raise HttpError(HTTPStatus.GONE, str(error)) from None
    except (InputError, UsageError) as error:
        raise HttpError(HTTPStatus.UNPROCESSABLE_ENTITY, str(error)) from None
    except OSError as error:
        reason = f"{error.strerror}. Check the output folder."
        raise HttpError(HTTPStatus.INSUFFICIENT_STORAGE, reason) from None


def _parse(body: bytes) -> Request | None:
    try:
        fields = json.loads(body)
        tab, id, box, room = fields["tab"], fields["id"], fields.get("box"), fields.get("room")
        numbers = [*(box or ()), *(room or ())]
        if isinstance(tab, str) and isinstance(id, str) and all(type(each) is int for each in numbers):
            width, height = room or Request._field_defaults["room"]
            return Request(tab, id, Box(*box) if box else None, (max(width, 1), max(height, 1)))
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    return None
