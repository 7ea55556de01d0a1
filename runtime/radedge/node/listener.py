"""The storage and verification SCP: who is let in, and what each instance is answered."""

from __future__ import annotations

import errno
import logging
import socket
import ssl
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from pydicom import uid
from pydicom.dataset import Dataset
from pynetdicom import AE, build_context, evt, register_uid
from pynetdicom.service_class import StorageServiceClass
from pynetdicom.sop_class import Verification, uid_to_service_class  # type: ignore[attr-defined]
from pynetdicom.transport import ThreadedAssociationServer

from radedge.errors import InputError, UsageError, WrongKindError
from radedge.node.instances import COMMANDS, Instance, kind_of
from radedge.node.peers import NETWORK_SECONDS, Caller
from radedge.node.spool import Spool
from radedge.node.transfer import Room, StreamingProvider, Transfer
from radedge.readers.dicom.stored import SYNTAXES
from radedge.readers.dicom.tomosynthesis import LOSSY

log = logging.getLogger(__name__)

# PS3.4, B.2.3. Senders try again after A7xx, and not after the others.
STORED, NO_ROOM, NOT_UNDERSTOOD, TOO_LARGE, UID_TAKEN = 0x0000, 0xA700, 0xC000, 0xC001, 0xC002

# Deflate is left out: a small transfer could inflate past every limit, and any sender can do without it.
_SYNTAXES = SYNTAXES - {uid.DeflatedExplicitVRLittleEndian}
_PDU_BYTES = 1 << 20
_ASSOCIATIONS = 16

register_uid("1.2.840.10008.5.1.4.1.1.6", "RetiredUltrasoundImageStorage", StorageServiceClass)
register_uid("1.2.840.10008.5.1.4.1.1.3", "RetiredUltrasoundMultiFrameImageStorage", StorageServiceClass)


