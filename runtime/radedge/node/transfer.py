"""A data set goes to the spool's disk as it arrives.

pynetdicom would hold a volume of gigabytes in memory. Its own way to disk has no size limit, and drops
the association when the disk is full, where the sender needs a status that tells it to try again.
"""

from __future__ import annotations

import errno
import io
import logging
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from pydicom.dataset import FileMetaDataset
from pydicom.filewriter import write_file_meta_info
from pynetdicom.association import Association
from pynetdicom.dimse import DIMSEServiceProvider
from pynetdicom.dimse_messages import DIMSEMessage
from pynetdicom.pdu_primitives import P_DATA

log = logging.getLogger(__name__)

_BETWEEN_CHECKS = 8 << 20
_LARGEST_PDU = 64 << 20  # Far above what the node asks for, as some senders ignore that.


class Room(NamedTuple):
    folder: Path
    largest: int
    reserve: int
    """Bytes to leave free. Without room for results, a full spool could never drain."""


class Transfer(io.BytesIO):
    """pynetdicom insists on this base class. After a fault, the rest is read and dropped."""

    def __init__(self, room: Room, association: Association, message: DIMSEMessage) -> None:
        self._room, self._association, self._message = room, association, message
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
        """Unless the file has been moved away."""
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.close()
            Path(file.name).unlink(missing_ok=True)

    def _check_room(self) -> None:
        if self._size > self._room.largest:
            raise OSError(errno.EFBIG, "it is larger than --max-size")
        if self._size >= self._checked:
            self._checked = self._size + _BETWEEN_CHECKS
            if shutil.disk_usage(self._room.folder).free < self._room.reserve:
                raise OSError(errno.ENOSPC, "the spool's disk has less room than --min-free")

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
        self._file = tempfile.NamedTemporaryFile(dir=self._room.folder, delete=False)  # noqa: SIM115
        self._file.write(bytes(128) + b"DICM" + start.getvalue())
        return self._file


class StreamingProvider(DIMSEServiceProvider):
    """Gives each incoming message a ``Transfer`` for its data set."""

    def __init__(self, association: Association, room: Room) -> None:
        super().__init__(association)
        self._room = room
        self._latest: Transfer | None = None
        link: Any = association.dul.socket
        link.recv = partial(_bounded, link.recv)

    def receive_primitive(self, primitive: P_DATA) -> None:
        if self.message is None:
            self.discard()  # Requests do not overlap, so the last one has had its answer.
            self.message = DIMSEMessage()
            self.message.data_set = self._latest = Transfer(self._room, self.assoc, self.message)
        super().receive_primitive(primitive)

    def discard(self) -> None:
        """Whatever came and was not moved into the spool."""
        if self._latest:
            self._latest.discard()


def _bounded(receive: Callable[[int], bytearray], count: int) -> bytearray:
    """pynetdicom holds a whole PDU in memory, however long it claims to be."""
    if count > _LARGEST_PDU:
        log.warning("Hung up on a caller: its PDU is over the limit of %d MiB.", _LARGEST_PDU >> 20)
        raise OSError(errno.EMSGSIZE, "the PDU is too long")
    return receive(count)
