"""RadFormer in eager PyTorch, doing all that radedge does: the baseline."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from radedge.bundle import Bundle
from radedge.core.classes import softmax
from radedge.core.frames import Frame
from radedge.core.geometry import Box, Window
from radedge.core.results import RANKINGS, Classification, Ranking, Roi
from radedge.execution.tracing import TRACE, Stage
from radedge.pipelines.inputs import picture_of
from radedge.pipelines.radformer.host_steps import Array, HostSteps
from radedge.pipelines.radformer.settings import HEADS, HEAT_SIDE, SIDE, Settings
from radedge.system.cores import usable_cores
from radedge_bench.contender import baseline_provenance
from radedge_build.radformer.build import restore_radformer


class EagerRadFormer:
    """The networks run as the research code runs them: unfolded, with PyTorch's default precision.

    The image steps are radedge's host steps, which are faster than the research code's, and
    autograd goes through the fusion alone. Both favour the baseline.
    """

    def __init__(self, bundle: Bundle, device: str, words: int = 10) -> None:
        self._words = words
        self._model, self._device = restore_radformer(bundle).to(device), device
        self._settings, self._provenance = Settings.of(bundle), baseline_provenance(bundle, device)
        self._steps, self._pool = HostSteps(self._settings), ThreadPoolExecutor(usable_cores())

    def batch(self, frames: Sequence[Frame]) -> list[Classification]:
        steps, count, trace = self._steps, len(frames), TRACE.get()
        timing = trace.timing if trace else nullcontext
        pictures = [(np.asarray(frame), picture_of(frame, SIDE).window) for frame in frames]
        image, crop = np.empty((2, count, 3, SIDE, SIDE), np.float32)
        heat_map, roi = np.empty((count, HEAT_SIDE, HEAT_SIDE), np.float32), np.empty((count, 5), np.int32)

        def cut(row: slice) -> None:
            steps.find_roi(channel_sum[row], heat_map[row], roi[row])
            if self._settings.crop == "release":
                steps.crop_release(image[row], roi[row], crop[row])
            else:
                steps.crop_paper(pictures[row], roi[row], crop[row])

        with timing(Stage("prepare_input")):
            self._each_row(count, lambda row: steps.prepare_input(pictures[row], image[row]))
        with timing(Stage("global", ())):
            pooled, channel_sum = self._run(self._global, image)
        with timing(Stage("find_roi and crop")):
            self._each_row(count, cut)
        with timing(Stage("local, fusion and top_words", ())):
            outputs = self._run(self._rest, crop, pooled)
        rows = zip(pictures, heat_map, roi, *outputs, strict=True)
        return [self._result(window, *row) for (_, window), *row in rows]

    def _result(self, window: Window, *outputs: Array) -> Classification:
        heat_map, roi, logits, ids, weights, maps, attention = outputs
        box = Box(*roi[:4].tolist())
        return Classification(
            source=None,
            frame=0,
            provenance=self._provenance,
            classes=self._settings.classes,
            probabilities=softmax(logits[-1]),
            logits=dict(zip(HEADS, logits, strict=True)),
            region=window.region,
            analysed_area=window.area,
            heat_map=heat_map,
            roi=Roi(window.box_to_frame(box), box, int(roi[4])),
            rank=RANKINGS[0],
            rankings=dict(zip(RANKINGS, map(Ranking, ids, weights, maps), strict=True)),
            word_area=window.area,
            attention=attention,
        )

    def _each_row(self, count: int, step: Callable[[slice], None]) -> None:
        spread = map if count == 1 else self._pool.map
        list(spread(step, [slice(row, row + 1) for row in range(count)]))

    @torch.no_grad()
    def _run(self, network: Callable[..., Sequence[Tensor]], *arrays: Array) -> list[Array]:
        results = network(*(torch.from_numpy(array).to(self._device) for array in arrays))
        return [result.cpu().numpy() for result in results]

    def _global(self, image: Tensor) -> Sequence[Tensor]:
        whole = self._model.global_stage(image)
        return whole["global_pooled"], whole["channel_sum"]

    def _rest(self, crop: Tensor, pooled: Tensor) -> Sequence[Tensor]:
        part = self._model.local_stage(crop)
        fused = self._model.fusion_stage(pooled, part["local_pooled"])
        weights, ids = fused["word_scores"].topk(self._words)
        maps = part["features"][torch.arange(len(ids), device=ids.device)[:, None, None], ids]
        return fused["logits"], ids, weights, maps, fused["attention"]
