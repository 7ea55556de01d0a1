"""A raw tomosynthesis volume in, and its findings out, as tensors with a row for each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from radedge.core.findings import Screening
from radedge.core.volumes import MAX_SLICE_PIXELS, MAX_SLICES, Volume
from radedge.errors import InputError
from radedge.pipelines.tensors import InputTensor, OutputTensor, TensorModel, Tensors
from radedge.readers import as_volume

if TYPE_CHECKING:
    from radedge.pipelines.dbt.model import DbtModel


class DbtTensors(TensorModel):
    inputs = (InputTensor("volume", "UINT16", (-1, -1, -1)), InputTensor("laterality", "BYTES", (1,), True))
    max_bytes = 2 * MAX_SLICES * MAX_SLICE_PIXELS

    def __init__(self, model: DbtModel, batch: int | None) -> None:
        self._model, classes = model, model.settings.classes
        self.outputs = (
            _column("boxes", "INT32", "box", 4),
            _column("slices", "INT32", "slice"),
            _column("slice_ranges", "INT32", "slice_range", 2),
            _column("scores", "FP32", "score"),
            _column("labels", "BYTES", "label"),
            _column("suspicions", "FP32", "suspicion"),
        )
        if classes:  # A bundle may have no classifier.
            self.outputs += (
                OutputTensor("classes", "BYTES", (len(classes),), lambda result: classes),
                _column("probabilities", "FP32", "probabilities", len(classes)),
                _column("crop_areas", "INT32", "crop_area", 4),
                _column("similarity_maps", "FP32", "similarity_maps", -1, -1, -1),
            )

    def item(self, tensors: Tensors) -> Volume:
        side = None
        if "laterality" in tensors:
            side = "".join(tensors["laterality"].flat).upper()
            if side not in ("L", "R"):
                raise InputError("the laterality is not L or R. Give the breast's side, or leave it out.")
        return replace(as_volume(tensors["volume"]), laterality=side)

    def run(self, items: Sequence[Volume]) -> Iterator[Screening | InputError]:
        for volume in items:
            try:
                yield self._model(volume)
            except InputError as error:
                yield error


def _column(name: str, datatype: str, attribute: str, *row: int) -> OutputTensor:
    return OutputTensor(
        name, datatype, (-1, *row), lambda result: [getattr(each, attribute) for each in result.findings]
    )
