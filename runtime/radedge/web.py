"""The HTTP server under `live` and `api`, and who may use it.

Any web page in the cart's browser can send requests to 127.0.0.1, so even those are checked.
"""

from __future__ import annotations

import asyncio
import errno
import hmac
import ipaddress
import logging
import os
import re
import socket
import ssl
import sys
import threading
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from http import HTTPStatus
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from radedge.errors import UsageError

log = logging.getLogger(__name__)

TOKEN = "RADEDGE_TOKEN"  # Not an option, which `ps` would show to every user.
_MAKE_ONE = f"Set {TOKEN} to the output of: python3 -c 'import secrets; print(secrets.token_urlsafe())'"
_HEADERS = {
    "Cache-Control": "no-store",  # No scan may reach the browser's disk.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Server": "radedge",
    "X-Content-Type-Options": "nosniff",
}
_STALLED = 30  # Seconds after which a client that has stopped sending or reading is dropped.
_READ = 1 << 20  # Bytes. A 640×480 RGB frame then arrives in one piece.

# aiohttp's own messages quote a malformed request, which may hold a name or the token.
_SILENT = logging.Logger("aiohttp", logging.CRITICAL + 1)

T = TypeVar("T")
S = TypeVar("S", bound="HttpServer")


class HttpError(Exception):
    """A handler raises it to answer with ``{"error": reason}``."""

    def __init__(self, status: HTTPStatus, reason: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(reason)
        self.status, self.headers = status, headers

    def response(self) -> web.Response:
        return web.json_response({"error": str(self)}, status=self.status, headers=self.headers)


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    token: str | None = field(default=None, repr=False)
    names: tuple[str, ...] = ()
    """Further names by which clients reach this machine, such as that in its certificate."""

    def __post_init__(self) -> None:
        if self.token is not None and not re.fullmatch(r"[\w-]{16,}", self.token, re.ASCII):
            raise UsageError(f"{TOKEN} is not 16 or more letters, digits, - and _. {_MAKE_ONE}")
        if not (self.token or is_loopback(self.host)):
            raise UsageError(
                f"--host {self.host}: other machines could connect, so it needs a token. {_MAKE_ONE}"
            )
        if self.names and not self.token:
            raise UsageError(f"--name lets in what a proxy passes on, so it needs a token. {_MAKE_ONE}")

    def knows(self, host: str | None) -> bool:
        """Whether a Host header means us. DNS rebinding points a stranger's name here."""
        if not (found := re.fullmatch(r"(?:\[([\da-f:.]+)\]|([\w.-]+))(?::\d+)?", (host or "").lower())):
            return False
        name = found[1] or found[2]  # On any port, for a tunnel's sake.
        if is_loopback(name) or name in map(str.lower, self.names):
            return True
        if is_loopback(self.host):
            return False
        own = socket.gethostname().lower()
        return bool(_address(name)) or name in (self.host.lower(), own, f"{own}.local")

    def admits(self, authorization: str | None) -> bool:
        given = (authorization or "").encode(errors="replace")
        return not self.token or hmac.compare_digest(given, f"Bearer {self.token}".encode())


def guard(access: Access, public: Collection[str], token_remedy: str) -> Middleware:
    """Checks each request's Host, Origin and token, and gives every error as JSON.

    The paths in ``public`` hold nothing private, so they need no token.
    """

    def check(request: web.Request) -> None:
        host = request.headers.get("Host")
        if not access.knows(host):
            raise HttpError(HTTPStatus.FORBIDDEN, "This is not the server's name. Open it by its IP address.")
        if request.headers.get("Origin") not in (None, f"http://{host}", f"https://{host}"):
            raise HttpError(HTTPStatus.FORBIDDEN, "Other sites may not use this server.")
        if not (access.admits(request.headers.get("Authorization")) or request.path in public):
            reason = "The token is wrong. " * ("Authorization" in request.headers) + token_remedy
            raise HttpError(HTTPStatus.UNAUTHORIZED, reason, {"WWW-Authenticate": "Bearer"})

    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            check(request)
            return await handler(request)
        except HttpError as error:
            return error.response()
        except web.HTTPNotFound:
            return HttpError(HTTPStatus.NOT_FOUND, "There is no such page.").response()
        except web.HTTPMethodNotAllowed as error:
            allowed = error.headers["Allow"]
            return HttpError(HTTPStatus.METHOD_NOT_ALLOWED, f"Use {allowed}.", {"Allow": allowed}).response()
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
            return HttpError(HTTPStatus.BAD_REQUEST, "The body is cut short or wrongly encoded.").response()
        except Exception as error:
            # Its message may quote the request, so only its type and place are told.
            place = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            log.error("A request failed with %s. Please report this:\n%s", type(error).__name__, place)
            return HttpError(HTTPStatus.INTERNAL_SERVER_ERROR, "The server failed. See its log.").response()

    return guarded


async def watched(request: web.Request, read: Callable[[], Awaitable[T]], limit: int, remedy: str = "") -> T:
    """One read from a request's body. The limit holds for a chunked or compressed one too."""
    if (request.content_length or 0) <= limit:
        if request.transport is None:
            raise ConnectionResetError
        # asyncio reads 256 KiB at a time, and has no option for it.
        request.transport.max_size = _READ  # type: ignore[attr-defined]
        watchdog = asyncio.get_running_loop().call_later(_STALLED, request.transport.abort)
        try:
            found = await read()
        finally:
            watchdog.cancel()
        if request.content.total_bytes <= limit:
            return found
    reason = f"The body is over {limit:,} bytes. {remedy}"
    raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason.strip())


