"""Screening one volume into its line and its outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from radedge.core.findings import Screening, reduction
from radedge.core.results import Line, Unanswered
from radedge.core.volumes import DECODERS, Slice, Volume
from radedge.errors import InputError
from radedge.execution.stream import feed
from radedge.outputs.writers import Writer
from radedge.pipelines.dbt.model import DbtModel

Progress = Callable[[int], None]  # Is told of further slices, and given 0 for any other sign of life.


def screen_volume(
    model: DbtModel, source: str, read: Callable[[], Volume], writers: Sequence[Writer], progress: Progress
) -> Line:
    try:
        volume = read()
        result = model(volume, progress, previews=bool(writers))
        _show_findings(writers, volume, result, progress)
        line = result.to_dict()
        for writer in writers:
            line |= writer.add_volume(result, volume)
    except InputError as error:
        return Unanswered.failure(source, error).to_dict()
    return line


def _show_findings(writers: Sequence[Writer], volume: Volume, result: Screening, progress: Progress) -> None:
    """A slice with no preview is decoded again, once for all writers, so that no volume is held in memory."""
    by_slice = defaultdict(list)
    for writer in writers:
        for number in range(writer.findings_wanted(result)):
            by_slice[result.findings[number].slice].append((writer, number))

    def show(item: Slice, position: int) -> None:
        pixels = result.previews.get(item.index)
        if pixels is None:
            pixels = np.asarray(Image.fromarray(volume.display(item.index)).reduce(reduction(result.shape)))
        for writer, number in by_slice[item.index]:
            writer.add_finding(result, number, pixels)
            progress(0)

    for _ in feed([volume[index] for index in sorted(by_slice)], show, DECODERS):
        pass
