"""A job's folder: its name, the instances in it, and what their analysis gave."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from radedge.errors import InputError, WrongKindError
from radedge.pipelines.base import Pipeline
from radedge.readers.dicom.header import UIDS, UNDEFINED_LENGTH, Header, describe, read_header, uid_of, word
from radedge.readers.faults import reading

SERIES = "-series"  # A job's name is its command, this if it gathers slices, and a hash.
RESULTS = "results"
UPGRADED = "upgraded"  # An empty file in each job that a spool of format 1 left to do.


class Instance(NamedTuple):
    """A received file. Only hashes name files, so nothing from the network becomes a path."""

    uid: str
    key: str
    job: str
    pixels: str
    """A digest of Pixel Data alone, since an archive that sends an image again often edits its header."""

    @classmethod
    def read(cls, path: Path, pipelines: Sequence[Pipeline[Any]]) -> Instance:
        """Raises ``WrongKindError`` for what no pipeline takes, and ``InputError`` for what is damaged."""
        with reading("the instance"):
            header = read_header(path)
            for pipeline in pipelines:
                if role := pipeline.takes(header):
                    break
            else:
                raise WrongKindError(f"{describe(header)}, which no bundle here analyses")
            uids = study, series, own = [uid_of(header.dataset, keyword) for keyword in UIDS]
            if not all(uids):
                raise InputError(f"it has no valid {UIDS[uids.index('')]}")
            # Anonymisers reuse UIDs across studies, and a corrected ID needs new results.
            patient = word(header.dataset, "PatientID")
            key = _hash(patient, study, own)
            job = f"{SERIES}-{_hash(patient, study, series)}" if role == "slice" else f"-{key}"
            return cls(own, key, pipeline.command + job, _pixel_digest(header))


class Report(NamedTuple):
    """What is remembered of a report until a later one replaces it."""

    series_uid: str
    uid: str
    content: str
    """Its UID before it named any predecessor. The same finding on the same images has the same one."""
    images: dict[str, str]
    """By key, the pixel digest of each image that it is about."""
    status: str
    """``ok``, ``declined``, ``skipped``, ``failed`` or ``delayed``."""


@dataclass
class Outcome:
    """What the analysis of a job gave."""

    reports: list[Report]
    """All of the job's current reports, with those from earlier turns."""
    objects: list[Path] = field(default_factory=list)
    failures: list[tuple[list[str], str]] = field(default_factory=list)
    """The file names of each input that failed, and the reason."""
    postponed: bool = False
    """The machine could not do it, so it gets another turn later."""


def command_of(name: str) -> str:
    return name.rpartition("-")[0].removesuffix(SERIES)


def is_series(name: str) -> bool:
    return f"{SERIES}-" in name


def is_upgraded(job: Path) -> bool:
    """Whether an earlier release accepted it."""
    return (job / UPGRADED).exists()


def images_of(job: Path) -> list[Path]:
    return sorted(job.glob("*.dcm"))


def results_of(job: Path) -> list[Path]:
    return sorted(job.glob(f"{RESULTS}/*.dcm"))


def pixels_of(image: Path) -> str:
    with reading(str(image)):
        return _pixel_digest(read_header(image))


def _hash(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _pixel_digest(header: Header) -> str:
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
