"""The node's work on disk. A job is a folder of images, and its parent folder is its state.

    waiting → working → outbox → deleted
                      ↘ failed

Each step is a rename that is synced before the next begins, or else can be done twice.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from radedge.errors import InputError, UsageError
from radedge.node.instances import SERIES, Instance, kind_of
from radedge.system.files import create, sync

FORMAT = 1
RESULTS, REASON = "results", "reason.txt"

_DESCRIPTION = "spool.json"
_REMEMBERED_SECONDS = 90 * 86400


class Spool:
    """Any thread may use it. The lock on it goes only with ``close`` or the process."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.absolute()
        self.scratch, self._seen = path / "scratch", path / "seen"
        self._waiting, self._working = path / "waiting", path / "working"
        self._outbox, self._failed = path / "outbox", path / "failed"
        self._lock = threading.Lock()
        if path.exists() and not path.is_dir():
            raise UsageError(f"{path}: it is a file. Give a folder with --spool.")
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._held = os.open(path, os.O_RDONLY)
        try:
            self._claim()
            self._recover()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._held)

    def admit(self, file: Path, instance: Instance) -> Literal["new", "same", "different"]:
        """A new instance is moved in, and is on the disk when this returns."""
        sync(file)
        with self._lock:
            job = self._waiting / instance.job
            image = job / f"{instance.key}.dcm"
            if known := self._recall(instance.key) or (image.exists() and Instance.read(image).pixels):
                return "same" if known == instance.pixels else "different"
            try:
                _move([(file, image.name)], job)
                self._remember(instance.key, instance.pixels)
            except OSError:  # It is refused, so the sender will send it again.
                (self._seen / instance.key).unlink(missing_ok=True)
                image.unlink(missing_ok=True)
                with suppress(OSError):
                    job.rmdir()
                raise
        return "new"

    def waiting(self) -> list[tuple[float, Path]]:
        """Each job with the time when it last grew, oldest first."""
        with self._lock:
            return sorted((job.stat().st_mtime, job) for job in self._waiting.iterdir())

    def take(self, waiting: Path) -> Path:
        """With whatever failed for the lack of it. Slices that come later begin another job."""
        with self._lock:
            for failed in sorted(self._failed.glob(f"{waiting.name}.*"), reverse=True):
                self._revive(failed)
            return _rename(waiting, self._working / waiting.name)

    def give_back(self, job: Path) -> None:
        """It goes to the end of the queue, with no results."""
        with self._lock:
            _move(((image, image.name) for image in images_of(job)), self._waiting / job.name)
            shutil.rmtree(job)

    def set_aside(self, job: Path, images: Sequence[Path], reason: str) -> Path:
        """They are forgotten too, so that they may be sent again."""
        failed = self._failed / _stamped(job)
        with self._lock:
            with create(failed / REASON) as file:
                file.write(os.fsencode(reason.replace(str(job), str(failed)) + "\n"))
            for image in images:
                (self._seen / image.stem).unlink(missing_ok=True)
            sync(self._seen)
            _move(((image, image.name) for image in images), failed)
        return failed

    def post(self, job: Path, results: Sequence[Path]) -> None:
        """From here on the job is never analysed again, so every attempt sends the same objects."""
        for result in results:
            sync(result)
        _move(((result, f"{order:03d}.dcm") for order, result in enumerate(results)), job / RESULTS)
        _rename(job, self._outbox / _stamped(job))
        if results and kind_of(job) == SERIES:
            self._remember(job.name, "reported")

    def was_reported(self, job: Path) -> bool:
        """Whether other slices of this series were."""
        return bool(self._recall(job.name))

    def outbox(self) -> list[Path]:
        return sorted(self._outbox.iterdir(), key=lambda job: job.suffix)

    def delivered(self, result: Path) -> None:
        result.unlink()
        sync(result.parent)

    def release(self, job: Path) -> None:
        """Deletes its images, and the job too if no result is left to deliver."""
        for image in images_of(job):
            image.unlink()
        if not results_of(job):
            shutil.rmtree(job)

    def failed(self) -> list[Path]:
        return sorted(self._failed.iterdir(), key=lambda job: job.suffix, reverse=True)

    def retry_failed(self) -> None:
        with self._lock:
            for failed in self.failed():
                self._revive(failed)

    def forget_old(self) -> None:
        for mark in self._seen.iterdir():
            with suppress(FileNotFoundError):
                if mark.stat().st_mtime < time.time() - _REMEMBERED_SECONDS:
                    mark.unlink()

    def _claim(self) -> None:
        try:
            fcntl.flock(self._held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"{self.path}: another node is using it. Stop that, or change --spool."
            ) from None
        description = self.path / _DESCRIPTION
        if not {each.name for each in self.path.iterdir()} - {"lost+found", f".{_DESCRIPTION}.partial"}:
            with create(description) as file:
                file.write(json.dumps({"radedge_spool": FORMAT}).encode() + b"\n")
            sync(description)
        try:
            version = int(json.loads(description.read_bytes())["radedge_spool"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise UsageError(f"{self.path}: it is not a spool, and not empty. Change --spool.") from None
        if version > FORMAT:
            raise UsageError(
                f"{self.path}: it has format {version}, and this radedge reads {FORMAT}. Upgrade radedge."
            )
        self.path.chmod(0o700)

    def _recover(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        for folder in (self.scratch, self._seen, self._waiting, self._working, self._outbox, self._failed):
            folder.mkdir(mode=0o700, exist_ok=True)
        sync(self.path)
        sync(self.path.parent)
        for job in list(self._working.iterdir()):
            self.give_back(job)
        for image in self._waiting.glob("*/*.dcm"):
            if not self._recall(image.stem):
                with suppress(InputError):  # Its analysis will tell.
                    self._remember(image.stem, Instance.read(image).pixels)

    def _revive(self, failed: Path) -> None:
        """An image that has been sent again stays where it is, unless the two are the same."""
        for image in images_of(failed):
            with suppress(InputError):
                pixels, known = Instance.read(image).pixels, self._recall(image.stem)
                if not known:
                    _move([(image, image.name)], self._waiting / failed.stem)
                    self._remember(image.stem, pixels)
                elif known == pixels:
                    image.unlink()
        if not images_of(failed):
            shutil.rmtree(failed)

    def _recall(self, key: str) -> str:
        try:
            return (self._seen / key).read_text()
        except FileNotFoundError:
            return ""

    def _remember(self, key: str, value: str) -> None:
        with create(self._seen / key) as file:
            file.write(value.encode())
            file.flush()
            os.fsync(file.fileno())
        sync(self._seen)


def images_of(job: Path) -> list[Path]:
    return sorted(job.glob("*.dcm"))


def results_of(job: Path) -> list[Path]:
    return sorted(job.glob(f"{RESULTS}/*.dcm"))


def _stamped(job: Path) -> str:
    return f"{job.name}.{time.time_ns()}"


def _move(files: Iterable[tuple[Path, str]], folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    sync(folder.parent)
    for file, name in files:
        file.rename(folder / name)
    sync(folder)


def _rename(folder: Path, target: Path) -> Path:
    folder.rename(target)
    sync(target.parent)
    sync(folder.parent)
    return target
