"""The storage SCU. What the destination does not take stays in the outbox, and is tried again."""

from __future__ import annotations

import logging
import re
import ssl
from pathlib import Path
from typing import Any, NamedTuple

from pydicom import dcmread, uid
from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.dimse import DIMSEServiceProvider
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, code_to_category

from radedge.errors import RadedgeError, UsageError
from radedge.node.jobs import results_of
from radedge.node.scp import NETWORK_SECONDS, check_title, hang_up
from radedge.node.spool import Spool
from radedge.readers.faults import quiet

log = logging.getLogger(__name__)

CLASSES = {
    "sr": uid.ComprehensiveSRStorage,
    "sc": uid.SecondaryCaptureImageStorage,
    "pr": uid.GrayscaleSoftcopyPresentationStateStorage,
}
_DUPLICATE = 0x0111  # Some archives' way to say that they have it.
_LONGEST_WAIT = 3600


class UnreachableError(RadedgeError):
    """The destination is down, or will not talk. That is no job's fault."""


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


class StoreSCU:
    """Objects that are not of the ``wanted`` SOP classes are dropped."""

    def __init__(
        self,
        title: str,
        destination: Destination,
        tls: ssl.SSLContext | None,
        wanted: set[uid.UID],
        spool: Spool,
    ) -> None:
        self._destination, self._tls, self._wanted, self._spool = destination, tls, wanted, spool
        self._entity = entity = AE(title)
        entity.connection_timeout, entity.acse_timeout = 5, 30
        entity.dimse_timeout = entity.network_timeout = NETWORK_SECONDS
        for sop_class in sorted(wanted):
            entity.add_requested_context(sop_class, [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
        self._waits: dict[Path, float] = {}  # The last wait of each job that was refused, in seconds.
        self._error = _LastError()
        logging.getLogger("pynetdicom.transport").addHandler(self._error)

    def step(self) -> bool:
        """Whether there was a job. One that was refused waits, and does not hold up the others."""
        if (job := self._spool.next_delivery()) is None:
            return False
        count = len(results_of(job))
        refusals = self._deliver(job) if count else []
        left = len(results_of(job))
        if left < count or not left:  # A class that is never taken must not keep the images here.
            self._spool.release(job)
        last = self._waits.pop(job, 0.5)
        if left:
            self._waits[job] = wait = min(2 * last, _LONGEST_WAIT)
            self._spool.delay_delivery(job, wait)
            causes = "; ".join(dict.fromkeys(refusals))
            log.warning(
                "%s: %s %s. %d left, to try again in %g s.", job.stem, self._destination, causes, left, wait
            )
        elif count:
            log.info("%s: delivered", job.stem)
        return True

    def close(self) -> None:
        logging.getLogger("pynetdicom.transport").removeHandler(self._error)
        hang_up(self._entity)

    def _deliver(self, job: Path) -> list[str]:
        association = self._associate()
        try:
            return [refusal for result in results_of(job) if (refusal := self._store(association, result))]
        finally:
            association.release()

    def _associate(self) -> Association:
        title, host, port = self._destination
        self._error.message = "no answer"
        tls: Any = (self._tls, host) if self._tls else None
        try:
            association = self._entity.associate(
                host, port, ae_title=title, tls_args=tls, evt_handlers=[(evt.EVT_CONN_OPEN, _connected)]
            )
        except OSError as error:  # The name is not known.
            self._error.message = str(error.strerror)
        else:
            if association.is_established or association.rejected_contexts:
                return association
            if association.is_rejected and (answer := association.acceptor.primitive):
                self._error.message = f"it refused the association: {answer.reason_str}"
        raise UnreachableError(f"{self._destination} cannot be reached ({self._error.message}). Results wait")

    def _store(self, association: Association, result: Path) -> str | None:
        """None once it is stored, or else a clause that says why it was not."""
        with quiet:
            try:
                dataset = dcmread(result)
                sop_class = dataset.SOPClassUID
            except Exception:  # pydicom has no one error for a bad file.
                return f"cannot be sent {result}, which is damaged"
            if sop_class in self._wanted:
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
                    return "broke off"
                if status != _DUPLICATE and code_to_category(status) not in (STATUS_SUCCESS, STATUS_WARNING):
                    return f"answered {status:04X} to {sop_class.name}"
        self._spool.delivered(result)
        return None


class _LastError(logging.Handler):
    """pynetdicom tells why a connection failed, such as a bad certificate, only in its log."""

    message = ""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            self.message = record.getMessage().removeprefix("TCP Initialisation Error: ")


class ResponseProvider(DIMSEServiceProvider):
    """Leaves each response to the thread that waits for it.

    On a busy machine, pynetdicom's own thread can miss its pause, take the response and drop it. The object
    would then be sent again, after a minute's wait. That thread is the only one that does not block.
    """

    def get_msg(self, block: bool = False) -> Any:
        return super().get_msg(block) if block else (None, None)


def _connected(event: Any) -> None:
    event.assoc.dimse = ResponseProvider(event.assoc)
    # Or a destination that stops reading would block the sending for ever.
    event.assoc.dul.socket.socket.settimeout(NETWORK_SECONDS)
