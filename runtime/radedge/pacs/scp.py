"""The storage and verification SCP: who may call, how an instance reaches the disk, and its status."""

from __future__ import annotations

import errno
import io
import logging
import shutil
import ssl
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.filewriter import write_file_meta_info
from pynetdicom import AE, build_context, evt, register_uid
from pynetdicom.association import Association
from pynetdicom.dimse import DIMSEServiceProvider
from pynetdicom.dimse_messages import DIMSEMessage
from pynetdicom.pdu_primitives import P_DATA
from pynetdicom.service_class import StorageServiceClass
from pynetdicom.sop_class import Verification, uid_to_service_class  # type: ignore[attr-defined]
from pynetdicom.transport import ThreadedAssociationServer

from radedge.errors import InputError, MachineError, UsageError, WrongKindError
from radedge.pacs.network import NETWORK_SECONDS, Caller, hang_up, tune
from radedge.readers.dicom.stored import SYNTAXES
from radedge.readers.dicom.tomosynthesis import LOSSY

log = logging.getLogger(__name__)

# PS3.4, B.2.3. Senders try again after A7xx, and not after the others.
STORED, NO_ROOM, NOT_UNDERSTOOD, TOO_LARGE, UID_TAKEN = 0x0000, 0xA700, 0xC000, 0xC001, 0xC002

# Deflate is left out: a small transfer could inflate past every limit, and any sender can do without it.
RECEIVED_SYNTAXES = SYNTAXES - {uid.DeflatedExplicitVRLittleEndian}
PDU_BYTES = 1 << 20
_BYTES_BETWEEN_DISK_CHECKS = 8 << 20
_ASSOCIATIONS = 16

register_uid("1.2.840.10008.5.1.4.1.1.6", "RetiredUltrasoundImageStorage", StorageServiceClass)
register_uid("1.2.840.10008.5.1.4.1.1.3", "RetiredUltrasoundMultiFrameImageStorage", StorageServiceClass)


class Limits(NamedTuple):
    """On what is received into ``folder``, in bytes."""

    folder: Path
    largest: int
    reserve: int
    """To leave free. Without room for results, a full spool could never drain."""

    def check(self, size: int) -> None:
        """Raises ``OSError`` unless there is room for a file that has reached this size."""
        if size > self.largest:
            raise OSError(errno.EFBIG, f"it is over the limit of {self.largest >> 20:,} MiB")
        if shutil.disk_usage(self.folder).free < self.reserve:
            raise OSError(errno.ENOSPC, f"the disk has less than {self.reserve >> 20:,} MiB free")


# Is given a whole file and the UID that its sender gave it, and may move it. Gives a status and a clause.
Receive = Callable[[Path, str], tuple[int, str]]


class StoreSCP:
    """Hands each instance to ``receive``. With no ``callers``, anyone who reaches it may call."""

    def __init__(self, title: str, callers: Sequence[Caller], receive: Receive, limits: Limits) -> None:
        self._callers, self._receive, self._limits = callers, receive, limits
        self._entity = AE(title)
        self._entity.add_supported_context(Verification)
        self._entity.require_called_aet, self._entity.network_timeout = True, NETWORK_SECONDS
        self._entity.maximum_pdu_size, self._entity.maximum_associations = PDU_BYTES, _ASSOCIATIONS
        self._server: _Server | None = None

    def open(self, host: str, port: int, tls: ssl.SSLContext | None) -> int:
        """Gives the port, which the system chooses for 0."""
        handlers: list[Any] = [
            (evt.EVT_CONN_OPEN, self._connected),
            (evt.EVT_REQUESTED, self._requested),
            (evt.EVT_REJECTED, self._rejected),
            (evt.EVT_C_STORE, answer_store, [self._receive]),
            (evt.EVT_CONN_CLOSE, lambda event: event.assoc.dimse.discard()),
        ]
        try:
            server = self._entity.make_server((host, port), evt_handlers=handlers, server_class=_Server)
        except OSError as error:
            raise UsageError(
                f"{host}:{port}: cannot listen there ({error.strerror}). Give another address or port."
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
        event.assoc.dimse = StreamingProvider(event.assoc, self._limits)
        tune(event.assoc)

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
                    filter(RECEIVED_SYNTAXES.__contains__, context.transfer_syntax)
                )
        # The sender's order spares it a conversion. Lossless goes first, so that it makes nothing lossy.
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


