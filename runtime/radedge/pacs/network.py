"""Addresses, sockets, and what can go wrong with a peer."""

from __future__ import annotations

import errno
import ipaddress
import logging
import re
import socket
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from radedge.errors import RadedgeError, UsageError

if TYPE_CHECKING:
    from pynetdicom import AE
    from pynetdicom.association import Association

log = logging.getLogger(__name__)

NETWORK_SECONDS = 60  # Of silence, after which a peer is given up.
DUPLICATE = 0x0111  # Some archives' way to say that they have an object already.

_LARGEST_PDU = 64 << 20  # Far above what is asked for, as some senders ignore that.


class PacsError(RadedgeError):
    """A PACS did not do what it was asked. That is no input's fault."""


class UnreachableError(PacsError):
    """It is down, or will not talk."""


class DeniedError(PacsError):
    """Asking again would not help, and might lock an account."""


class Peer(NamedTuple):
    title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, option: str = "--to") -> Peer:
        match = re.fullmatch(r"(.+)@\[?([\w.:-]+?)\]?:(\d{1,5})", text, re.ASCII)
        if not match or not 0 < int(match[3]) < 65536:
            raise UsageError(
                f"{option}: {text!r} is no DICOM address. Give TITLE@HOST:PORT, such as PACS@10.0.0.5:104."
            )
        return cls(check_title(match[1], option), match[2], int(match[3]))

    def __str__(self) -> str:
        return f"{self.title}@{self.host}:{self.port}"


def check_title(title: str, option: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title.strip()):
        raise UsageError(
            f"{option}: {title!r} is no AE title. Give 1 to 16 ASCII characters, with no backslash."
        )
    return title.strip()


def hang_up(entity: AE) -> None:
    """Ends its associations at once. An orderly abort would wait for a peer that has stalled."""
    for association in entity.active_associations:
        if (link := association.dul.socket) and (connection := link.socket):
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)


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


def tune(association: Association) -> None:
    """Of an association whose connection has just opened."""
    link: Any = association.dul.socket
    # Or a peer that stalls in the middle of a PDU would hold it for ever.
    link.socket.settimeout(NETWORK_SECONDS)
    link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.recv = partial(_receive, link.socket)


def _receive(connection: socket.socket, count: int) -> bytearray:
    """pynetdicom would read 4 KiB at a time, and hold a whole PDU however long it claims to be."""
    if count > _LARGEST_PDU:
        log.warning("Hung up on a peer: its PDU is over the limit of %d MiB.", _LARGEST_PDU >> 20)
        raise OSError(errno.EMSGSIZE, "the PDU is too long")
    data, got = bytearray(count), 0
    while got < count:
        # Many peers hold back the rest of a message until its start is acknowledged, which can take 40 ms.
        if hasattr(socket, "TCP_QUICKACK"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        if not (more := connection.recv_into(memoryview(data)[got:])):
            return data[:got]
        got += more
    return data
