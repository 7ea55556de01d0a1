"""A PACS by DICOM's own protocol (PS3.4, C.4): C-FIND, C-GET or C-MOVE, and C-STORE."""

from __future__ import annotations

import ipaddress
import os
import socket
import ssl
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pydicom import config, uid
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement
from pydicom.dataset import Dataset
from pynetdicom import build_context, build_role, evt
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext
from pynetdicom.status import STATUS_PENDING, code_to_category

from radedge.errors import UsageError
from radedge.pacs.base import CLASSES, MOST_MATCHES, UNIQUE, Keep, Level, Match, Pacs, Reply
from radedge.pacs.network import NETWORK_SECONDS, Caller, DeniedError, PacsError, Peer
from radedge.pacs.scp import (
    NOT_UNDERSTOOD,
    RECEIVED_SYNTAXES,
    STORED,
    Limits,
    StoreSCP,
    StreamingProvider,
    answer_store,
)
from radedge.pacs.scu import BROKE_OFF, PLAIN, SCU, ResponseProvider
from radedge.readers.dicom.header import number, word
from radedge.readers.dicom.tomosynthesis import LOSSY
from radedge.readers.faults import quiet

FIND, MOVE, GET = (uid.UID(f"1.2.840.10008.5.1.4.1.2.2.{number}") for number in (1, 2, 3))  # Study root.

_MOST_CONTEXTS = 127  # Beside C-GET's own.
_UNKNOWN_DESTINATION = 0xA801
_CUT = (0xFE00, 0xA700, 0xB000, 0xB001)  # How archives end a reply that has reached their limit.
_COMMON = *PLAIN, uid.JPEG2000Lossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.RLELossless
# Lossless goes first, so that a PACS which takes the first on offer makes nothing lossy.
_SYNTAXES = list(dict.fromkeys([*_COMMON, uid.JPEGBaseline8Bit, uid.JPEG2000, *sorted(RECEIVED_SYNTAXES)]))


class Listener(NamedTuple):
    """Where C-MOVE's images arrive. With no ``callers``, only the PACS's own address may send."""

    host: str
    port: int
    callers: Sequence[Caller]
    tls: ssl.SSLContext | None


