"""RadFormer's image steps on a GPU. Each only queues kernels, so all can be captured."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from radedge.cuda.arrays import DeviceArray
from radedge.cuda.gpu import THREADS, Gpu
from radedge.cuda.staging import VIEW, Resampler
from radedge.pipelines.radformer.settings import SIDE, Settings

SOURCE = Path(__file__).parent / "kernels" / "radformer.cu"

_PIXEL_BLOCKS = SIDE * SIDE // THREADS
_RUNS = (SIDE, SIDE // 2, 4)  # Of struct Run in roi.cuh.
_WORDS = 32  # In a block of top_words.


class CudaSteps:
    def __init__(self, settings: Settings, gpu: Gpu, batch: int) -> None:
        self._settings = settings
        self._batch = batch
        kernels = gpu.kernels(SOURCE, early=True)
        self._launch = kernels.launch
        self._resample = Resampler(gpu, kernels, settings.levels, batch)
        self._runs = gpu.array((batch, *_RUNS), np.int32)
        self._wrapped = gpu.array((batch, SIDE, SIDE, 3), np.uint8)
        self._cuts = gpu.array((batch,), VIEW)

    def flag_blank(self, frames: DeviceArray, blank: DeviceArray) -> None:
        self._launch("flag_blank", (self._batch, 1, 1), frames, blank)

    def prepare_input(self, frames: DeviceArray, image: DeviceArray) -> None:
        self._resample(frames, image)

    def find_roi(self, channel_sum: DeviceArray, heat_map: DeviceArray, roi: DeviceArray) -> None:
        mode = int(self._settings.crop == "paper"), *(self._settings.mask_levels or (-1, -1))
        self._launch("find_roi", (self._batch, 1, 1), channel_sum, *mode, self._runs, heat_map, roi)

    def crop_release(self, image: DeviceArray, roi: DeviceArray, crop: DeviceArray) -> None:
        self._launch("cut_release", (_PIXEL_BLOCKS, self._batch, 1), image, roi, self._wrapped, self._cuts)
        self.prepare_input(self._cuts, crop)

    def crop_paper(self, frames: DeviceArray, roi: DeviceArray, crop: DeviceArray) -> None:
        self._launch("cut_paper", (self._batch, 1, 1), frames, roi, self._cuts)
        self.prepare_input(self._cuts, crop)

    def top_words(
        self,
        word_scores: DeviceArray,
        features: DeviceArray,
        ids: DeviceArray,
        weights: DeviceArray,
        maps: DeviceArray,
    ) -> None:
        (batch, rankings, count), width = ids.shape, word_scores.shape[2]
        grid = -(-width // _WORDS), rankings, batch
        self._launch("top_words", grid, word_scores, features, width, count, ids, weights, maps)