def answer_store(event: evt.Event, receive: Receive) -> Dataset:
    """Handles a C-STORE on an association that has a ``StreamingProvider``."""
    transfer: Any = getattr(event.request, "DataSet", None)
    caller, claimed = event.assoc.remote["ae_title"], getattr(event.request, "AffectedSOPInstanceUID", "")
    try:
        file = transfer.finish()
        status, outcome = receive(file, str(claimed)) if file else (NOT_UNDERSTOOD, "it has no data set")
    except WrongKindError as error:
        status, outcome = STORED, f"ignored {str(error).partition(': ')[2]}"
    except InputError as error:
        status, outcome = NOT_UNDERSTOOD, str(error).partition(": ")[2]
    except MachineError as error:
        status, outcome = NO_ROOM, str(error).partition(": ")[2]
    except OSError as error:
        status, outcome = TOO_LARGE if error.errno == errno.EFBIG else NO_ROOM, str(error.strerror)
    finally:
        transfer.discard()
    answer = Dataset()
    answer.Status = status
    if status == STORED and outcome:
        log.info("From %s: %s", caller, outcome)
    elif status != STORED:
        log.warning("From %s: refused an instance with %04X: %s", caller, status, outcome)
        answer.ErrorComment = outcome[:64]
    return answer


class _Server(ThreadedAssociationServer):
    """Refuses an unlisted address before reading from it. Each TLS handshake has its own thread."""

    daemon_threads = True
    callers: Sequence[Caller] = ()
    tls: ssl.SSLContext | None = None

    def verify_request(self, request: Any, client_address: Any) -> bool:
        if self.callers and not any(caller.is_at(client_address[0]) for caller in self.callers):
            log.warning("Refused a call from %s: that address is not in --allow.", client_address[0])
            return False
        return True

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        request.settimeout(NETWORK_SECONDS)  # Or half a PDU would hold an association for ever.
        try:
            request = self.tls.wrap_socket(request, server_side=True) if self.tls else request
        except OSError as error:
            log.warning(
                "Refused a call from %s: TLS failed (%s).", client_address[0], error.strerror or error
            )
            return
        super().process_request_thread(request, client_address)

    def shutdown(self) -> None:
        # The base class removes itself from the AE's servers, to which only AE.start_server adds it.
        with suppress(ValueError):
            super().shutdown()


class Transfer(io.BytesIO):
    """Writes a data set to disk as it arrives. After a fault, the rest is read and dropped.

    pynetdicom, which needs this base class, would hold a volume of gigabytes in memory. Its own way to disk
    has no size limit, and drops the association when the disk is full, so the sender gets no status.
    """

    def __init__(self, limits: Limits, association: Association, message: DIMSEMessage) -> None:
        self._limits, self._association, self._message = limits, association, message
        self._file: IO[bytes] | None = None
        self._fault: OSError | None = None
        self._size = self._checked = 0

    def write(self, data: Any) -> int:
        self._size += len(data)
        if self._fault is None:
            try:
                self._check_room()
                self._file = self._file or self._begin()
                self._file.write(data)
            except OSError as error:
                self._fault = error.with_traceback(None)
                self.discard()
        return len(data)

    def finish(self) -> Path | None:
        """The file, if anything came. Raises ``OSError``, with ``EFBIG`` if it was over the limit."""
        if self._fault:
            raise self._fault
        if self._file is None:
            return None
        self._file.close()
        return Path(self._file.name)

    def discard(self) -> None:
        """Deletes the file, unless it has been moved."""
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.close()
            Path(file.name).unlink(missing_ok=True)

    def _check_room(self) -> None:
        if self._size >= min(self._checked, self._limits.largest):
            self._checked = self._size + _BYTES_BETWEEN_DISK_CHECKS
            self._limits.check(self._size)

    def _begin(self) -> IO[bytes]:
        contexts = {each.context_id: each for each in self._association.accepted_contexts}
        if (context := contexts.get(self._message.context_id)) is None:
            raise OSError(errno.EPROTO, "its presentation context was not accepted")
        meta = FileMetaDataset()
        meta.FileMetaInformationGroupLength, meta.FileMetaInformationVersion = 0, b"\0\1"
        meta.add_new("MediaStorageSOPClassUID", "UI", context.abstract_syntax)
        meta.TransferSyntaxUID = context.transfer_syntax[0]
        start: Any = io.BytesIO()
        write_file_meta_info(start, meta, enforce_standard=False)
        self._file = tempfile.NamedTemporaryFile(dir=self._limits.folder, delete=False)  # noqa: SIM115
        self._file.write(bytes(128) + b"DICM" + start.getvalue())
        return self._file


class StreamingProvider(DIMSEServiceProvider):
    """Gives each incoming message a ``Transfer`` for its data set."""

    def __init__(self, association: Association, limits: Limits) -> None:
        super().__init__(association)
        self.limits = limits
        self._latest: Transfer | None = None

    def receive_primitive(self, primitive: P_DATA) -> None:
        if self.message is None:
            self.discard()  # Requests do not overlap, so the last one has had its answer.
            self.message = DIMSEMessage()
            self.message.data_set = self._latest = Transfer(self.limits, self.assoc, self.message)
        super().receive_primitive(primitive)

    def discard(self) -> None:
        """Deletes whatever came and was not moved."""
        if self._latest:
            self._latest.discard()
