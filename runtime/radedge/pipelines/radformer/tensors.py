"""Raw ultrasound frames in, and verdicts and explanations out, as tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from radedge.core.frames import MAX_PIXELS, Frame
from radedge.core.geometry import Box
from radedge.core.results import Classification
from radedge.errors import DeclinedError, InputError
from radedge.pipelines.inputs import check_region, pixels_of
from radedge.pipelines.tensors import InputTensor, OutputTensor, TensorModel, Tensors

if TYPE_CHECKING:
    from radedge.pipelines.radformer.model import RadFormerModel

_GPU_BATCH, _CPU_BATCH = 8, 4


class RadFormerTensors(TensorModel):
    inputs = (InputTensor("frame", "UINT8", (-1, -1, -1)), InputTensor("region", "INT32", (4,), True))
    max_bytes = 3 * MAX_PIXELS

    def __init__(self, model: RadFormerModel, batch: int | None) -> None:
        self._model = model
        self._batch = batch or (_GPU_BATCH if model.target.gpu else _CPU_BATCH)
        list(model.stream([], self._batch))  # This builds the batch's engines, so that no caller waits.
        classes = len(model.settings.classes)
        self.outputs = (
            OutputTensor("label", "BYTES", (1,), lambda result: result.label),
            OutputTensor("classes", "BYTES", (classes,), lambda result: result.classes),
            OutputTensor("probabilities", "FP32", (classes,), lambda result: result.probabilities),
            OutputTensor("roi", "INT32", (4,), lambda result: result.roi.box),
            OutputTensor("heat_map", "FP32", (7, 7), lambda result: result.heat_map),
            OutputTensor("analysed_area", "INT32", (4,), lambda result: result.analysed_area),
            OutputTensor("words", "INT32", (-1,), lambda result: result.rankings[result.rank].ids),
            OutputTensor("word_weights", "FP32", (-1,), lambda result: result.rankings[result.rank].weights),
            OutputTensor("word_maps", "FP32", (-1, 24, 24), lambda result: result.word_maps),
            OutputTensor("word_area", "FP32", (4,), lambda result: result.word_area),
        )

    def item(self, tensors: Tensors) -> Frame:
        pixels, region = tensors["frame"], None
        if pixels.ndim == 4 and len(pixels) == 1:  # Triton's clients often send a batch of one.
            pixels = pixels[0]
        pixels_of(pixels)
        if "region" in tensors:
            if tensors["region"].size != 4:
                raise InputError("the region is not four numbers. Give x0, y0, x1, y1 of the scan area.")
            region = Box(*tensors["region"].ravel().tolist())
        check_region(region or Box.whole(pixels.shape), pixels.shape)
        return Frame("frame", 0, lambda: pixels, region)

    def batch_for(self, waiting: int) -> int:
        """A short batch costs as much as a full one. On a GPU that is still little more than one frame."""
        return min(waiting, self._batch) if self._model.target.gpu or waiting >= self._batch else 1

    def run(self, items: Sequence[Frame]) -> Iterator[Classification | InputError]:
        if len(items) == 1:
            try:
                yield self._model(items[0])
            except InputError as error:
                yield error
            return
        for result in self._model.stream(items, self._batch):
            if isinstance(result, Classification):
                yield result
            else:
                yield (DeclinedError if result.status == "declined" else InputError)(result.reason)
