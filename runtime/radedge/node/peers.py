"""Who may call the node, whom it calls, and the TLS between them."""

from __future__ import annotations

import ipaddress
import re
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pynetdicom import AE

from radedge.errors import UsageError

NETWORK_SECONDS = 60  # Of silence, after which a peer is given up.


def check_title(title: str, option: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title.strip()):
        raise UsageError(
            f"{option}: {title!r} is no AE title. Give 1 to 16 ASCII characters, with no backslash."
        )
    return title.strip()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        raise UsageError(f"--host: {host!r} is no IP address. Give one of this machine's.") from None


class Destination(NamedTuple):
    title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Destination:
        match = re.fullmatch(r"(.+)@\[?([\w.:-]+?)\]?:(\d{1,5})", text, re.ASCII)
        if not match or not 0 < int(match[3]) < 65536:
            raise UsageError(
                f"--to: {text!r} is no destination. Give TITLE@HOST:PORT, such as PACS@10.0.0.5:104."
            )
        return cls(check_title(match[1], "--to"), match[2], int(match[3]))

    def __str__(self) -> str:
        return f"{self.title}@{self.host}:{self.port}"


class Caller(NamedTuple):
    """A title alone would allow anyone, since each caller chooses its own."""

    title: str | None
    network: ipaddress.IPv4Network | ipaddress.IPv6Network

    @classmethod
    def parse(cls, text: str) -> Caller:
        title, at, address = text.rpartition("@")
        try:
            network = ipaddress.ip_network(address)
        except ValueError:
            raise UsageError(
                f"--allow: {text!r} has no IP address. Give one such as PACS@10.0.0.5, or 10.0.1.0/24."
            ) from None
        return cls(check_title(title, "--allow") if at else None, network)

    def is_at(self, address: str) -> bool:
        found = ipaddress.ip_address(address)
        return (getattr(found, "ipv4_mapped", None) or found) in self.network


@dataclass(frozen=True)
class Tls:
    certificate: Path
    key: Path | None
    authority: Path | None
    """It must have signed every peer's certificate. With none, the system's certificate authorities verify
    the destination, and callers need no certificate."""

    def context(self, *, server: bool) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        try:
            context.load_cert_chain(self.certificate, self.key, password=b"")  # Never a prompt.
            if self.authority:
                context.load_verify_locations(self.authority)
                context.verify_mode = ssl.CERT_REQUIRED
            elif not server:
                context.load_default_certs()
        except OSError as error:
            files = ", ".join(map(str, filter(None, (self.certificate, self.key, self.authority))))
            raise UsageError(
                f"{files}: TLS cannot use them ({error.strerror}). Give PEM files with no password."
            ) from None
        return context


def hang_up(entity: AE) -> None:
    """Ends its associations at once. An orderly abort would wait for a peer that has stalled."""
    for association in entity.active_associations:
        if (link := association.dul.socket) and (connection := link.socket):
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
