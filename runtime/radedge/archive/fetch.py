"""Lists a PACS and fetches from it, on threads that run ahead of the workers, into bounded scratch space."""

from __future__ import annotations

import queue
import shutil
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from radedge.errors import InputError, MachineError
from radedge.pacs.base import GoneError, Match, Pacs
from radedge.pacs.network import PacsError
from radedge.pacs.query import Series, find_study, is_uid, series_of
from radedge.pacs.scp import Limits
from radedge.pipelines.base import Pipeline
from radedge.readers.dicom.header import read_header, word
from radedge.readers.faults import reading

SCHEME = "pacs:"

_LARGEST, _RESERVE = 16 << 30, 256 << 20  # Of one instance, and left free on the disk for results.
_BATCH_BYTES = 32 << 20


class Fetched(NamedTuple):
    """Files of one series that can be analysed with no others. Whoever takes them must release them."""

    series: Series
    files: Sequence[Path]
    together: bool
    """Whether they may be slices, so that a new file in the series could change their result."""


class Missed(NamedTuple):
    """A study or a series that could not be listed or fetched in full."""

    source: str
    study: str
    reason: str


class Absent(NamedTuple):
    """A study that was named, and of which the PACS has nothing to fetch."""

    study: str
    reason: str


Event = Series | Fetched | Missed | Absent


def source_of(*uids: str) -> str:
    """Of a study, a series or an instance. It has no address in it, so it outlasts a change of one."""
    return SCHEME + "/".join(uids) + ".dcm" * (len(uids) == 3)


class Scratch:
    """A folder for fetched files. Fetching pauses while it holds ``room`` bytes."""

    def __init__(self, path: Path, room: int) -> None:
        self.path, self._room = path, room
        self.limits = Limits(path / "incoming", _LARGEST, _RESERVE)
        shutil.rmtree(path, ignore_errors=True)  # What a run that was killed left.
        path.mkdir(mode=0o700)
        self.limits.folder.mkdir()
        self._change = threading.Condition()
        self._sizes: dict[Path, int] = {}
        self._in_use: set[Path] = set()
        self._held, self._closed = 0, False

    def file_of(self, source: str) -> Path:
        return self.path / source.removeprefix(SCHEME)

    def renamed(self, value: Any) -> Any:
        """Text, or any JSON, with sources in place of this folder's paths."""
        if isinstance(value, str):
            return value.replace(f"{self.path}/", SCHEME)
        if isinstance(value, dict):
            return {key: self.renamed(each) for key, each in value.items()}
        return list(map(self.renamed, value)) if isinstance(value, list) else value

    def wait_for_room(self) -> int:
        """Gives the bytes that are free. Slices go on arriving while nothing else could make room."""
        with self._change:
            self._change.wait_for(lambda: self._held < self._room or not self._in_use or self._closed)
            return self._room - self._held

    def add(self, file: Path, source: str) -> tuple[Path, int]:
        """Moves a file in, and gives its new path and its size."""
        with self._change:
            if self._closed:
                raise PacsError("the run was stopped")
            (path := self.file_of(source)).parent.mkdir(parents=True, exist_ok=True)
            size = file.replace(path).stat().st_size
            self._held += size - self._sizes.get(path, 0)
            self._sizes[path] = size
            return path, size

    def use(self, files: Iterable[Path]) -> None:
        """They are the run's now, which will release them."""
        with self._change:
            self._in_use.update(files)

    def release(self, files: Iterable[Path]) -> None:
        with self._change:
            for file in files:
                file.unlink(missing_ok=True)
                self._held -= self._sizes.pop(file, 0)
                self._in_use.discard(file)
                with suppress(OSError):  # They have other files.
                    file.parent.rmdir()
                    file.parent.parent.rmdir()
            self._change.notify_all()

    def close(self) -> None:
        with self._change:
            self._closed = True
            self._change.notify_all()
            shutil.rmtree(self.path, ignore_errors=True)


