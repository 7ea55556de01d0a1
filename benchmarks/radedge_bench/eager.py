"""The baseline: RadFormer in eager PyTorch, doing all that radedge does."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from radedge.bundle import Bundle
from radedge.frames import Frame
from radedge.geometry import Box
from radedge.radformer.host_steps import HostSteps
from radedge.radformer.settings import HEAT_SIDE, SIDE, Settings
from radedge.results import Floats
from radedge.running.intake import picture_of
from radedge_build.radformer.restore import restore_radformer


class Answer(NamedTuple):
    """What two contenders are compared on."""

    logits: Floats
    input_box: Box
    word_ids: list[int]


class EagerRadFormer:
    """The networks run as the research code runs them: unfolded, with PyTorch's default precision.

    The image steps are radedge's host steps, which are faster than the research code's, and
    autograd goes through the fusion alone. Both favour the baseline.
    """

    def __init__(self, bundle: Bundle, device: str, words: int = 10) -> None:
        self._device = torch.device(device)
        self._model = restore_radformer(bundle).to(self._device)
        self._settings = Settings.of(bundle)
        self._steps = HostSteps(self._settings)
        self._words = words

    @torch.no_grad()
    def __call__(self, frame: Frame) -> Answer:
        steps, model = self._steps, self._model
        frames = [(np.asarray(frame), picture_of(frame, SIDE).window)]
        image, crop = np.empty((2, 1, 3, SIDE, SIDE), np.float32)
        heat_map, roi = np.empty((1, HEAT_SIDE, HEAT_SIDE), np.float32), np.empty((1, 5), np.int32)

        steps.prepare_input(frames, image)
        whole = model.global_stage(torch.from_numpy(image).to(self._device))
        steps.find_roi(whole["channel_sum"].cpu().numpy(), heat_map, roi)
        if self._settings.crop == "release":
            steps.crop_release(image, roi, crop)
        else:
            steps.crop_paper(frames, roi, crop)
        part = model.local_stage(torch.from_numpy(crop).to(self._device))
        fused = model.fusion_stage(whole["global_pooled"], part["local_pooled"])
        weights, ids = fused["word_scores"][0].topk(self._words)
        wanted = fused["logits"][0], ids, weights, part["features"][0, ids], fused["attention"]
        logits, word_ids, *_ = [value.cpu().numpy() for value in wanted]
        return Answer(logits[-1], Box(*roi[0, :4].tolist()), word_ids[0].tolist())
