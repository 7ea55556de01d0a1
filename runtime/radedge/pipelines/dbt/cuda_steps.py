"""The DBT image steps on a GPU. Those of the two sequences only queue kernels, so they can be captured."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radedge.core.contrast import Span
from radedge.core.frames import Pixels
from radedge.core.geometry import Box, Size
from radedge.core.volumes import Stored
from radedge.cuda.arrays import DeviceArray, GpuImage
from radedge.cuda.gpu import THREADS, Gpu
from radedge.cuda.staging import VIEW, Resampler
from radedge.pipelines.dbt.settings import LEVELS, NMS, Settings
from radedge.pipelines.dbt.tissue import MAX_CELLS, Cells, Survey, cell_side

SOURCE = Path(__file__).parent / "kernels" / "dbt.cu"

_TILES = 64
_CONTRAST_BYTES = 4 * (4 + _TILES * 256) + _TILES * 256  # struct Contrast in contrast.cuh.
_ROW_BLOCKS, _BLOCKS_A_TILE = 512, 8
_BY_VIEW = 0, 0  # In place of a size, it tells the kernels to use the slice's window.

TASKS = 16  # The most slices or squares that one step takes.
# struct Task in slices.cuh.
TASK = np.dtype(
    [
        ("view", VIEW),
        *((name, np.int64) for name in ("target", "shades")),
        *((name, np.int32, 2) for name in ("slice", "span", "columns", "rows", "sums")),
        ("differs", np.int32),
    ],
    align=True,
)


class CudaDetection:
    def __init__(self, settings: Settings, gpu: Gpu, cells: int, batch: int = 1) -> None:
        self._launch, self._batch = gpu.kernels(SOURCE).launch, batch
        self._contrast = gpu.array((batch, _CONTRAST_BYTES), np.uint8)
        self._candidates = gpu.array((batch, cells), np.int32)  # Room for every cell, so it cannot fill.
        self._thresholds = gpu.array((4,), np.float64)  # struct Thresholds in boxes.cuh.
        values = settings.confidence, settings.nms_iou, settings.ensemble_iou, settings.ensemble_confidence
        gpu.write(self._thresholds, np.array(values))

    def equalise(self, slices: DeviceArray) -> None:
        self._launch("reset_contrast", (_TILES, 1, self._batch), self._contrast)
        self._launch("measure_stored", (_ROW_BLOCKS, 1, self._batch), slices, self._contrast)
        self._launch("count_levels", (_BLOCKS_A_TILE, _TILES, self._batch), slices, self._contrast)
        self._launch("make_tables", (_TILES, 1, self._batch), slices, self._contrast)
        self._launch("measure_equalised", (_ROW_BLOCKS, 1, self._batch), slices, self._contrast)

    def letterbox(self, slices: DeviceArray, limit: Size | None, image: DeviceArray) -> None:
        _, _, rows, columns = image.shape
        grid = (-(-columns // THREADS), rows, self._batch)
        self._launch("letterbox", grid, slices, self._contrast, *(limit or _BY_VIEW), rows, columns, image)

    def select_boxes(
        self,
        slices: DeviceArray,
        canvas: Size | None,
        boxes: DeviceArray,
        confidence: DeviceArray,
        kept: DeviceArray,
        flags: DeviceArray,
        nms: str = NMS[0],
        by_class: DeviceArray | None = None,
        kept_classes: DeviceArray | None = None,
    ) -> None:
        given = slices, *(canvas or _BY_VIEW), self._thresholds, boxes, confidence, confidence.shape[1]
        classes = NMS.index(nms), by_class.shape[1] if by_class else 0, by_class or 0, kept_classes or 0
        self._launch("select_boxes", (1, 1, self._batch), *given, self._candidates, kept, flags, *classes)

    def ensemble(self, first: DeviceArray, second: DeviceArray, found: DeviceArray) -> None:
        self._launch("ensemble", (1, 1, self._batch), self._thresholds, first, second, found)


class CudaClassification:
    def __init__(self, gpu: Gpu, batch: int) -> None:
        kernels = gpu.kernels(SOURCE)
        self._launch = kernels.launch
        self._resample = Resampler(gpu, kernels, LEVELS, batch)

    def prepare_crops(self, crops: DeviceArray, images: DeviceArray) -> None:
        self._resample(crops, images)

    def rank_prototypes(self, maps: DeviceArray, ids: DeviceArray) -> None:
        (batch, ranked), count = ids.shape, maps.shape[1]
        self._launch("rank_prototypes", (-(-count // THREADS), batch, 1), maps, count, ranked, ids)

    def box_prototypes(self, maps: DeviceArray, ids: DeviceArray, boxes: DeviceArray) -> None:
        batch, ranked = ids.shape
        self._launch("box_prototypes", (ranked, batch, 1), maps, maps.shape[1], ids, boxes)


class CudaSlices:
    """Steps on slices that lie on the GPU. Each that gives values to the host waits once."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._launch = gpu, gpu.kernels(SOURCE).launch
        self._tasks, self._shades = gpu.array((TASKS,), TASK), gpu.array((TASKS << 16,), np.uint8)
        self._measured = gpu.pinned(self._tasks.nbytes).view(TASK)
        self._cells = gpu.array((TASKS * 2 * MAX_CELLS**2,), np.uint16)
        self._cells_on_host = gpu.pinned(self._cells.nbytes).view(np.uint16)
        self._sent: list[NDArray[Any]] = []  # The driver may read them until the stream is waited for.

    def clear(self, slices: Sequence[GpuImage]) -> None:
        self._run(_tasks(slices), "clear_slice")

    def survey(self, slices: Sequence[GpuImage]) -> list[tuple[Survey, Cells]]:
        """The slices have one shape."""
        rows, columns = slices[0].shape
        side = cell_side((rows, columns))
        shape = len(slices), 2, -(-rows // side), -(-columns // side)
        cells = self._cells_on_host[: math.prod(shape)].reshape(shape)
        targets = self._cells.address + np.arange(len(slices)) * cells[0].nbytes
        self._run(_tasks(slices, target=targets), "measure_span", "survey", "measure_cells")
        self._gpu.device.download(cells.ctypes.data, self._cells.address, cells.nbytes, self._gpu.stream)
        found = self._results(len(slices))
        surveys = [
            Survey(tuple(span), Box(x0, y0, x1 + 1, y1 + 1) if x0 <= x1 else Box(0, 0, 0, 0), tuple(sums))
            for span, (x0, x1), (y0, y1), sums in zip(
                *(found[name].tolist() for name in ("span", "columns", "rows", "sums")), strict=True
            )
        ]
        return [
            (each, Cells(lows, highs, side))
            for each, (lows, highs) in zip(surveys, cells.copy(), strict=True)
        ]

    def differs(self, image: GpuImage, expected: Stored, scratch: int) -> bool:
        self._send(scratch, np.ascontiguousarray(expected))
        self._run(_tasks([image], target=scratch), "compare")
        return bool(self._results(1)["differs"][0])

    def cut_crops(self, squares: Sequence[tuple[GpuImage, Span]], targets: Sequence[int]) -> list[GpuImage]:
        """Each square comes with the span of its slice."""
        images, spans = zip(*squares, strict=True)
        self._run(_tasks(images, slice=spans, target=targets), "measure_span", "cut_crop")
        return [
            GpuImage(target, image.shape, (image.shape[1], 1), np.dtype(np.uint8), self._gpu.stream, None)
            for image, target in zip(images, targets, strict=True)
        ]

    def reduce(
        self, slices: Sequence[GpuImage], shades: Sequence[Pixels], factor: int, target: DeviceArray
    ) -> Pixels:
        tables, order = np.stack(shades), np.arange(len(slices))
        self._send(self._shades.address, tables)
        tasks = _tasks(
            slices,
            shades=self._shades.address + order * tables.shape[1],
            target=target.address + order * (target.nbytes // len(slices)),
        )
        self._run(tasks)
        self._launch("reduce", (_ROW_BLOCKS, 1, len(slices)), self._tasks, factor)
        return self._gpu.read(target)

    def _run(self, tasks: NDArray[Any], *kernels: str) -> None:
        self._send(self._tasks.address, tasks)
        for kernel in kernels:
            self._launch(kernel, (_ROW_BLOCKS // 4, 1, len(tasks)), self._tasks)

    def _send(self, address: int, values: NDArray[Any]) -> None:
        self._sent.append(values)
        self._gpu.device.upload(address, values.ctypes.data, values.nbytes, self._gpu.stream)

    def _results(self, count: int) -> NDArray[Any]:
        found, device, stream = self._measured[:count], self._gpu.device, self._gpu.stream
        device.download(found.ctypes.data, self._tasks.address, found.nbytes, stream)
        device.synchronize(stream)
        self._sent.clear()
        return found


def _tasks(images: Sequence[GpuImage], **fields: object) -> NDArray[Any]:
    tasks = np.zeros(len(images), TASK)
    views = zip(*((image.address, *image.strides, *image.shape) for image in images), strict=True)
    for name, values in zip(("pixels", "row_stride", "column_stride", "height", "width"), views, strict=True):
        tasks["view"][name] = values
    for name, value in (dict.fromkeys(("span", "columns", "rows"), (1 << 16, 0)) | fields).items():
        tasks[name] = value
    return tasks
