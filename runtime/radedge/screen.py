"""Screening files and folders into a run folder. One bad volume costs only itself."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import groupby
from pathlib import Path

from radedge.dbt.model import DbtModel
from radedge.errors import InputError
from radedge.findings import Screening
from radedge.outputs.finding_picture import draw_finding
from radedge.outputs.folder import PREDICTIONS, RunFolder
from radedge.outputs.predictions import Predictions
from radedge.readers import FilePaths, discover_volumes
from radedge.results import Unanswered
from radedge.volumes import Volume

log = logging.getLogger(__name__)


def screen_files(
    model: DbtModel,
    inputs: Sequence[Path],
    folder: RunFolder,
    *,
    table: FilePaths | None,
    pictures: bool,
    progress: Callable[[int], None],
) -> Iterator[Screening | Unanswered]:
    """Yields as each volume is done. Its pictures are drawn while the next is screened."""
    drawing: Future[None] | None = None
    with (
        closing(Predictions(folder.path / PREDICTIONS, model.provenance.notice)) as predictions,
        ThreadPoolExecutor(1, "radedge-draw") as painter,
    ):
        for volume in discover_volumes(inputs, table=table, ignore=folder.wrote):
            result = volume if isinstance(volume, Unanswered) else _screen(model, volume, progress)
            line = result.to_dict()
            if isinstance(result, Screening) and isinstance(volume, Volume):
                _, line["study"], line["view"] = predictions.add(volume.identity, result)
                if pictures:
                    line["pictures"] = [
                        folder.picture_name(result.source, n) for n in range(len(result.findings))
                    ]
                    if drawing:
                        drawing.result()
                    drawing = painter.submit(_paint, folder, volume, result)
            folder.add_line(line)
            yield result
        if drawing:
            drawing.result()


def _screen(model: DbtModel, volume: Volume, progress: Callable[[int], None]) -> Screening | Unanswered:
    try:
        return model(volume, progress)
    except InputError as error:
        return Unanswered(volume.source, None, "failed", str(error))


def _paint(folder: RunFolder, volume: Volume, result: Screening) -> None:
    def slice_of(number: int) -> int:
        return result.findings[number].slice

    try:
        for index, numbers in groupby(sorted(range(len(result.findings)), key=slice_of), slice_of):
            pixels = volume.display(index)  # Decoded again, so that no volume is held in memory.
            for number in numbers:
                folder.add_picture(
                    folder.picture_name(result.source, number), draw_finding(pixels, result, number)
                )
    except InputError as error:
        log.warning("Some pictures are missing: %s", error)
