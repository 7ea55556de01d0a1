"""RadFormer in PyTorch, doing all that radedge does: the baseline, and the same model tuned."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from radedge.bundle import Bundle
from radedge.frames import Frame
from radedge.geometry import Box
from radedge.radformer.host_steps import HostSteps
from radedge.radformer.settings import HEAT_SIDE, SIDE, Settings
from radedge.running.intake import picture_of
from radedge.running.tracing import TRACE, Stage
from radedge.volumes import usable_cores
from radedge_bench.networks import TYPES, Network, Tuned, channels_last, convert, eagerly, fold_norms
from radedge_bench.radformer import WORDS, Answer
from radedge_build.radformer.restore import restore_radformer


class EagerRadFormer:
    """The networks run as the research code runs them: unfolded, with PyTorch's default precision.

    The image steps are radedge's host steps, which are faster than the research code's, and
    autograd goes through the fusion alone. Both favour the baseline.
    """

    def __init__(self, bundle: Bundle, device: str) -> None:
        self._model = restore_radformer(bundle).to(device)
        self._settings = Settings.of(bundle)
        self._steps, self._pool = HostSteps(self._settings), ThreadPoolExecutor(usable_cores())
        self._first: Network = eagerly(self._global, device)
        self._second: Network = eagerly(self._rest, device)

    def __call__(self, frame: Frame) -> Answer:
        return self.batch([frame])[0]

    def batch(self, frames: Sequence[Frame]) -> list[Answer]:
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
            pooled, channel_sum = self._first(image)
        with timing(Stage("find_roi and crop")):
            self._each_row(count, cut)
        with timing(Stage("local, fusion and top_words", ())):
            logits, ids, *_ = self._second(crop, pooled)
        return [
            Answer(logits[n, -1].copy(), Box(*roi[n, :4].tolist()), ids[n, 0].tolist()) for n in range(count)
        ]

    def _each_row(self, count: int, step: Callable[[slice], None]) -> None:
        spread = map if count == 1 else self._pool.map
        list(spread(step, [slice(row, row + 1) for row in range(count)]))

    def _global(self, image: Tensor) -> Sequence[Tensor]:
        whole = self._model.global_stage(image)
        return whole["global_pooled"], whole["channel_sum"]

    def _rest(self, crop: Tensor, pooled: Tensor) -> Sequence[Tensor]:
        part = self._model.local_stage(crop)
        fused = self._model.fusion_stage(pooled, part["local_pooled"])
        return _explained(fused["logits"], fused["word_scores"], part["features"], fused["attention"])


class TunedRadFormer(EagerRadFormer):
    """Batch norms folded, channels last, and every weight in the one precision."""

    def __init__(self, bundle: Bundle, device: str, precision: str, *, compiled: bool) -> None:
        super().__init__(bundle, "cpu")
        model, self._dtype = self._model, TYPES[precision]
        fold_norms(model.resnet, model.resnet.conv1)
        fold_norms(model.local_branch, model.local_branch.conv2)
        convert(model, device, self._dtype)
        self._first = Tuned(self._global, device, compiled=compiled)
        self._second = Tuned(self._rest, device, compiled=compiled)

    def _global(self, image: Tensor) -> Sequence[Tensor]:
        features = self._model.resnet(channels_last(image, self._dtype))
        return features.mean(dim=(2, 3), dtype=torch.float32), features.sum(dim=1, dtype=torch.float32)

    def _rest(self, crop: Tensor, pooled: Tensor) -> Sequence[Tensor]:
        model, whole = self._model, pooled.to(self._dtype)
        features = model.local_branch(channels_last(crop, self._dtype))
        words, head = features.mean(dim=(2, 3)), model.local_branch.fc

        def best_logit(words: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            fused, attention = model.fusion_branch(whole, words)
            return fused.max(dim=1).values.sum(), (fused, attention)

        # Unlike autograd.grad, this compiles into one graph with the forward pass.
        gradient, (fused, attention) = torch.func.grad(best_logit, has_aux=True)(words)
        gradient, present = gradient.float(), words.float()
        scores = torch.stack(
            [gradient * present, gradient, head.weight[fused.argmax(dim=1)] * present], dim=1
        )
        logits = torch.stack([model.resnet.fc(whole), head(words), fused], dim=1)
        return _explained(logits, scores, features, attention)


def _explained(logits: Tensor, scores: Tensor, features: Tensor, attention: Tensor) -> Sequence[Tensor]:
    weights, ids = scores.topk(WORDS)
    maps = features[torch.arange(len(ids), device=ids.device)[:, None, None], ids]
    return logits.float(), ids, weights, maps.float(), attention.float()
