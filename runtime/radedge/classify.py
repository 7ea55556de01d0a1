"""Classifying files into their lines, pictures and arrays. One bad file costs only itself."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from radedge import classes
from radedge.errors import InputError
from radedge.frames import Frame
from radedge.outputs.explanations import Explanations
from radedge.outputs.picture import draw
from radedge.radformer.model import RadFormerModel
from radedge.readers.files import read_frames
from radedge.results import Classification, Unanswered

if TYPE_CHECKING:
    from radedge.outputs.dicom.writer import DicomWriter

Result = Classification | Unanswered
Lines = list[dict[str, Any]]

_PICTURES_AHEAD = 8


def classify_files(
    model: RadFormerModel,
    sources: Sequence[str],
    folder: Explanations,
    progress: Callable[[int], None],
    dicom: DicomWriter | None = None,
) -> Iterator[Lines]:
    """Each file's lines, once its picture is on disk. All frames share one stream, so batches span files."""
    drawing: deque[Future[Lines]] = deque()
    with ThreadPoolExecutor(1, "radedge-draw") as painter:
        for frames, results in _by_file(model, map(_open, sources)):
            lines: Lines = []
            worst: Classification | None = None
            for result in results:
                lines.append(result.to_dict())
                if isinstance(result, Classification):
                    worst = max(worst or result, result, key=suspicion)
                    if folder.arrays:
                        lines[-1]["arrays"] = folder.add_arrays(result)
                    if folder.pictures:
                        lines[-1]["picture"] = folder.picture_name(result.source)
                progress(1)
            drawing.append(painter.submit(_finish, folder, dicom, frames, lines, worst))
            while drawing and (drawing[0].done() or len(drawing) > _PICTURES_AHEAD):
                yield drawing.popleft().result()
        while drawing:
            yield drawing.popleft().result()


def suspicion(result: Classification) -> float:
    return classes.suspicion(result.logits["fusion"], result.classes)


def _open(source: str) -> Sequence[Frame] | Unanswered:
    try:
        return read_frames(source)
    except InputError as error:
        return Unanswered(source, None, "failed", str(error))


def _by_file(
    model: RadFormerModel, files: Iterable[Sequence[Frame] | Unanswered]
) -> Iterator[tuple[Sequence[Frame], Iterable[Result]]]:
    """Each file's frames and their results. The stream reads ahead, so files queue up here."""
    opened: deque[Sequence[Frame] | Unanswered] = deque()

    def all_frames() -> Iterator[Frame]:
        for file in files:
            opened.append(file)
            yield from () if isinstance(file, Unanswered) else file

    with closing(model.stream(all_frames())) as results:
        for first in chain(results, [None]):
            while opened and isinstance(declined := opened[0], Unanswered):
                opened.popleft()
                yield (), [declined]
            if first is not None:
                frames = opened.popleft()
                assert not isinstance(frames, Unanswered)
                yield frames, chain([first], islice(results, len(frames) - 1))


def _finish(
    folder: Explanations,
    dicom: DicomWriter | None,
    frames: Sequence[Frame],
    lines: Lines,
    worst: Classification | None,
) -> Lines:
    source, count = lines[0]["source"], len(frames)
    # A blank frame among others is skipped, but a file with nothing else has failed.
    if all(line["status"] == "skipped" for line in lines):
        reason = f"{source}: all {count} frames are blank, so it gets no verdict. Check the export."
        return [
            lines[0] | {"status": "failed"}
            if count == 1
            else Unanswered(source, None, "failed", reason).to_dict()
        ]
    if not worst or not (folder.pictures or dicom):
        return lines
    try:
        pixels = np.asarray(frames[worst.frame])  # Decoded again, so that no cine is held in memory.
        objects = dicom.add_classification(worst, pixels, lines) if dicom else {}
    except InputError as error:  # The file has changed meanwhile.
        return [Unanswered(source, None, "failed", str(error)).to_dict()]
    if folder.pictures:
        folder.add_picture(folder.picture_name(source), draw(pixels, worst, count))
    return [line | objects if line["status"] == "ok" else line for line in lines]