async def pieces(request: web.Request, limit: int, remedy: str = "") -> AsyncIterator[bytes]:
    """A request's body as it comes."""
    while not request.content.at_eof():
        yield await watched(request, request.content.readany, limit, remedy)


async def read(request: web.Request, limit: int) -> bytes:
    return b"".join([piece async for piece in pieces(request, limit)])


class _Listener(socket.socket):
    """Closes connections beyond ``room`` at once. Those in a TLS handshake count too."""

    room: int
    _open: tuple[socket.socket, ...] = ()

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        self._open = tuple(each for each in self._open if each.fileno() >= 0)
        if len(self._open) >= self.room:
            connection.close()
            raise ConnectionAbortedError
        if sys.platform == "linux":
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED * 1000)
        self._open += (connection,)
        return connection, address


class HttpServer:
    """It listens at once, so that a busy port is found before a model loads."""

    def __init__(
        self, access: Access, port: int, connections: int, tls: ssl.SSLContext | None = None
    ) -> None:
        self.access, self._tls = access, tls
        family = socket.AF_INET6 if ":" in access.host else socket.AF_INET
        try:
            bound = socket.create_server((access.host, port), family=family)
        except OSError as error:
            busy = error.errno in (errno.EADDRINUSE, errno.EACCES)
            remedy = "Choose another --port." if busy else "Give one of this machine's addresses with --host."
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "it is not known"
            raise UsageError(f"Cannot listen on {access.host}, port {port}: {cause}. {remedy}") from None
        self._listener = _Listener(fileno=bound.detach())
        self._listener.room = connections
        self.server_address: tuple[str, int] = self._listener.getsockname()[:2]

    def __enter__(self: S) -> S:
        return self

    def __exit__(self, *exception: object) -> None:
        self._listener.close()

    @property
    def url(self) -> str:
        host = socket.gethostname() if self.access.host in ("0.0.0.0", "::") else self.access.host
        host = f"[{host}]" if ":" in host else host
        return f"{'https' if self._tls else 'http'}://{host}:{self.server_address[1]}/"

    @contextmanager
    def running(self, app: web.Application, idle: float, grace: float) -> Iterator[None]:
        """Serves on a thread of its own.

        A connection is closed after ``idle`` seconds with no request. At the end, requests that are under
        way get ``grace`` seconds.
        """
        app.on_response_prepare.append(_add_headers)
        loop = asyncio.new_event_loop()
        # Each connection may wait in asyncio.to_thread.
        loop.set_default_executor(ThreadPoolExecutor(self._listener.room, "radedge-request"))
        runner = web.AppRunner(
            app,
            access_log=None,
            logger=_SILENT,
            keepalive_timeout=idle,
            shutdown_timeout=grace,
            handler_cancellation=True,
            read_bufsize=_READ,
        )

        async def start() -> None:
            await runner.setup()
            await web.SockSite(runner, self._listener, ssl_context=self._tls).start()

        thread = threading.Thread(target=loop.run_forever, name="radedge-http", daemon=True)
        thread.start()
        try:
            asyncio.run_coroutine_threadsafe(start(), loop).result()
            yield
        finally:
            with suppress(KeyboardInterrupt):  # A second Ctrl-C does not wait.
                asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


@lru_cache(maxsize=64)
def is_loopback(name: str) -> bool:
    return name == "localhost" or bool((address := _address(name)) and address.is_loopback)
