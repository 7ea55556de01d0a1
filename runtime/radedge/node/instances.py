"""What a received file is: which instance, of which job, and for which command."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import NamedTuple

from radedge.errors import InputError, WrongKindError
from radedge.readers.dicom import placement, tomosynthesis
from radedge.readers.dicom.header import (
    UIDS,
    UNDEFINED_LENGTH,
    Header,
    describe,
    is_own,
    read_header,
    uid_of,
    word,
)
from radedge.readers.dicom.ultrasound import is_ultrasound
from radedge.readers.faults import reading

SERIES = "series"  # A job that gathers single slices. The others are named for their command.
COMMANDS = {"classify": "classify", "screen": "screen", SERIES: "screen"}


class Instance(NamedTuple):
    """Only hashes name files, so nothing from the network becomes a path."""

    uid: str
    key: str
    job: str
    pixels: str
    """A digest of Pixel Data alone, since an archive that sends an image again often edits its header."""

    @classmethod
    def read(cls, path: Path) -> Instance:
        """Raises ``WrongKindError`` for what no bundle analyses, and ``InputError`` for what is damaged."""
        with reading("the instance"):
            header = read_header(path)
            kind = _kind(header)
            uids = study, series, own = [uid_of(header.dataset, keyword) for keyword in UIDS]
            if not all(uids):
                raise InputError(f"it has no valid {UIDS[uids.index('')]}")
            # As in an archive: anonymisers reuse UIDs across studies, and a corrected ID needs new results.
            patient = word(header.dataset, "PatientID")
            key = _hash(patient, study, own)
            job = f"{kind}-{_hash(patient, study, series) if kind == SERIES else key}"
            return cls(own, key, job, _pixels(header))


def kind_of(job: Path | str) -> str:
    return Path(job).name.partition("-")[0]


def _kind(header: Header) -> str:
    if is_own(header):
        raise WrongKindError(describe(header))
    if is_ultrasound(header):
        return "classify"
    kind, dataset = tomosynthesis.kind_of(header), header.dataset
    if kind is tomosynthesis.Kind.SLICES:
        return SERIES if placement.is_single(dataset) else "screen"
    if kind is tomosynthesis.Kind.UNMARKED and placement.Groups(dataset).depth(0) is not None:
        return SERIES
    raise WrongKindError(tomosynthesis.name(header))


def _hash(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _pixels(header: Header) -> str:
    if (data := header.pixel_data) is None:
        raise InputError("it has no Pixel Data")
    digest, left = hashlib.sha256(), data.length
    with data.open() as file:
        file.seek(data.offset)
        while left and (chunk := file.read(min(left, 1 << 20))):
            digest.update(chunk)
            left -= len(chunk)
    if left and data.length != UNDEFINED_LENGTH:
        raise InputError("its Pixel Data is truncated")
    return digest.hexdigest()