class Dimse(Pacs):
    """It fetches by C-GET, or with a ``listener`` by C-MOVE."""

    particulars = "its address and title, and that it knows our --title"
    batch = 64

    def __init__(
        self, peer: Peer, patience: float, title: str, tls: ssl.SSLContext | None, listener: Listener | None
    ) -> None:
        super().__init__(str(peer), patience)
        self._peer, self._title, self._listener = peer, title, listener
        self._scu = SCU(title, peer, tls)
        self._finding = threading.Lock()
        self._open: dict[str, Association] = {}
        self._classes: set[str] = set()  # Those that the open association can get.
        self._scp: StoreSCP | None = None
        self._keep: Keep | None = None

    def find(self, level: Level, keys: Match, expected: int | None = None) -> Reply:
        found: dict[str, Match] = {}
        cut, failure = False, 0
        with self._finding, quiet:
            association = self._association(FIND)
            for status, match in self._replies(
                partial(association.send_c_find, _identifier(level, keys), FIND)
            ):
                if match is not None:
                    own = {name: _text(match, name) for name in keys}
                    found[own[UNIQUE[level]]] = own
                else:  # The last status, or a match that could not be decoded.
                    cut |= bool(status)
                if len(found) >= MOST_MATCHES:
                    association.abort()
                    return Reply(list(found.values()), True)
                failure = 0 if found and status in _CUT else status
        if failure:
            raise PacsError(f"{self.address} answered {failure:04X} to a query")
        return Reply(list(found.values()), cut)

    def fetch(
        self,
        study: str,
        series: str,
        uids: Sequence[str],
        classes: Collection[str],
        limits: Limits,
        keep: Keep,
    ) -> None:
        keys = {"StudyInstanceUID": study, "SeriesInstanceUID": series}
        keys |= {"SOPInstanceUID": "\\".join(uids)} if uids else {}
        identifier, self._keep = _identifier("IMAGE" if uids else "SERIES", keys), keep
        provider = partial(_RetrievalProvider, limits=limits)
        try:
            if self._listener:
                self._scp = self._scp or self._listen(self._listener, limits)
                send = partial(self._association(MOVE, provider).send_c_move, identifier, self._title, MOVE)
            else:
                send = partial(self._getter(set(classes), provider).send_c_get, identifier, GET)
            *_, (status, _) = self._replies(send)
        finally:
            self._keep = None
        if status == _UNKNOWN_DESTINATION:
            raise DeniedError(f"{self.address} does not know {self._title}. Register that --title there")
        if status:
            limits.check(0)
            hint = ", and may not reach --listen" * bool(self._listener)
            raise PacsError(f"{self.address} answered {status:04X} to a retrieval{hint}")

    def store(self, files: Mapping[Path, uid.UID]) -> Iterator[tuple[Path, str | None]]:
        for file, refusal in self._scu.store(files, set(files.values())):
            if refusal == BROKE_OFF:
                raise PacsError(f"{self.address} {BROKE_OFF}")
            yield file, refusal

    def check(self) -> None:
        self._scu.associate([build_context(each, PLAIN) for each in (FIND, *CLASSES.values())]).release()

    def close(self) -> None:
        super().close()
        if not (self._gone or self._keep or self._finding.locked()):  # Or the PACS would log a fault.
            for association in list(self._open.values()):
                association.release()
        self._scu.close()
        if self._scp:
            self._scp.close()

    def _association(
        self,
        model: uid.UID,
        provider: Callable[[Association], Any] = ResponseProvider,
        storage: Iterable[PresentationContext] = (),
    ) -> Association:
        """One is kept open for each service."""
        if (association := self._open.get(model)) and association.is_established:
            return association
        contexts = list(storage)
        roles = [build_role(each, scp_role=True) for each in {str(one.abstract_syntax) for one in contexts}]
        association = self._scu.associate([build_context(model, PLAIN), *contexts], provider, roles)
        if model not in {each.abstract_syntax for each in association.accepted_contexts}:
            association.release()
            service = {FIND: "C-FIND", MOVE: "C-MOVE", GET: "C-GET. Add --listen, to use C-MOVE"}[model]
            raise DeniedError(f"{self.address} does not offer {self._title} {service}")
        association.bind(evt.EVT_C_STORE, answer_store, [self._receive])
        if isinstance(receiving := association.dimse, StreamingProvider):
            association.bind(evt.EVT_CONN_CLOSE, lambda event: receiving.discard())
        self._open[model] = association
        return association

    def _getter(self, classes: set[str], provider: Callable[[Association], Any]) -> Association:
        if not classes <= self._classes:
            if association := self._open.pop(GET, None):
                association.release()
            both = classes | self._classes
            self._classes = both if len(both) * len(_SYNTAXES) <= _MOST_CONTEXTS else classes
        return self._association(GET, provider, _storage_contexts(self._classes))

    def _listen(self, listener: Listener, limits: Limits) -> StoreSCP:
        try:
            own = {str(each[4][0]) for each in socket.getaddrinfo(self._peer.host, None)}
            callers = listener.callers or [Caller(None, ipaddress.ip_network(each)) for each in own]
            scp = StoreSCP(self._title, callers, self._receive, limits)
            scp.open(listener.host, listener.port, listener.tls)
        except (UsageError, socket.gaierror) as error:
            raise DeniedError(f"--listen {error}".rstrip(".")) from None
        return scp

    def _receive(self, file: Path, claimed: str) -> tuple[int, str]:
        """Success would tell a PACS that an image which was not asked for is safe here."""
        if not ((keep := self._keep) and keep(file, claimed)):
            return NOT_UNDERSTOOD, "it was not asked for"
        return STORED, ""

    def _replies(self, send: Callable[[], Iterable[tuple[Dataset, Any]]]) -> Iterator[tuple[int, Any]]:
        with suppress(RuntimeError):  # The association has ended.
            for status, identifier in send():
                if "Status" not in status:
                    break
                is_pending = code_to_category(status.Status) == STATUS_PENDING
                yield status.Status, identifier if is_pending else None
            else:
                return
        raise PacsError(f"{self.address} {BROKE_OFF}")


class _RetrievalProvider(StreamingProvider, ResponseProvider):
    def get_msg(self, block: bool = False) -> Any:
        """A large image may take any time, as long as it keeps arriving."""
        while block:
            start, arrived = time.monotonic(), _bytes_in(self.limits.folder)
            context, message = super().get_msg(block)
            if (
                message
                or time.monotonic() < start + NETWORK_SECONDS
                or _bytes_in(self.limits.folder) == arrived
            ):
                return context, message
        return None, None


def _bytes_in(folder: Path) -> int:
    with suppress(OSError), os.scandir(folder) as entries:
        return sum(each.stat().st_size for each in entries)
    return -1


def _storage_contexts(classes: Collection[str]) -> Iterator[PresentationContext]:
    """One for each syntax, so that an image can come as it is stored. If room is short, the rarest share."""
    room = _MOST_CONTEXTS // len(classes) - 1
    offers = [[each] for each in _SYNTAXES[:room]] + [sorted(_SYNTAXES[room:], key=LOSSY.__contains__)]
    return (build_context(each, list(offer)) for each in sorted(classes) for offer in offers if offer)


def _text(match: Dataset, keyword: str) -> str:
    return f"{number(match, keyword) or 0:.0f}" if dictionary_VR(keyword) == "IS" else word(match, keyword)


def _identifier(level: Level, keys: Match) -> Dataset:
    identifier = Dataset()
    identifier.QueryRetrieveLevel = level
    for name, value in keys.items():
        identifier.add(DataElement(name, dictionary_VR(name), value or None, validation_mode=config.IGNORE))
    return identifier