class Listener:
    """With no ``callers``, anyone who reaches the address may call. ``commands`` are those with a bundle."""

    def __init__(
        self, title: str, callers: Sequence[Caller], commands: Collection[str], spool: Spool, room: Room
    ) -> None:
        self._callers, self._commands, self._spool, self._room = callers, commands, spool, room
        self._entity = AE(title)
        self._entity.add_supported_context(Verification)
        self._entity.require_called_aet, self._entity.network_timeout = True, NETWORK_SECONDS
        self._entity.maximum_pdu_size, self._entity.maximum_associations = _PDU_BYTES, _ASSOCIATIONS
        self._server: _Server | None = None

    def open(self, host: str, port: int, tls: ssl.SSLContext | None) -> int:
        """Gives the port, which the system chooses for 0."""
        handlers: list[Any] = [
            (evt.EVT_CONN_OPEN, self._connected),
            (evt.EVT_REQUESTED, self._requested),
            (evt.EVT_REJECTED, self._rejected),
            (evt.EVT_C_STORE, self._store),
            (evt.EVT_CONN_CLOSE, lambda event: event.assoc.dimse.discard()),
        ]
        try:
            server = self._entity.make_server((host, port), evt_handlers=handlers, server_class=_Server)
        except OSError as error:
            raise UsageError(
                f"{host}:{port}: cannot listen there ({error.strerror}). Change --host or --port."
            ) from None
        assert isinstance(server, _Server)
        server.callers, server.tls, self._server = self._callers, tls, server
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        return int(server.server_address[1])

    def close(self) -> None:
        if self._server:
            self._server.shutdown()
        hang_up(self._entity)

    def _connected(self, event: evt.Event) -> None:
        event.assoc.dimse = StreamingProvider(event.assoc, self._room)

    def _requested(self, event: evt.Event) -> None:
        request, address = event.assoc.requestor.primitive, event.assoc.requestor.address
        assert request
        title = request.calling_ae_title.strip()
        if self._callers and not any(c.is_at(address) and c.title in (None, title) for c in self._callers):
            log.warning("Refused %r at %s: that title is not in --allow.", title, address)
            event.assoc.acse.send_reject(1, 1, 3)  # Permanently: the calling title is not recognised.
            event.assoc.kill()
            return
        # Every storage class is taken, or a PACS that forwards whole studies would stop at the first other.
        offers: dict[Any, list[str]] = {}
        for context in request.presentation_context_definition_list:
            sop_class = context.abstract_syntax
            if sop_class == Verification or uid_to_service_class(str(sop_class)) is StorageServiceClass:
                offers.setdefault(sop_class, []).extend(
                    filter(_SYNTAXES.__contains__, context.transfer_syntax)
                )
        # In the sender's order, which spares it converting; but nothing is made lossy for our sake.
        event.assoc.acceptor.supported_contexts = [
            build_context(sop_class, sorted(dict.fromkeys(syntaxes), key=LOSSY.__contains__))
            for sop_class, syntaxes in offers.items()
            if syntaxes
        ]

    def _rejected(self, event: evt.Event) -> None:
        request, answer = event.assoc.requestor.primitive, event.assoc.acceptor.primitive
        assert request
        assert answer
        log.warning(
            "Refused %r, which called %r: %s.",
            request.calling_ae_title,
            request.called_ae_title,
            answer.reason_str,
        )

    def _store(self, event: evt.Event) -> Dataset:
        transfer: Any = getattr(event.request, "DataSet", None)
        caller = event.assoc.requestor.ae_title
        try:
            status, outcome = self._receive(transfer)
        except WrongKindError as error:
            status, outcome = STORED, f"ignored {str(error).partition(': ')[2]}"
        except InputError as error:
            status, outcome = NOT_UNDERSTOOD, str(error).partition(": ")[2]
        except OSError as error:
            status, outcome = TOO_LARGE if error.errno == errno.EFBIG else NO_ROOM, str(error.strerror)
        finally:
            transfer.discard()
        answer = Dataset()
        answer.Status = status
        if status == STORED:
            log.info("From %s: %s", caller, outcome)
        else:
            log.warning("From %s: refused an instance with %04X: %s", caller, status, outcome)
            answer.ErrorComment = outcome[:64]
        return answer

    def _receive(self, transfer: Transfer) -> tuple[int, str]:
        if (file := transfer.finish()) is None:
            return NOT_UNDERSTOOD, "it has no data set"
        instance = Instance.read(file)
        if (command := COMMANDS[kind_of(instance.job)]) not in self._commands:
            return STORED, f"ignored {instance.uid}, as the node has no bundle for `radedge {command}`"
        verdict = self._spool.admit(file, instance)
        if verdict == "different":
            return UID_TAKEN, f"another image, or another encoding, came first with the UID {instance.uid}"
        if verdict == "same":
            return STORED, f"ignored {instance.uid}, which came before"
        return STORED, f"received {instance.uid} as {instance.job}"


class _Server(ThreadedAssociationServer):
    """Turns strangers away unread, and lets no slow handshake hold up other callers."""

    daemon_threads = True
    callers: Sequence[Caller] = ()
    tls: ssl.SSLContext | None = None

    def verify_request(self, request: Any, client_address: Any) -> bool:
        if self.callers and not any(caller.is_at(client_address[0]) for caller in self.callers):
            log.warning("Refused a call from %s: that address is not in --allow.", client_address[0])
            return False
        return True

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        request.settimeout(NETWORK_SECONDS)  # Or half a PDU would hold its association for ever.
        try:
            request = self.tls.wrap_socket(request, server_side=True) if self.tls else request
        except OSError as error:
            log.warning(
                "Refused a call from %s: TLS failed (%s).", client_address[0], error.strerror or error
            )
            return
        super().process_request_thread(request, client_address)

    def shutdown(self) -> None:
        # The base class ends by leaving a list that only AE.start_server joins.
        with suppress(ValueError):
            super().shutdown()


def hang_up(entity: AE) -> None:
    """At once. An orderly abort would wait for a peer that has stalled."""
    for association in entity.active_associations:
        if (link := association.dul.socket) and (connection := link.socket):
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
