"""Classifying files and folders into a run folder. One bad file costs only itself."""

from __future__ import annotations

import logging
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

import numpy as np

from radedge import classes
from radedge.errors import InputError
from radedge.frames import Frame
from radedge.outputs.folder import RunFolder
from radedge.outputs.picture import draw
from radedge.radformer.model import RadFormerModel
from radedge.readers import discover, empty_folders
from radedge.results import Classification, Unanswered

log = logging.getLogger(__name__)

Result = Classification | Unanswered

_PICTURES_AHEAD = 8


@dataclass
class FileOutcome:
    source: str
    frames: int = 0
    statuses: Counter[str] = field(default_factory=Counter)
    most_suspicious: Classification | None = None
    first_fault: Unanswered | None = None
    """The first failure, or else the first skip."""


def classify_files(
    model: RadFormerModel, inputs: Sequence[Path], folder: RunFolder, *, pictures: bool, arrays: bool
) -> Iterator[FileOutcome]:
    """Yields as each file is done. All frames share one stream, so batches and overlap span files."""
    drawing: deque[Future[None]] = deque()
    with ThreadPoolExecutor(1, "radedge-draw") as painter:
        for source, frames, results in _by_file(model, _open_all(inputs, folder)):
            outcome = FileOutcome(source, len(frames))
            for result in _with_blank_rule(results, len(frames)):
                line = result.to_dict()
                if isinstance(result, Classification):
                    if arrays:
                        line["arrays"] = folder.add_arrays(result)
                    if pictures:
                        line["picture"] = folder.picture_name(source)
                folder.add_line(line)
                _tally(outcome, result)
            if pictures and outcome.most_suspicious:
                drawing.append(painter.submit(_paint, folder, frames, outcome.most_suspicious))
            while len(drawing) > _PICTURES_AHEAD:
                drawing.popleft().result()
            yield outcome
        for picture in drawing:
            picture.result()


def suspicion(result: Classification) -> float:
    return classes.suspicion(result.logits["fusion"], result.classes)


def _open_all(inputs: Sequence[Path], output: RunFolder) -> Iterator[Sequence[Frame] | Unanswered]:
    for found in discover(inputs):
        if not found.named and output.wrote(found.path):  # The output may lie among the inputs.
            continue
        try:
            yield found.read()
        except InputError as error:
            yield found.unanswered(error)
    yield from empty_folders(inputs)


def _by_file(
    model: RadFormerModel, files: Iterable[Sequence[Frame] | Unanswered]
) -> Iterator[tuple[str, Sequence[Frame], Iterable[Result]]]:
    """Each file with its frames and their results. The stream reads ahead, so files queue up here."""
    opened: deque[Sequence[Frame] | Unanswered] = deque()

    def all_frames() -> Iterator[Frame]:
        for file in files:
            opened.append(file)
            yield from () if isinstance(file, Unanswered) else file

    with closing(model.stream(all_frames())) as results:
        for first in chain(results, [None]):
            while opened and isinstance(declined := opened[0], Unanswered):
                opened.popleft()
                yield str(declined.source), (), [declined]
            if first is not None:
                frames = opened.popleft()
                assert not isinstance(frames, Unanswered)
                yield str(first.source), frames, chain([first], islice(results, len(frames) - 1))


def _with_blank_rule(results: Iterable[Result], frames: int) -> Iterator[Result]:
    """A blank frame among others is skipped, but a file with nothing else has failed."""
    blank: list[Unanswered] = []
    for result in results:
        if isinstance(result, Unanswered) and result.status == "skipped" and frames:
            blank.append(result)
        else:
            yield from blank
            blank.clear()
            yield result
    if frames and len(blank) == frames:
        source, reason = blank[0].source, blank[0].reason
        if frames > 1:
            reason = f"{source}: all {frames} frames are blank, so it gets no verdict. Check the export."
        yield Unanswered(source, 0 if frames == 1 else None, "failed", reason)
    else:
        yield from blank


def _tally(outcome: FileOutcome, result: Result) -> None:
    outcome.statuses[result.status] += 1
    if isinstance(result, Classification):
        if outcome.most_suspicious is None or suspicion(result) > suspicion(outcome.most_suspicious):
            outcome.most_suspicious = result
    elif outcome.first_fault is None or (result.status == "failed" and outcome.statuses["failed"] == 1):
        outcome.first_fault = result


def _paint(folder: RunFolder, frames: Sequence[Frame], result: Classification) -> None:
    try:
        pixels = np.asarray(frames[result.frame])  # Decoded again, so that no cine is held in memory.
    except InputError as error:
        log.warning("No picture, as the file changed during the run: %s", error)
    else:
        folder.add_picture(folder.picture_name(result.source), draw(pixels, result, len(frames)))
