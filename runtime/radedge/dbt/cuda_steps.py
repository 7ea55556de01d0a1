"""The DBT image steps on a GPU. Each only queues kernels, so all can be captured."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from radedge.cuda.arrays import DeviceArray
from radedge.cuda.gpu import THREADS, Gpu
from radedge.cuda.resample import Resampler
from radedge.dbt.pipeline import LEVELS
from radedge.dbt.settings import Settings
from radedge.geometry import Size

SOURCE = Path(__file__).parent / "kernels" / "dbt.cu"

_TILES = 64
_CONTRAST_BYTES = 4 * (4 + _TILES * 256) + _TILES * 256  # struct Contrast in contrast.cuh.
_ROW_BLOCKS, _BLOCKS_A_TILE = 512, 8
_BY_VIEW = 0, 0  # placed in letterbox.cuh.


class CudaDetection:
    def __init__(self, settings: Settings, gpu: Gpu, cells: int) -> None:
        self._launch = gpu.kernels(SOURCE).launch
        self._contrast = gpu.array((_CONTRAST_BYTES,), np.uint8)
        self._candidates = gpu.array((cells,), np.int32)  # Room for every cell, so that it cannot fill.
        self._thresholds = gpu.array((4,), np.float64)  # struct Thresholds in boxes.cuh.
        values = settings.confidence, settings.nms_iou, settings.ensemble_iou, settings.ensemble_confidence
        gpu.write(self._thresholds, np.array(values))

    def equalise(self, slices: DeviceArray, span: DeviceArray) -> None:
        self._launch("reset_contrast", (_TILES, 1, 1), self._contrast)
        self._launch("measure_stored", (_ROW_BLOCKS, 1, 1), slices, self._contrast)
        self._launch("count_levels", (_BLOCKS_A_TILE, _TILES, 1), slices, self._contrast)
        self._launch("make_tables", (_TILES, 1, 1), slices, self._contrast, span)
        self._launch("measure_equalised", (_ROW_BLOCKS, 1, 1), slices, self._contrast)

    def letterbox(self, slices: DeviceArray, limit: Size | None, image: DeviceArray) -> None:
        _, _, rows, columns = image.shape
        grid = (-(-columns // THREADS), rows, 1)
        self._launch("letterbox", grid, slices, self._contrast, *(limit or _BY_VIEW), rows, columns, image)

    def select_boxes(
        self,
        slices: DeviceArray,
        canvas: Size | None,
        boxes: DeviceArray,
        confidence: DeviceArray,
        kept: DeviceArray,
        flags: DeviceArray,
    ) -> None:
        given = slices, *(canvas or _BY_VIEW), self._thresholds, boxes, confidence, confidence.shape[1]
        self._launch("select_boxes", (1, 1, 1), *given, self._candidates, kept, flags)

    def ensemble(self, first: DeviceArray, second: DeviceArray, found: DeviceArray) -> None:
        self._launch("ensemble", (1, 1, 1), self._thresholds, first, second, found)


class CudaTissue:
    def __init__(self, gpu: Gpu) -> None:
        self._launch = gpu.kernels(SOURCE).launch
        self._span = gpu.array((2,), np.int32)

    def find_tissue(self, slices: DeviceArray, tissue: DeviceArray) -> None:
        self._launch("reset_tissue", (1, 1, 1), self._span, tissue)
        self._launch("measure_span", (_ROW_BLOCKS, 1, 1), slices, self._span)
        self._launch("find_tissue", (_ROW_BLOCKS, 1, 1), slices, self._span, tissue)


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
