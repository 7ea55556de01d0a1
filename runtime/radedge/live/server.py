"""The page and its requests over HTTP, and who may make them.

Any web page in the cart's browser can send requests to 127.0.0.1, so even those are checked.
"""

from __future__ import annotations

import errno
import hmac
import ipaddress
import json
import re
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from socketserver import ThreadingTCPServer
from typing import Any

from radedge.errors import UsageError
from radedge.live.viewers import GoneError, Viewers

TOKEN = "RADEDGE_TOKEN"  # Not an option, which `ps` would show to every user.
_MAKE_ONE = f"Set {TOKEN} to the output of: python3 -c 'import secrets; print(secrets.token_urlsafe())'"
CONNECTIONS, BODY = 32, 1024

_ASSETS = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "Cache-Control": "no-store",  # No scan may reach the browser's disk.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.token is not None and not re.fullmatch(r"[\w-]{16,}", self.token, re.ASCII):
            raise UsageError(f"{TOKEN} is not 16 or more letters, digits, - and _. {_MAKE_ONE}")
        if not (self.token or _is_loopback(self.host)):
            raise UsageError(
                f"--host {self.host}: other machines could watch, so it needs a token. {_MAKE_ONE}"
            )

    def knows(self, host: str | None) -> bool:
        """Whether a Host header means us. DNS rebinding points a stranger's name here."""
        if not (found := re.fullmatch(r"(?:\[([\da-f:.]+)\]|([\w.-]+))(?::\d+)?", (host or "").lower())):
            return False
        name = found[1] or found[2]  # On any port, for a tunnel's sake.
        if _is_loopback(self.host) or _is_loopback(name):
            return _is_loopback(name)
        own = socket.gethostname().lower()
        return bool(_address(name)) or name in (self.host.lower(), own, f"{own}.local")

    def admits(self, authorization: str | None) -> bool:
        given = (authorization or "").encode(errors="replace")
        return not self.token or hmac.compare_digest(given, f"Bearer {self.token}".encode())


# Not HTTPServer, which asks DNS for its own name and can wait long on a cart with no network.
class Server(ThreadingTCPServer):
    """It listens at once, so that a busy port is found before the model loads."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = CONNECTIONS
    viewers: Viewers

    def __init__(self, access: Access, port: int) -> None:
        self.access = access
        self._room = threading.Semaphore(CONNECTIONS)
        self.address_family = socket.AF_INET6 if ":" in access.host else socket.AF_INET
        try:
            super().__init__((access.host, port), _Handler)
        except OSError as error:
            busy = error.errno in (errno.EADDRINUSE, errno.EACCES)
            remedy = "Choose another --port." if busy else "Give one of this machine's addresses with --host."
            raise UsageError(
                f"Cannot listen on {access.host}, port {port}: {error.strerror}. {remedy}"
            ) from None

    @property
    def url(self) -> str:
        host = socket.gethostname() if self.access.host in ("0.0.0.0", "::") else self.access.host
        return f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}/"

    @contextmanager
    def serving(self, viewers: Viewers) -> Iterator[None]:
        self.viewers = viewers
        threading.Thread(target=self.serve_forever, args=[0.1], name="radedge-http", daemon=True).start()
        try:
            yield
        finally:
            self.shutdown()
            viewers.finish()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        finally:
            self._room.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # A browser may leave at any time.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 10

    def do_GET(self) -> None:
        """The page itself holds nothing private, so it needs no token."""
        if not self._is_ours():
            return
        if self.path not in _ASSETS:
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")
            return
        name, kind = _ASSETS[self.path]
        self._send(HTTPStatus.OK, kind, files("radedge.live").joinpath(name).read_bytes())

    def do_POST(self) -> None:
        """Even for a frame, since a browser then always says where the request comes from."""
        if not self._is_ours():
            return
        viewers, length = self.server.viewers, self.headers.get("Content-Length", "")
        action = {
            "/next": viewers.next,
            "/freeze": viewers.freeze,
            "/save": viewers.save,
            "/screen": viewers.screen,
        }.get(self.path)
        if not (length.isdecimal() and len(length) < 9 and int(length) <= BODY):
            self._refuse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"Give a Content-Length of at most {BODY}.")
            return
        arguments = _arguments(self.rfile.read(int(length)))
        if not self.server.access.admits(self.headers["Authorization"]):
            self._refuse(
                HTTPStatus.UNAUTHORIZED, "Open this page with #token= and the token after its address."
            )
        elif not action:
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such request.")
        elif not arguments or self.headers.get_content_type() != "application/json":
            self._refuse(HTTPStatus.BAD_REQUEST, "Send a JSON object with the strings tab and id.")
        else:
            try:
                message = action(*arguments)
            except GoneError as error:
                self._refuse(HTTPStatus.GONE, str(error))
            except OSError as error:
                self._refuse(HTTPStatus.INSUFFICIENT_STORAGE, f"{error.strerror}. Check the output folder.")
            else:
                self._send(HTTPStatus.OK, "application/json", json.dumps(message).encode())

    def log_message(self, format: str, *args: Any) -> None:
        """There are thirty requests a second."""

    def version_string(self) -> str:
        return "radedge"

    def _is_ours(self) -> bool:
        host = self.headers["Host"]
        if not self.server.access.knows(host):
            self._refuse(HTTPStatus.FORBIDDEN, "This is not the server's name. Open it by its IP address.")
        elif self.headers["Origin"] not in (None, f"http://{host}", f"https://{host}"):
            self._refuse(HTTPStatus.FORBIDDEN, "Other sites may not use this server.")
        else:
            return True
        return False

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        self.close_connection = True  # Its body may be unread.
        self._send(status, "application/json", json.dumps({"error": reason}).encode())

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(status)
        own = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (
            _HEADERS | own | ({"Connection": "close"} if self.close_connection else {})
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def _arguments(body: bytes) -> tuple[str, str] | None:
    try:
        request = json.loads(body)
        tab, id = request["tab"], request["id"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return (tab, id) if isinstance(tab, str) and isinstance(id, str) else None


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    return name == "localhost" or bool((address := _address(name)) and address.is_loopback)
