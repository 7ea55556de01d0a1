"""The node's work on disk. A job is a folder of images, and its parent folder is its state.

    waiting → working → outbox → deleted
       ↑         ↓
       kept (slices), failed

Each step is a rename that is synced before the next begins, or else can be done twice. The queues are also
held in memory, so that no step lists a folder that grows with the backlog.
"""

from __future__ import annotations

import fcntl
import heapq
import json
import os
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from radedge.errors import InputError, UsageError
from radedge.node.jobs import (
    RESULTS,
    SERIES,
    UPGRADED,
    Instance,
    Outcome,
    Report,
    command_of,
    images_of,
    is_series,
    pixels_of,
    results_of,
)
from radedge.system.files import create, sync

FORMAT = 2

_DESCRIPTION = "spool.json"
_REASON, _OUTCOME = "reason.txt", "outcome.json"
_REMEMBERED_SECONDS = 90 * 86400
_POSTPONED_SECONDS = 600


class Spool:
    """Any thread may use it. Its folder stays locked until ``close``, or until the process ends.

    A series is analysed once no slice of it has come for ``settle`` seconds. Its slices are then kept for
    ``keep`` seconds, so that it can be analysed whole if more come.
    """

    def __init__(self, path: Path, settle: float, keep: float) -> None:
        self.path = path = path.absolute()
        self.settle, self.keep = settle, keep
        self.scratch, self._seen = path / "scratch", path / "seen"
        self._waiting, self._working, self._outbox = path / "waiting", path / "working", path / "outbox"
        self._kept, self._failed = path / "kept", path / "failed"
        self._queues: defaultdict[str, _Queue] = defaultdict(_Queue)  # By command.
        self._deliveries = _Queue()
        self._failures: defaultdict[str, set[Path]] = defaultdict(set)  # By job, its folders in failed/.
        self._lock = threading.RLock()
        if path.exists() and not path.is_dir():
            raise UsageError(f"{path}: it is a file. Give a folder with --spool.")
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._held = os.open(path, os.O_RDONLY)
        try:
            self._recover(self._claim())
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._held)

    def admit(self, file: Path, instance: Instance) -> Literal["new", "same", "different"]:
        """An instance that is needed is moved in, and is on the disk when this returns."""
        sync(file)
        with self._lock:
            name, image = instance.job, f"{instance.key}.dcm"
            job, known = self._waiting / name, self._recall(instance.key)
            if not known and (job / image).exists():  # Someone has emptied seen/.
                known = pixels_of(job / image)
            if known and known != instance.pixels:
                return "different"
            if known and any(each.status == "declined" for each in self.reports(name)):
                _move([(file, image)], job)  # The bundle may have been widened since.
                self._enqueue(name)
                return "new"
            if not known:
                try:
                    _move([(file, image)], job)
                    self._remember(instance.key, instance.pixels)
                except OSError:  # It is refused, so the sender will send it again.
                    (self._seen / instance.key).unlink(missing_ok=True)
                    (job / image).unlink(missing_ok=True)
                    with suppress(OSError):
                        job.rmdir()
                    raise
                self._enqueue(name)
                return "new"
            if is_series(name):
                self._restore(file, name, image)
                if job.exists():  # The sender is still at work, so the series settles anew.
                    self._enqueue(name)
            return "same"

    def take(self, command: str) -> Path | None:
        """The next job that is due, with its kept and failed images. Later slices begin another job."""
        with self._lock:
            queue = self._queues[command]
            while (name := queue.first()) and not (self._waiting / name).exists():  # Someone deleted it.
                queue.remove(name)
            if name is None:
                return None
            if (kept := self._kept / name).exists():
                _move(_named(images_of(kept)), self._waiting / name)
                shutil.rmtree(kept)
            self._revive(name)
            job = self._working / name
            (self._waiting / name).rename(job)  # If a power cut undoes it, the job is only done again.
            queue.remove(name)
            return job

    def give_back(self, job: Path) -> None:
        """After an error or a crash. It goes to the end of the queue, unless it has been posted."""
        with self._lock:
            if (job / _OUTCOME).exists():
                self._file(job)
            elif job.exists():
                self._requeue(job)
                shutil.rmtree(job)

    def post(self, job: Path, outcome: Outcome) -> None:
        """From here on this turn is never done again, so every delivery sends the same objects."""
        for result in outcome.objects:
            sync(result)
        _move(((each, f"{order:03d}.dcm") for order, each in enumerate(outcome.objects)), job / RESULTS)
        sync(self._working)
        sync(self._waiting)
        _write(job / _OUTCOME, json.dumps([outcome.reports, outcome.failures, outcome.postponed]))
        with self._lock:
            self._file(job)

    def reports(self, name: str) -> list[Report]:
        """The current reports of a job."""
        return [Report(*each) for each in json.loads(self._recall(name) or "[]")]

    def reported_before_upgrade(self, name: str) -> bool:
        """Whether a series has a report from format 1, which did not record its UID or its slices."""
        return name.startswith(f"screen{SERIES}") and bool(self._recall(name.removeprefix("screen-")))

    def digests(self, images: Iterable[Path]) -> dict[str, str]:
        return {image.stem: self._recall(image.stem) for image in images}

    def next_delivery(self) -> Path | None:
        with self._lock:
            name = self._deliveries.first()
        return self._outbox / name if name else None

    def delay_delivery(self, job: Path, seconds: float) -> None:
        with self._lock:
            self._deliveries.put(job.name, seconds)

    def delivered(self, result: Path) -> None:
        result.unlink()
        sync(result.parent)

    def release(self, job: Path) -> None:
        """Deletes a delivery's images, and all of it if no result is left."""
        for image in images_of(job):
            image.unlink()
        if not results_of(job):
            shutil.rmtree(job, ignore_errors=True)
            with self._lock:
                self._deliveries.remove(job.name)

    def backlog(self) -> tuple[dict[str, int], int, int]:
        """How many jobs wait for each command, how many are to be delivered, and how many have failed."""
        with self._lock:
            waiting = {command: len(queue) for command, queue in self._queues.items() if queue}
            return waiting, len(self._deliveries), sum(map(len, self._failures.values()))

    def retry_failed(self) -> None:
        with self._lock:
            for name in list(self._failures):
                self._revive(name)
                if (self._waiting / name).exists():
                    self._enqueue(name)

    def delete_old_slices(self) -> None:
        """Those of each series that has had no turn for ``keep`` seconds, and is not waiting for one."""
        for folder in (*self._kept.iterdir(), *self._failed.glob(f"*{SERIES}-*")):
            with self._lock, suppress(FileNotFoundError):
                if _is_older(folder, self.keep) and not (self._waiting / folder.stem).exists():
                    shutil.rmtree(folder)
                    self._failures.get(folder.stem, set()).discard(folder)

    def forget_old(self) -> None:
        for mark in self._seen.iterdir():
            with suppress(FileNotFoundError):
                if _is_older(mark, _REMEMBERED_SECONDS):
                    mark.unlink()

    def _claim(self) -> int:
        """Locks the folder, and gives its format."""
        try:
            fcntl.flock(self._held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"{self.path}: another node is using it. Stop that, or change --spool."
            ) from None
        description = self.path / _DESCRIPTION
        if all(
            each.name == "lost+found" or each.match(f".{_DESCRIPTION}*.partial")
            for each in self.path.iterdir()
        ):
            self._describe()
        try:
            version = int(json.loads(description.read_bytes())["radedge_spool"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise UsageError(f"{self.path}: it is not a spool, and not empty. Change --spool.") from None
        if version > FORMAT:
            raise UsageError(
                f"{self.path}: it has format {version}, and this radedge reads {FORMAT}. Upgrade radedge."
            )
        self.path.chmod(0o700)
        return version

    def _describe(self) -> None:
        _write(self.path / _DESCRIPTION, json.dumps({"radedge_spool": FORMAT}) + "\n")

    def _recover(self, version: int) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        states = self._waiting, self._working, self._failed
        for folder in (self.scratch, self._seen, self._outbox, self._kept, *states):
            folder.mkdir(mode=0o700, exist_ok=True)
        sync(self.path)
        sync(self.path.parent)
        if version == 1:
            for job in [job for state in states for job in state.glob("series-*")]:
                _rename(job, job.with_name(f"screen-{job.name}"))
        for failed in self._failed.iterdir():
            self._failures[failed.stem].add(failed)
        for job in sorted(self._outbox.iterdir(), key=lambda job: job.suffix):
            self._deliveries.put(job.name, 0)
        for job in sorted(self._waiting.iterdir(), key=lambda job: job.stat().st_mtime):
            self._enqueue(job.name)  # A series settles anew, as no slice could come while the node was down.
        for job in list(self._working.iterdir()):
            self.give_back(job)
        for image in self._waiting.glob("*/*.dcm"):
            if not self._recall(image.stem):
                with suppress(InputError):  # Its analysis will report that.
                    self._remember(image.stem, pixels_of(image))
        if version == 1:
            self.retry_failed()  # Format 1 told the destination of no failure.
            for job in self._waiting.iterdir():
                _write(job / UPGRADED, "")
            self._describe()

    def _enqueue(self, name: str, delay: float | None = None) -> None:
        self._queues[command_of(name)].put(name, self.settle * is_series(name) if delay is None else delay)

    def _requeue(self, job: Path, delay: float | None = None) -> None:
        _move(_named([*job.glob(UPGRADED), *images_of(job)]), self._waiting / job.name)
        self._enqueue(job.name, delay)

    def _restore(self, file: Path, name: str, image: str) -> None:
        """Takes back a slice that came before and has been deleted, as the series may now come whole."""
        if any((state / name / image).exists() for state in (self._waiting, self._working, self._kept)):
            return
        # Nothing shows what format 1 reported on, so only a slice that is new may start an analysis.
        idle = not (self._recall(name) or (self._working / name).exists())
        state = self._kept if idle and self.reported_before_upgrade(name) else self._waiting
        _move([(file, image)], state / name)

    def _file(self, job: Path) -> None:
        """Puts each part of a posted job where its outcome says. It may be cut short, and done again."""
        reports, failures, postponed = json.loads((job / _OUTCOME).read_bytes())
        self._remember(job.name, json.dumps(reports))
        for names, reason in failures:
            if images := [job / name for name in names if (job / name).exists()]:
                failed = self._failed / _stamped(job)
                self._failures[job.name].add(failed)
                _write(failed / _REASON, reason.replace(str(job), str(failed)) + "\n")
                for image in images:  # They are forgotten, so that mended ones may be sent in their place.
                    (self._seen / image.stem).unlink(missing_ok=True)
                sync(self._seen)
                _move(_named(images), failed)
        if postponed:
            self._requeue(job, _POSTPONED_SECONDS)
        elif is_series(job.name) and (slices := images_of(job)):
            _move(_named(slices), self._kept / job.name)
        posted = self._outbox / _stamped(job)
        try:
            _rename(job, posted)
        finally:
            if posted.exists():
                self._deliveries.put(posted.name, 0)

    def _revive(self, name: str) -> None:
        """Moves a job's failed images to waiting/. One stays if other pixels have come under its UID."""
        for failed in sorted(self._failures.get(name, ()), reverse=True):
            for image in images_of(failed):
                with suppress(InputError):
                    pixels, known = pixels_of(image), self._recall(image.stem)
                    if not known:
                        _move(_named([image]), self._waiting / name)
                        self._remember(image.stem, pixels)
                    elif known == pixels:
                        image.unlink()
            if not images_of(failed):
                shutil.rmtree(failed, ignore_errors=True)
                self._failures[name].remove(failed)

    def _recall(self, key: str) -> str:
        try:
            return (self._seen / key).read_text()
        except FileNotFoundError:
            return ""

    def _remember(self, key: str, value: str) -> None:
        _write(self._seen / key, value)


class _Queue:
    """Names in the order in which they fall due. Putting one again moves it."""

    def __init__(self) -> None:
        self._due: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []

    def __len__(self) -> int:
        return len(self._due)

    def put(self, name: str, delay: float) -> None:
        self._due[name] = due = time.monotonic() + delay
        heapq.heappush(self._heap, (due, name))

    def first(self) -> str | None:
        while self._heap:
            due, name = self._heap[0]
            if self._due.get(name) == due:
                return name if due <= time.monotonic() else None
            heapq.heappop(self._heap)
        return None

    def remove(self, name: str) -> None:
        del self._due[name]


def _is_older(path: Path, seconds: float) -> bool:
    return path.stat().st_mtime <= time.time() - seconds


def _stamped(job: Path) -> str:
    return f"{job.name}.{time.time_ns()}"


def _write(path: Path, text: str) -> None:
    with create(path, durable=True) as file:
        file.write(os.fsencode(text))


def _named(files: Iterable[Path]) -> Iterable[tuple[Path, str]]:
    return ((file, file.name) for file in files)


def _move(files: Iterable[tuple[Path, str]], folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    sync(folder.parent)
    for file, name in files:
        file.rename(folder / name)
    sync(folder)


def _rename(folder: Path, target: Path) -> None:
    folder.rename(target)
    sync(target.parent)
    sync(folder.parent)
