"""Stores a run's DICOM objects in a PACS as they are made. The ledger remembers each that was taken."""

from __future__ import annotations

import queue
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pydicom.errors import InvalidDicomError
from pydicom.filereader import read_file_meta_info
from pydicom.uid import UID

from radedge.archive.ledger import Ledger
from radedge.core.results import Line
from radedge.errors import UsageError
from radedge.pacs.base import Pacs
from radedge.pacs.network import PacsError

_MOST_AT_ONCE = 64


class Destination(NamedTuple):
    pacs: Pacs
    classes: Collection[UID]
    """Of the objects that it is to get."""

    def check(self) -> None:
        try:
            self.pacs.check()
        except PacsError as error:
            raise UsageError(f"--to: {error}. Nothing was changed. Check {self.pacs.particulars}.") from None

    def open(self, folder: Path, ledger: Ledger) -> Delivery:
        return Delivery(self, folder, ledger)


class Delivered(NamedTuple):
    address: str
    stored: int
    """By this command."""
    refusals: list[str]
    """Why, for each of the folder's objects that is still not there."""


class _Object(NamedTuple):
    file: Path
    sop_class: UID
    key: str


class Delivery:
    """For the run's own thread. It sends on another."""

    def __init__(self, destination: Destination, folder: Path, ledger: Ledger) -> None:
        (self._pacs, self._classes), self._folder, self._ledger = destination, folder, ledger
        self._outbox: queue.SimpleQueue[_Object | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[tuple[_Object, str | None] | BaseException] = queue.SimpleQueue()
        self._under_way: set[str] = set()
        self._refusals: dict[str, str] = {}
        self._stored = 0
        threading.Thread(target=self._send, name="radedge-store", daemon=True).start()

    def offer(self, lines: Iterable[Line]) -> list[str]:
        """Sends the objects of these lines, unless that has been done or tried. Gives their keys."""
        keys = []
        for name in dict.fromkeys(name for line in lines for name in line.get("dicom", ())):
            try:
                meta = read_file_meta_info(file := self._folder / name)
                sop_class, uid = meta.MediaStorageSOPClassUID, meta.MediaStorageSOPInstanceUID
            except (OSError, InvalidDicomError, AttributeError):
                keys.append(name)
                self._refusals[name] = f"{file} is missing or damaged"
                continue
            # An object that is made again has the same UID, unless its finding has changed.
            if sop_class in self._classes and not self._ledger.get(
                key := f"stored {uid} {self._pacs.address}"
            ):
                keys.append(key)
                if key not in self._under_way and key not in self._refusals:
                    self._under_way.add(key)
                    self._outbox.put(_Object(file, sop_class, key))
        return keys

    def record(self, *, wait: bool = False) -> None:
        """Enters the answers so far, or with ``wait`` all."""
        with suppress(queue.Empty):
            while self._under_way:
                if isinstance(answer := self._answers.get(wait), BaseException):
                    raise answer
                (*_, key), refusal = answer
                self._under_way.discard(key)
                if refusal:
                    self._refusals[key] = refusal
                else:
                    self._ledger.set(key, True)
                    self._stored += 1

    def finish(self) -> Delivered:
        """Also sends what an earlier command left."""
        keys = [key for _, lines in self._ledger.results() for key in self.offer(lines)]
        self.record(wait=True)
        refusals = [self._refusals[key] for key in keys if key in self._refusals]
        return Delivered(self._pacs.address, self._stored, refusals)

    def close(self) -> None:
        self._outbox.put(None)
        with suppress(Exception):  # The first fault is the one to tell.
            self.record()

    def _send(self) -> None:
        try:
            while first := self._outbox.get():
                batch = {first.file: first}
                while len(batch) < _MOST_AT_ONCE and not self._outbox.empty():
                    if (each := self._outbox.get()) is None:
                        return
                    if replaced := batch.get(each.file):
                        self._answers.put((replaced, "it was replaced"))
                    batch[each.file] = each
                self._store_all(batch)
        except BaseException as error:
            self._answers.put(error)

    def _store_all(self, batch: dict[Path, _Object]) -> None:
        """An object on which the PACS keeps failing does not hold up the rest."""
        while batch:
            try:
                self._pacs.patiently(partial(self._store, batch))
            except PacsError as error:
                self._answers.put((batch.pop(next(iter(batch))), str(error)))

    def _store(self, batch: dict[Path, _Object]) -> None:
        """Takes from the batch each object that has its answer, so that no further try sends it."""
        for file, refusal in self._pacs.store({file: each.sop_class for file, each in batch.items()}):
            self._answers.put((batch.pop(file), refusal and f"{self._pacs.address} {refusal}"))
