"""Hand a file to the reader that its content calls for."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from radedge.core.results import Unanswered
from radedge.errors import InputError, WrongKindError
from radedge.readers.faults import REMEDY, identify, reading, unreadable
from radedge.readers.images import Frames, ImageFile, read_image

if TYPE_CHECKING:
    from radedge.readers.dicom.header import Header


def open_file(source: str, remedy: str = REMEDY) -> ImageFile | Header:
    """Call it inside ``reading``."""
    # Frames outlive this call, and the working folder may change.
    file = Path(source).absolute()
    kind = identify(file, remedy)
    if kind != "DICOM":
        return read_image(file, kind)
    from radedge.readers.dicom.header import read_header

    return read_header(file)


def frames_of(source: str, file: ImageFile | Header) -> Frames:
    if isinstance(file, ImageFile):
        return Frames(source, file.pages, file.pixels, notes=file.notes, image=file)
    from radedge.readers.dicom.ultrasound import read_ultrasound

    return read_ultrasound(source, file)


def read_frames(path: str | os.PathLike[str]) -> Frames:
    """An image or an ultrasound DICOM file. Tomosynthesis is declined like any other kind."""
    source = os.fspath(path)
    with reading(source):
        return frames_of(source, open_file(source))


class InputFile(NamedTuple):
    path: Path
    named: bool
    """Given directly, rather than met in a folder."""
    error: InputError | None = None
    """Set if ``path`` is a folder that cannot be listed."""

    def read(self) -> Frames:
        if self.error:
            raise self.error
        return read_frames(self.path)

    def is_skipped(self, error: InputError) -> bool:
        """A file of the wrong kind is skipped when met in a folder, but has failed when named."""
        return isinstance(error, WrongKindError) and not self.named

    def unanswered(self, error: InputError) -> Unanswered:
        return Unanswered(
            str(self.path), None, "skipped" if self.is_skipped(error) else error.status, str(error)
        )


def discover(
    inputs: Iterable[str | os.PathLike[str]], exclude: Iterable[str | os.PathLike[str]] = ()
) -> Iterator[InputFile]:
    """Each file once: inputs in the order given, and folders depth first, sorted by name.

    Links are followed. No file is opened, so missing paths, pipes and devices are yielded too, for
    ``read`` to refuse. Folders in ``exclude`` are not walked.
    """
    pending = [Path(each) for each in inputs][::-1]
    named = {os.path.realpath(path) for path in pending}
    seen = {os.path.realpath(path) for path in exclude}
    while pending:
        path = pending.pop()
        real = os.path.realpath(path)
        if real in seen:
            continue
        seen.add(real)
        # Path.is_dir() raises on a path that may not be searched.
        if not os.path.isdir(path):  # noqa: PTH112
            yield InputFile(path, real in named)
            continue
        try:
            pending += sorted(path.iterdir(), reverse=True)
        except OSError as error:
            yield InputFile(path, real in named, unreadable(str(path), error))


def empty_folders(
    inputs: Iterable[Path], walk: Callable[[list[Path]], Iterator[InputFile]] = discover
) -> Iterator[Unanswered]:
    for path in inputs:
        if next(walk([path]), None) is None:
            yield Unanswered.failure(str(path), f"{path}: the folder has no files. Check the path.")
