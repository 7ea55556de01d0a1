"""The calling side of DICOM's own protocol: opening associations, and storing results."""

from __future__ import annotations

import logging
import ssl
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from pydicom import dcmread, uid
from pynetdicom import AE, _config, build_context, evt
from pynetdicom.association import Association
from pynetdicom.dimse import DIMSEServiceProvider
from pynetdicom.presentation import PresentationContext
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, code_to_category

from radedge.pacs.network import DUPLICATE, NETWORK_SECONDS, Peer, UnreachableError, hang_up, tune
from radedge.pacs.scp import PDU_BYTES
from radedge.readers.faults import quiet

BROKE_OFF = "broke off"
PLAIN: list[Any] = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]


# Its account of every message is never shown, and that of a reply would hold a patient's name.
_config.LOG_HANDLER_LEVEL = "none"
_config.LOG_REQUEST_IDENTIFIERS = _config.LOG_RESPONSE_IDENTIFIERS = False


class ResponseProvider(DIMSEServiceProvider):
    """Leaves each response to the thread that waits for it.

    On a busy machine, pynetdicom's own thread can miss its pause, take the response and drop it. The object
    would then be sent again, after a minute's wait. That thread is the only one that does not block.
    """

    def get_msg(self, block: bool = False) -> Any:
        return super().get_msg(block) if block else (None, None)


class SCU:
    """Calls one peer. Each thread may have an association of its own."""

    def __init__(self, title: str, peer: Peer, tls: ssl.SSLContext | None) -> None:
        self._peer, self._tls = peer, tls
        self._entity = entity = AE(title)
        entity.connection_timeout, entity.acse_timeout = 5, 30
        entity.dimse_timeout = entity.network_timeout = NETWORK_SECONDS
        self._error = _LastError()
        logging.getLogger("pynetdicom.transport").addHandler(self._error)

    def associate(
        self,
        contexts: list[PresentationContext],
        provider: Callable[[Association], DIMSEServiceProvider] = ResponseProvider,
        roles: Iterable[Any] = (),
    ) -> Association:
        """It is not established if the peer accepted none of the contexts."""

        def connected(event: Any) -> None:
            event.assoc.dimse = provider(event.assoc)
            tune(event.assoc)

        title, host, port = self._peer
        self._error.message = "no answer"
        tls: Any = (self._tls, host) if self._tls else None
        try:
            association = self._entity.associate(
                *(host, port, contexts, title, PDU_BYTES, list(roles)),
                tls_args=tls,
                evt_handlers=[(evt.EVT_CONN_OPEN, connected)],
            )
        except OSError as error:  # The name is not known.
            self._error.message = str(error.strerror)
        else:
            if association.is_established or association.rejected_contexts:
                return association
            if association.is_rejected and (answer := association.acceptor.primitive):
                self._error.message = f"it refused the association: {answer.reason_str}"
        raise UnreachableError(f"{self._peer} cannot be reached ({self._error.message})")

    def store(self, files: Iterable[Path], wanted: Collection[uid.UID]) -> Iterator[tuple[Path, str | None]]:
        """Each file with None once it is stored or is not ``wanted``, or else a clause that says why not."""
        association = self.associate([build_context(each, PLAIN) for each in sorted(wanted)])
        try:
            for file in files:
                yield file, _store(association, file, wanted)
        finally:
            association.release()

    def close(self) -> None:
        logging.getLogger("pynetdicom.transport").removeHandler(self._error)
        hang_up(self._entity)


def _store(association: Association, result: Path, wanted: Collection[uid.UID]) -> str | None:
    with quiet:
        try:
            dataset = dcmread(result)
            sop_class = dataset.SOPClassUID
        except Exception:  # pydicom has no one error for a bad file.
            return f"cannot be sent {result}, which is damaged"
        if sop_class not in wanted:
            return None
        if sop_class not in {context.abstract_syntax for context in association.accepted_contexts}:
            return f"does not take {sop_class.name} (enable it there, or leave it out with --send)"
        try:
            status = association.send_c_store(dataset).get("Status")
        except RuntimeError:  # The association has ended.
            status = None
        except (AttributeError, ValueError):
            return f"cannot be sent {result}, which cannot be encoded for it"
    if status is None:
        association.abort()
        return BROKE_OFF
    if status != DUPLICATE and code_to_category(status) not in (STATUS_SUCCESS, STATUS_WARNING):
        return f"answered {status:04X} to {sop_class.name}"
    return None


class _LastError(logging.Handler):
    """pynetdicom tells why a connection failed, such as a bad certificate, only in its log."""

    message = ""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            self.message = record.getMessage().removeprefix("TCP Initialisation Error: ")
