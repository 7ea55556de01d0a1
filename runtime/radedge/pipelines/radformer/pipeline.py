"""Classifying files into their lines and outputs. One bad file costs only itself."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cache
from itertools import chain, islice

from radedge.core.frames import Frame
from radedge.core.results import Classification, Line, Unanswered
from radedge.errors import InputError
from radedge.outputs.writers import Writer
from radedge.pipelines.radformer.model import RadFormerModel
from radedge.readers.files import read_frames

Result = Classification | Unanswered
Lines = list[Line]

_PICTURES_AHEAD = 8


def classify_files(
    model: RadFormerModel, sources: Sequence[str], writers: Sequence[Writer], progress: Callable[[int], None]
) -> Iterator[Lines]:
    """Each file's lines, once its outputs are on disk. All frames share one stream, so batches span files."""
    drawing: deque[Future[Lines]] = deque()
    with ThreadPoolExecutor(1, "radedge-draw") as painter:
        for frames, results in _by_file(model, map(_open, sources)):
            lines: Lines = []
            worst: Classification | None = None
            for result in results:
                lines.append(result.to_dict())
                if isinstance(result, Classification):
                    worst = max(worst or result, result, key=lambda each: each.suspicion)
                    for writer in writers:
                        lines[-1] |= writer.add_frame(result)
                progress(1)
            drawing.append(painter.submit(_finish, writers, frames, lines, worst))
            while drawing and (drawing[0].done() or len(drawing) > _PICTURES_AHEAD):
                yield drawing.popleft().result()
        while drawing:
            yield drawing.popleft().result()


def _open(source: str) -> Sequence[Frame] | Unanswered:
    try:
        return read_frames(source)
    except InputError as error:
        return Unanswered.failure(source, error)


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
    writers: Sequence[Writer], frames: Sequence[Frame], lines: Lines, worst: Classification | None
) -> Lines:
    source, count = lines[0]["source"], len(frames)
    # A blank frame among others is skipped, but a file with nothing else has failed.
    if all(line["status"] == "skipped" for line in lines):
        reason = f"{source}: all {count} frames are blank, so it gets no verdict. Check the export."
        return [
            lines[0] | {"status": "failed"} if count == 1 else Unanswered.failure(source, reason).to_dict()
        ]
    if not worst:
        return lines
    pixels = cache(frames[worst.frame].decode)  # Decoded again, so that no cine is held in memory.
    keys: Line = {}
    try:
        for writer in writers:
            keys |= writer.add_file(worst, pixels, lines)
    except InputError as error:  # The file has changed meanwhile.
        return [Unanswered.failure(source, error).to_dict()]
    return [line | keys if line["status"] == "ok" else line for line in lines]