class Fetcher:
    """Tells of each series that it lists, and fetches those that it is then asked for. One thread asks."""

    def __init__(
        self,
        pacs: Pacs,
        studies: Sequence[Match | str],
        modalities: Sequence[str],
        pipeline: Pipeline[Any],
        scratch: Scratch,
    ) -> None:
        self._pacs, self._pipeline, self._scratch = pacs, pipeline, scratch
        self._events: queue.SimpleQueue[Event | BaseException | None] = queue.SimpleQueue()
        self._requests: queue.SimpleQueue[tuple[Series, Sequence[str]] | None] = queue.SimpleQueue()
        self._disk_fault = ""
        self._closed = False
        self.unfinished = 1
        """The listing, and each request."""
        tasks: list[Callable[[], None]] = [partial(self._list, studies, modalities)]
        for task in tasks + [self._serve] * pacs.connections:
            threading.Thread(target=self._guarded, args=(task,), name="radedge-fetch", daemon=True).start()

    def request(self, series: Series, uids: Sequence[str]) -> None:
        """With no ``uids``, for the whole series."""
        self.unfinished += 1
        self._requests.put((series, uids))

    def next_event(self) -> Event | None:
        """It does not wait."""
        with suppress(queue.Empty):
            while (event := self._events.get_nowait()) is None:
                self.unfinished -= 1
            if isinstance(event, BaseException):
                raise event
            return event
        return None

    def close(self) -> None:
        self._closed = True
        for _ in range(self._pacs.connections):
            self._requests.put(None)

    def _guarded(self, task: Callable[[], None]) -> None:
        try:
            task()
        except BaseException as error:
            self._events.put(error)

    def _list(self, studies: Sequence[Match | str], modalities: Sequence[str]) -> None:
        for given in studies:
            if self._closed:
                return
            uid = given if isinstance(given, str) else given["StudyInstanceUID"]
            try:
                if (study := find_study(self._pacs, uid) if isinstance(given, str) else given) is None:
                    self._events.put(Absent(uid, "the PACS has no such study. Check the UID."))
                    continue
                series = None
                for series in series_of(self._pacs, study, modalities):
                    self._events.put(series)
                if series is None and isinstance(given, str):
                    reason = (
                        f"the study has no {' or '.join(modalities)} series. Check the UID and --modality."
                    )
                    self._events.put(Absent(uid, reason))
            except PacsError as error:
                self._miss([uid], f"the study could not be listed: {error}.")
        self._events.put(None)

    def _serve(self) -> None:
        while (request := self._requests.get()) and not self._closed:
            series, uids = request
            arrivals = _Arrivals(series, uids, self._pipeline, self._scratch, self._events.put)
            cause = self._disk_fault or self._fetch(arrivals)
            if not (cause and arrivals.has_slices):
                arrivals.hand_over()
            if cause:
                self._scratch.release(arrivals.held)
                got, total = len(arrivals.uids), len(uids) or series.total
                some = f"only {got} of {total} instances came" if got and total else "it could not be fetched"
                self._miss([series.study, series.uid], f"{some}: {cause}.")
            self._events.put(None)

    def _miss(self, uids: Sequence[str], reason: str) -> None:
        """The reason goes into tables, which people pass on, so it does not give the address."""
        self._events.put(Missed(source_of(*uids), uids[0], reason.replace(self._pacs.address, "the PACS")))

    def _fetch(self, arrivals: _Arrivals) -> str:
        """Gives the cause if any instance is missing."""
        cause, left, most = "", list(arrivals.wanted), self._pacs.batch
        try:
            if not left:
                self._scratch.wait_for_room()
                self._pacs.patiently(partial(self._ask, arrivals, ()))
            while left:
                room = min(self._scratch.wait_for_room(), _BATCH_BYTES)
                # Sizes are not listed, so a series' first instance stands for the others.
                count = min(max(room // arrivals.largest, 1), most) if arrivals.largest else 1
                batch, left = left[:count], left[count:]
                try:
                    self._pacs.patiently(partial(self._ask, arrivals, batch))
                except GoneError:
                    raise
                except PacsError as error:
                    if len(batch) == 1:
                        cause = str(error)
                    else:  # One bad instance must not cost the others.
                        most, left = 1, [each for each in batch if each not in arrivals.uids] + left
        except PacsError as error:
            return str(error)
        except OSError as error:
            cause = (
                f"{self._scratch.path} cannot take it ({error.strerror}). Free some room, or use --scratch"
            )
            with suppress(OSError):
                self._scratch.limits.check(0)
                return cause
            self._disk_fault = cause
        return cause

    def _ask(self, arrivals: _Arrivals, batch: Sequence[str]) -> None:
        series, missing = arrivals.series, [each for each in batch if each not in arrivals.uids]
        if batch and not missing:
            return
        listed = {series.instances[each] for each in missing}
        classes = listed if listed and all(listed) else self._pipeline.sop_classes()
        self._pacs.fetch(series.study, series.uid, missing, classes, self._scratch.limits, arrivals.keep)
        if not arrivals.uids.issuperset(missing) or len(arrivals.uids) < (0 if batch else series.total or 1):
            raise PacsError(f"{self._pacs.address} sent less than it lists")


class _Arrivals:
    """One series' files as they come. Each that is an input by itself is handed over at once."""

    def __init__(
        self,
        series: Series,
        wanted: Collection[str],
        pipeline: Pipeline[Any],
        scratch: Scratch,
        tell: Callable[[Fetched], None],
    ) -> None:
        self.series, self.wanted = series, dict.fromkeys(wanted)
        self._pipeline, self._scratch, self._tell = pipeline, scratch, tell
        self.uids: set[str] = set()
        self.held: list[Path] = []
        self.has_slices, self.largest = False, 0

    def keep(self, file: Path, uid: str) -> bool:
        """A file with a damaged header is kept if its UID is known, so that the run can tell of it."""
        role: str | None = "slice"
        try:
            with reading(uid):
                header = read_header(file)
                if word(header.dataset, "SeriesInstanceUID") not in ("", self.series.uid):
                    return False
                uid, role = header.file.uid or uid, self._pipeline.takes(header)
        except InputError:
            pass
        except MachineError as error:
            raise PacsError(str(error).removeprefix(f"{uid}: ").rstrip(".")) from None
        if not is_uid(uid) or (self.wanted and uid not in self.wanted):
            return False
        if uid not in self.uids:
            path, size = self._scratch.add(file, source_of(self.series.study, self.series.uid, uid))
            self.largest = max(self.largest, size)
            self.has_slices |= role == "slice"
            if role == "whole":
                self._scratch.use([path])
                self._tell(Fetched(self.series, [path], together=False))
            else:
                self.held.append(path)
            self.uids.add(uid)
        return True

    def hand_over(self) -> None:
        if self.held:
            files, self.held = sorted(self.held), []
            self._scratch.use(files)
            self._tell(Fetched(self.series, files, self.has_slices))
