"""Who may see the scan. Any web page in the cart's browser can send requests to 127.0.0.1."""

from __future__ import annotations

import hmac
import ipaddress
import re
import socket
from dataclasses import dataclass, field

from radedge.errors import UsageError

TOKEN = "RADEDGE_TOKEN"  # Not an option, which `ps` would show to every user.
_MAKE_ONE = f"Set {TOKEN} to the output of: python3 -c 'import secrets; print(secrets.token_urlsafe())'"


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


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    return name == "localhost" or bool((address := _address(name)) and address.is_loopback)
